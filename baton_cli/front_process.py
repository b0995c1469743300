"""A front's life, under `baton serve` or on its own. It starts the ranks, and none outlives
another."""

import logging
import os
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from baton.core.errors import BatonError
from baton.node.front import Front, Tap
from baton.node.vitals import Vitals
from baton_cli import ranks, telemetry
from baton_cli.children.specs import NodeNews, NodeSpec, RankSpec

log = logging.getLogger(__name__)

_NEEDS_NEW_MEMORY = "too much of the pool was in quarantine"


class FrontProcess:
    def __init__(self, node: NodeSpec, vitals: Vitals) -> None:
        self._node = node
        self._vitals = vitals
        self._endpoint = node.endpoint
        self._serving: Front | None = None

    def drain(self) -> bool:
        """Returns whether it serves. If not, it leaves once it has started."""
        self._vitals.is_leaving = True
        if self._serving:
            log.info("%s is draining, for up to %g s", self._node.id, self._node.grace_s)
            self._serving.leave(self._node.grace_s)
        return self._serving is not None

    async def run(self, tell: Callable[[NodeNews], None]) -> None:
        """Returns once it has drained, and raises if a rank dies."""
        while True:
            with telemetry.node_spans(self._node.role, self._node.id) as tap:
                await self._run_incarnation(tell, tap)
            if self._vitals.is_leaving:
                return
            if self._node.meeting:  # its other hosts have exited, and nothing here can start them
                raise BatonError(f"{_NEEDS_NEW_MEMORY}; start this node again on all its hosts")
            log.warning("starting again with new memory: %s", _NEEDS_NEW_MEMORY)

    async def _run_incarnation(self, tell: Callable[[NodeNews], None], tap: Tap | None) -> None:
        node, incarnation = self._node, uuid.uuid4().hex
        front = Front(node.folder, self._endpoint, node.credentials, incarnation, self._vitals, tap)
        self._endpoint = front.endpoint  # the next one has the same port
        spec = RankSpec(node, 0, incarnation, front.endpoint.advertised, os.getpid())
        async with AsyncExitStack() as stack:
            try:
                starting = ranks.started(spec, lambda rank: tell(NodeNews(rank=rank)))
                first, digest = await stack.enter_async_context(starting)
                self._node = replace(node, weights_digest=digest)
                if self._vitals.is_leaving:
                    return
                await front.start()
                self._serving = front
                tell(NodeNews(address=spec.address, weights_digest=digest))
                await ranks.until_first(first.report(bool), front.until_drained())
            finally:  # before the ranks stop, which can take seconds
                self._serving = None
                await front.stop()
