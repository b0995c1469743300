"""Supervises the processes of `baton serve`."""

import asyncio
import logging
import signal
import time
from collections.abc import Sequence
from functools import partial

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton_cli.launch.child_process import ChildProcess
from baton_cli.launch.supervised_node import SupervisedNode

log = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.5
MAX_BACK_OFF_S = 30.0
STEADY_S = 60.0  # a node that has served this long starts over with the first back-off


class Supervisor:
    """Restarts nodes that die, with back-off, and sends the router the nodes' addresses."""

    def __init__(self, router: ChildProcess, nodes: Sequence[SupervisedNode]) -> None:
        self._router = router
        self._nodes = nodes
        self._addresses: dict[SupervisedNode, str] = {}
        self._serving_since_s: dict[SupervisedNode, float] = {}
        self._node_tasks = [asyncio.create_task(self._run_node(node)) for node in nodes]
        self._router_message = asyncio.create_task(router.receive(int))
        self.max_model_len = 0  # the router sends it once the cluster is ready

    async def until_ready(self) -> None:
        """Waits until every node serves. Raises if any process dies before that."""
        await self._until_router_message()
        self.max_model_len = self._router_message.result()
        self._router_message = asyncio.create_task(self._router.receive(int))

    async def supervise(self) -> None:
        """Returns once the router has drained, and raises if it dies."""
        try:
            await self._until_router_message()
        except BatonError:
            if not self._router.has_succeeded:
                raise

    def drain(self) -> bool:
        """Tells the router to finish its requests and exit."""
        self._router.send_signal(signal.SIGTERM)
        return True

    async def stop(self) -> None:
        tasks = self._router_message, *self._node_tasks
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # Each process stops before those that it calls, or it would log them as lost.
        await self._router.stop()
        for roles in ((NodeRole.DECODE, NodeRole.MIXED), (NodeRole.PREFILL,)):
            await asyncio.gather(*(node.stop() for node in self._nodes if node.role in roles))

    async def _until_router_message(self) -> None:
        """Waits for the router's next message, and raises if it or a node's task fails first."""
        tasks = self._router_message, *self._node_tasks
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)

    async def _run_node(self, node: SupervisedNode) -> None:
        back_off_s = FIRST_BACK_OFF_S
        while True:
            error = await node.run(partial(self._on_node_ready, node))
            if not self.max_model_len:
                raise error
            now_s = time.monotonic()
            if now_s - self._serving_since_s.pop(node, now_s) >= STEADY_S:
                back_off_s = FIRST_BACK_OFF_S
            log.error("%s; starting it again in %g s", error, back_off_s)
            self._addresses.pop(node, None)
            self._send_addresses()
            await node.reap()
            await asyncio.sleep(back_off_s)
            back_off_s = min(2 * back_off_s, MAX_BACK_OFF_S)

    def _on_node_ready(self, node: SupervisedNode, address: str) -> None:
        self._addresses[node] = address
        self._serving_since_s[node] = time.monotonic()
        if self.max_model_len or len(self._addresses) == len(self._nodes):
            self._send_addresses()

    def _send_addresses(self) -> None:
        self._router.send(list(self._addresses.values()))
