"""Keeps the processes of a cluster on this host going, and tells its router where the nodes are."""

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
LONGEST_BACK_OFF_S = 30.0
STEADY_S = 60.0  # a node that has served this long starts over with the first back-off


class Supervisor:
    def __init__(self, router: ChildProcess, nodes: Sequence[SupervisedNode]) -> None:
        self._router = router
        self._nodes = nodes
        self._addresses: dict[SupervisedNode, str] = {}
        self._serving_since_s: dict[SupervisedNode, float] = {}
        self._keepers = [asyncio.create_task(self._keep(node)) for node in nodes]
        self._router_news = asyncio.create_task(router.receive(int))
        self.max_model_len = 0  # until it is ready

    async def until_ready(self) -> None:
        """Until then, any death is the end: the cluster would not be the one asked for."""
        await self._until_router_speaks()
        self.max_model_len = self._router_news.result()
        self._router_news = asyncio.create_task(self._router.receive(int))

    async def supervise(self) -> None:
        """Returns once the router has drained, and raises if it dies."""
        try:
            await self._until_router_speaks()
        except BatonError:
            if not self._router.has_succeeded:
                raise

    def drain(self) -> bool:
        self._router.send_signal(signal.SIGTERM)
        return True

    async def stop(self) -> None:
        tasks = self._router_news, *self._keepers
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # Callers go before those they call, or they would report them as lost.
        await self._router.stop()
        for roles in ((NodeRole.DECODE, NodeRole.MIXED), (NodeRole.PREFILL,)):
            await asyncio.gather(*(node.stop() for node in self._nodes if node.role in roles))

    async def _until_router_speaks(self) -> None:
        tasks = self._router_news, *self._keepers
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)

    async def _keep(self, node: SupervisedNode) -> None:
        back_off_s = FIRST_BACK_OFF_S
        while True:
            ending = await node.run(partial(self._serves, node))
            if not self.max_model_len:
                raise ending
            now_s = time.monotonic()
            if now_s - self._serving_since_s.pop(node, now_s) >= STEADY_S:
                back_off_s = FIRST_BACK_OFF_S
            log.error("%s; starting it again in %g s", ending, back_off_s)
            self._addresses.pop(node, None)
            self._tell_router()
            await node.bury()
            await asyncio.sleep(back_off_s)
            back_off_s = min(2 * back_off_s, LONGEST_BACK_OFF_S)

    def _serves(self, node: SupervisedNode, address: str) -> None:
        self._addresses[node] = address
        self._serving_since_s[node] = time.monotonic()
        if self.max_model_len or len(self._addresses) == len(self._nodes):
            self._tell_router()

    def _tell_router(self) -> None:
        self._router.send(list(self._addresses.values()))
