"""The launcher's handle on one node of `baton serve`."""

import asyncio
import os
import shutil
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from baton.core.errors import BatonError
from baton.core.liveness import FRONT_SILENCE_S, FRONT_STARTUP_S
from baton.core.node import ProcessId
from baton.node.spec import NodeSpec
from baton.telemetry.processes import kill, wait_for_exit
from baton_cli.launch.child_process import ChildProcess
from baton_cli.launch.device_assignment import DeviceAssignment
from baton_cli.launch.specs import NodeEvent

_ENTRYPOINT = "baton_cli.launch.entrypoints.node"
_MAX_FOLDER_BYTES = 80  # a Unix socket's path is limited to about 100


class SupervisedNode:
    """Starts, watches and stops one node's front process and its ranks. It can be run again."""

    def __init__(self, assignment: DeviceAssignment, make_spec: Callable[[Path], NodeSpec]) -> None:
        self._id, self.role = assignment.id, assignment.role
        self._make_spec = make_spec
        self._folder: Path | None = None
        self._front: ChildProcess | None = None
        self._ranks: list[ProcessId] = []
        self._weights_digest: str | None = None

    async def run(self, on_ready: Callable[[str], None]) -> BatonError:
        """Starts the node, calls `on_ready` with its address, and returns why it ended."""
        self._folder = make_private_folder()
        spec = replace(self._make_spec(self._folder), weights_digest=self._weights_digest)
        self._front = await ChildProcess.start(_ENTRYPOINT, self._id, spec)
        timeout_s = FRONT_STARTUP_S
        try:
            while True:
                event, timeout_s = await self._receive(self._front, timeout_s), FRONT_SILENCE_S
                if event.rank:
                    self._ranks.append(event.rank)
                if event.address:
                    self._weights_digest = event.weights_digest
                    on_ready(event.address)
        except BatonError as error:
            return error

    async def reap(self) -> None:
        """Waits for a dead node's ranks to exit, since their successors need the memory."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._until_ranks_exit(), FRONT_SILENCE_S)
        await self.stop()

    async def stop(self) -> None:
        """Ends the node's processes and removes its folder."""
        if self._front:
            await self._front.stop()
        self._kill_ranks()
        await self._until_ranks_exit()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._front, self._ranks, self._folder = None, [], None

    def _kill_ranks(self) -> None:
        for rank in self._ranks:
            kill(rank)

    async def _until_ranks_exit(self) -> None:
        for rank in self._ranks:
            await asyncio.to_thread(wait_for_exit, rank)

    async def _receive(self, front: ChildProcess, timeout_s: int) -> NodeEvent:
        # A second at a time, so that time in which the launcher was suspended does not count.
        for _ in range(timeout_s):
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    return await front.receive(NodeEvent)
        front.send_signal(signal.SIGKILL)
        self._kill_ranks()
        raise BatonError(f"{self._id} was frozen for {timeout_s} s, and has been killed")


def make_private_folder() -> Path:
    """Makes a temporary folder whose path is short enough to hold Unix sockets."""
    too_deep = len(os.fsencode(tempfile.gettempdir())) > _MAX_FOLDER_BYTES
    return Path(tempfile.mkdtemp(prefix="baton-", dir="/tmp" if too_deep else None))
