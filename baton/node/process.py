"""A front's life, under `baton serve` or on its own. It starts the ranks, and none outlives
another."""

import logging
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace

from baton.core.errors import BatonError
from baton.node.health import HealthState
from baton.node.server import Interceptor, NodeServer
from baton.node.spec import NodeSpec, RankSpec
from baton.telemetry import otlp
from baton_cli.launch import ranks
from baton_cli.launch.specs import NodeEvent

log = logging.getLogger(__name__)

_NEEDS_NEW_MEMORY = "too much of the pool was in quarantine"


class NodeProcess:
    def __init__(self, node: NodeSpec, health: HealthState) -> None:
        self._node = node
        self._health = health
        self._endpoint = node.endpoint
        self._serving: NodeServer | None = None

    def drain(self) -> bool:
        """Returns whether it serves. If not, it leaves once it has started."""
        self._health.is_leaving = True
        if self._serving:
            log.info("%s is draining, for up to %g s", self._node.id, self._node.grace_s)
            self._serving.leave(self._node.grace_s)
        return self._serving is not None

    async def run(self, tell: Callable[[NodeEvent], None]) -> None:
        """Returns once it has drained, and raises if a rank dies."""
        while True:
            with open_interceptor(self._node) as interceptor:
                await self._run_incarnation(tell, interceptor)
            if self._health.is_leaving:
                return
            if (
                self._node.master_addr
            ):  # its other hosts have exited, and nothing here can start them
                raise BatonError(f"{_NEEDS_NEW_MEMORY}; start this node again on all its hosts")
            log.warning("starting again with new memory: %s", _NEEDS_NEW_MEMORY)

    async def _run_incarnation(
        self, tell: Callable[[NodeEvent], None], interceptor: Interceptor | None
    ) -> None:
        node, incarnation = self._node, uuid.uuid4().hex
        front = NodeServer(
            node.folder, self._endpoint, node.credentials, incarnation, self._health, interceptor
        )
        self._endpoint = front.endpoint  # the next one has the same port
        spec = RankSpec(node, 0, incarnation, front.endpoint.advertised, os.getpid())
        async with AsyncExitStack() as stack:
            try:
                starting = ranks.started(spec, lambda rank: tell(NodeEvent(rank=rank)))
                first, digest = await stack.enter_async_context(starting)
                self._node = replace(node, weights_digest=digest)
                if self._health.is_leaving:
                    return
                await front.start()
                self._serving = front
                tell(NodeEvent(address=spec.address, weights_digest=digest))
                await ranks.until_first(first.receive(bool), front.until_drained())
            finally:  # before the ranks stop, which can take seconds
                self._serving = None
                await front.stop()


@contextmanager
def open_interceptor(node: NodeSpec) -> Iterator[Interceptor | None]:
    """Yields the interceptor that makes the node's spans, or None if tracing is off."""
    with otlp.open_tracer(node.telemetry, f"baton-{node.role}", node.id) as tracer:
        if tracer is None:
            yield None
        else:
            from baton.node.tracing import NodeTracer  # it needs the tracing extra

            yield NodeTracer(tracer)
