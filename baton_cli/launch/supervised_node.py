"""One node of `baton serve`, as the launcher sees it: a front and its ranks, time after time."""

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
from baton.core.node import ProcessId
from baton.node.spec import NodeSpec
from baton.telemetry.processes import kill, wait_for_exit
from baton_cli.launch.child_process import ChildProcess
from baton_cli.launch.device_assignment import DeviceAssignment
from baton_cli.launch.specs import NodeEvent

FROZEN_S = 60
FIRST_WORD_S = 600  # its imports may come from a slow disk, or share a busy core
_MAX_FOLDER_BYTES = 80  # a Unix socket's path has about 100


class SupervisedNode:
    def __init__(self, slot: DeviceAssignment, spec_in: Callable[[Path], NodeSpec]) -> None:
        self._id, self.role = slot.id, slot.role
        self._spec_in = spec_in
        self._folder: Path | None = None
        self._front: ChildProcess | None = None
        self._ranks: list[ProcessId] = []
        self._weights_digest: str | None = None

    async def run(self, serves: Callable[[str], None]) -> BatonError:
        """Starts it, gives `serves` its address, and returns how it ended."""
        self._folder = private_folder()
        spec = replace(self._spec_in(self._folder), weights_digest=self._weights_digest)
        self._front = await ChildProcess.start("baton_cli.launch.entrypoints.node", self._id, spec)
        patience_s = FIRST_WORD_S
        try:
            while True:
                news, patience_s = await self._hear(self._front, patience_s), FROZEN_S
                if news.rank:
                    self._ranks.append(news.rank)
                if news.address:
                    self._weights_digest = news.weights_digest
                    serves(news.address)
        except BatonError as ending:
            return ending

    async def bury(self) -> None:
        """A rank may outlive its front, and the next one needs its memory."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._until_ranks_exit(), FROZEN_S)
        await self.stop()

    async def stop(self) -> None:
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

    async def _hear(self, front: ChildProcess, patience_s: int) -> NodeEvent:
        for _ in range(patience_s):  # by seconds, so that our own suspension is not blamed on it
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    return await front.receive(NodeEvent)
        front.send_signal(signal.SIGKILL)
        self._kill_ranks()
        raise BatonError(f"{self._id} was frozen for {patience_s} s, and has been killed")


def private_folder() -> Path:
    too_deep = len(os.fsencode(tempfile.gettempdir())) > _MAX_FOLDER_BYTES
    return Path(tempfile.mkdtemp(prefix="baton-", dir="/tmp" if too_deep else None))
