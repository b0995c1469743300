"""A front's life, under `baton serve` or on its own. It starts the rank, and neither outlives the
other."""

import asyncio
import logging
import os
import uuid
from collections.abc import Callable, Mapping

from baton.node.front import Front, Tap
from baton.node.vitals import Vitals
from baton.telemetry.processes import identify
from baton_cli import telemetry
from baton_cli.children.pipes import Child
from baton_cli.children.specs import NodeNews, NodeSpec, RankSpec

log = logging.getLogger(__name__)


class FrontProcess:
    def __init__(
        self, node: NodeSpec, vitals: Vitals, rank_environment: Mapping[str, str] | None = None
    ) -> None:
        self._node = node
        self._vitals = vitals
        self._rank_environment = rank_environment
        self._endpoint = node.endpoint
        self._serving: Front | None = None

    def drain(self) -> bool:
        if self._serving:
            log.info("draining, for up to %g s", self._node.grace_s)
            self._serving.leave(self._node.grace_s)
        return self._serving is not None

    async def run(self, tell: Callable[[NodeNews], None]) -> None:
        """Returns once it has drained, and raises if the rank dies."""
        while True:
            with telemetry.node_spans(self._node.role, self._node.id) as tap:
                await self._run_incarnation(tell, tap)
            if self._vitals.is_leaving:
                return
            log.warning("starting again with new memory: too much of the pool was in quarantine")

    async def _run_incarnation(self, tell: Callable[[NodeNews], None], tap: Tap | None) -> None:
        node, incarnation = self._node, uuid.uuid4().hex
        front = Front(node.folder, self._endpoint, node.credentials, incarnation, self._vitals, tap)
        self._endpoint = front.endpoint  # the next one has the same port
        spec = RankSpec(node, incarnation, front.endpoint.advertised, os.getpid())
        rank = await Child.start("rank", f"{node.id} rank 0", spec, self._rank_environment)
        try:
            tell(NodeNews(rank=identify(rank.pid)))
            await rank.report(bool)
            await front.start()
            self._serving = front
            tell(NodeNews(address=spec.address))
            await _until_either_ends(rank, front)
        finally:
            self._serving = None
            await front.stop()
            await rank.stop()


async def _until_either_ends(rank: Child, front: Front) -> None:
    ends = asyncio.create_task(rank.report(bool)), asyncio.create_task(front.until_drained())
    try:
        done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for end in ends:
            end.cancel()
