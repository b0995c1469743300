"""Supervises the processes of `baton serve`."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

from baton.core.errors import BatonError
from baton.core.liveness import FRONT_SILENCE_S, FRONT_STARTUP_S
from baton.core.node import ProcessId
from baton.node.spec import NodeSpec
from baton.node.waiting import until_first
from baton.telemetry.processes import kill, wait_for_exit
from baton_cli.launch.child_process import ChildProcess
from baton_cli.launch.device_assignment import DeviceAssignment
from baton_cli.launch.ranks import private_folder
from baton_cli.launch.specs import NodeEvent

log = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.5
MAX_BACK_OFF_S = 30.0
STEADY_S = 60.0  # a node that has served this long starts over with the first back-off
_ENTRYPOINT = "baton_cli.launch.entrypoints.node"


class Supervisor:
    """Restarts nodes that die, with back-off, and sends the router the nodes' addresses."""

    def __init__(
        self,
        router: ChildProcess,
        nodes: Sequence[DeviceAssignment],
        make_spec: Callable[[DeviceAssignment, Path], NodeSpec],
    ) -> None:
        self._router = router
        self._make_spec = make_spec
        self._addresses: dict[str, str] = {}
        self._serving_since_s: dict[str, float] = {}
        self._weights_digests: dict[str, str | None] = {}
        self._node_tasks = {node: asyncio.create_task(self._keep_running(node)) for node in nodes}
        self.max_model_len = 0  # the router sends it once the cluster is ready

    async def until_ready(self) -> None:
        """Waits until every node serves. Raises if any process dies before that."""
        self.max_model_len = await self._next_router_message()

    async def supervise(self) -> None:
        """Returns once the router has drained, and raises if it dies."""
        try:
            await self._next_router_message()
        except BatonError:
            if not self._router.has_succeeded:
                raise

    def drain(self) -> bool:
        """Tells the router to finish its requests and exit."""
        self._router.send_signal(signal.SIGTERM)
        return True

    async def stop(self) -> None:
        """Stops the router before the nodes, or it would log them as lost."""
        await self._router.stop()
        for task in self._node_tasks.values():
            task.cancel()
        await asyncio.gather(*self._node_tasks.values(), return_exceptions=True)

    async def _next_router_message(self) -> int:
        """Returns the router's next message. Raises if the router or a node's task fails first."""
        message = asyncio.create_task(self._router.receive(int))
        await until_first(message, *map(asyncio.shield, self._node_tasks.values()))
        return message.result()

    async def _keep_running(self, node: DeviceAssignment) -> None:
        """Runs the node, and again each time that it dies. Cancelling this stops the node."""
        back_off_s = FIRST_BACK_OFF_S
        while True:
            ranks: list[ProcessId] = []
            async with AsyncExitStack() as processes:
                spec = self._make_spec(node, Path(processes.enter_context(private_folder())))
                spec = replace(spec, weights_digest=self._weights_digests.get(node.id))
                front = await ChildProcess.start(_ENTRYPOINT, node.id, spec)
                processes.push_async_callback(_kill_ranks, ranks)
                processes.push_async_callback(front.stop)

                error = await self._watch(front, ranks)
                if not self.max_model_len:
                    raise error
                now_s = time.monotonic()
                if now_s - self._serving_since_s.pop(node.id, now_s) >= STEADY_S:
                    back_off_s = FIRST_BACK_OFF_S
                log.error("%s; starting it again in %g s", error, back_off_s)
                self._addresses.pop(node.id, None)
                self._send_addresses()
                with suppress(TimeoutError):  # ranks that are still running are killed
                    async with asyncio.timeout(FRONT_SILENCE_S):
                        await _until_ranks_exit(ranks)
            await asyncio.sleep(back_off_s)
            back_off_s = min(2 * back_off_s, MAX_BACK_OFF_S)

    async def _watch(self, front: ChildProcess, ranks: list[ProcessId]) -> BatonError:
        """Follows a front process's events and collects its `ranks`. Returns why it ended."""
        timeout_s = FRONT_STARTUP_S
        try:
            while event := await _next_event(front, timeout_s):
                timeout_s = FRONT_SILENCE_S
                if event.rank:
                    ranks.append(event.rank)
                if event.address:
                    self._addresses[front.name] = event.address
                    self._serving_since_s[front.name] = time.monotonic()
                    self._weights_digests[front.name] = event.weights_digest
                    self._send_addresses()
        except BatonError as error:
            return error
        front.send_signal(signal.SIGKILL)
        for rank in ranks:
            kill(rank)
        return BatonError(f"{front.name} was frozen for {timeout_s} s, and has been killed")

    def _send_addresses(self) -> None:
        """Tells the router which nodes serve. At the start, it waits until all of them do."""
        if self.max_model_len or len(self._addresses) == len(self._node_tasks):
            self._router.send(list(self._addresses.values()))


async def _next_event(front: ChildProcess, timeout_s: int) -> NodeEvent | None:
    """Returns the front process's next event, or None if it is silent for that long."""
    # A second at a time, so that time in which the launcher was suspended does not count.
    for _ in range(timeout_s):
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                return await front.receive(NodeEvent)
    return None


async def _kill_ranks(ranks: list[ProcessId]) -> None:
    """Kills the ranks and waits for their exit, since their successors need the memory."""
    for rank in ranks:
        kill(rank)
    await _until_ranks_exit(ranks)


async def _until_ranks_exit(ranks: list[ProcessId]) -> None:
    for rank in ranks:
        await asyncio.to_thread(wait_for_exit, rank)
