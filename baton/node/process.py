"""The life of a node on one host: it starts the ranks, serves, drains and stops with them."""

import asyncio
import logging
import os
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from dataclasses import dataclass, replace

from baton.core.errors import BatonError
from baton.core.liveness import DRAIN_OVERTIME_S, HEARTBEAT_S
from baton.core.node import NodeState
from baton.node.health import HealthState
from baton.node.server import Interceptor, NodeServer
from baton.node.spec import NodeSpec, RankSpec
from baton.node.waiting import until_first
from baton.telemetry import otlp

log = logging.getLogger(__name__)

_RESTART_REASON = "too much of the pool was in quarantine"


@dataclass(frozen=True)
class RunningRanks:
    """The rank processes of a node on this host, once they have all loaded the model."""

    weights_digest: str
    # Returns if rank 0 stops in order to get a new KV pool, and raises if any rank dies.
    until_stopped: Callable[[], Awaitable[object]]


# Starts this host's ranks, from the given one on. It stops them when the context is left.
RankStarter = Callable[[RankSpec], AbstractAsyncContextManager[RunningRanks]]


class NodeProcess:
    """Runs a node's gRPC server and its ranks, so that neither outlives the other.

    When rank 0 stops because of quarantined blocks, both start again as a new incarnation.
    """

    def __init__(self, node: NodeSpec, health: HealthState, start_ranks: RankStarter) -> None:
        self._node = node
        self._health = health
        self._start_ranks = start_ranks
        self._endpoint = node.endpoint
        self._server: NodeServer | None = None  # set only while the node serves

    def drain(self) -> bool:
        """Starts a drain. Returns False if the node is still starting, and so has no requests."""
        self._health.is_leaving = True
        if self._server:
            log.info("%s is draining, for up to %g s", self._node.id, self._node.grace_s)
            self._server.leave(self._node.grace_s)
        return self._server is not None

    async def run(self, on_ready: Callable[[str, str], None]) -> None:
        """Serves until the node has drained, and raises if a rank dies.

        Each incarnation calls `on_ready` with its address and the digest of its weights.
        """
        while True:
            with _open_interceptor(self._node) as interceptor:
                await self._run_incarnation(on_ready, interceptor)
            if self._health.is_leaving:
                return
            if self._node.master_addr:  # the other hosts' ranks have exited, and are not ours
                raise BatonError(f"{_RESTART_REASON}; start this node again on all its hosts")
            log.warning("starting again with new memory: %s", _RESTART_REASON)

    async def _run_incarnation(
        self, on_ready: Callable[[str, str], None], interceptor: Interceptor | None
    ) -> None:
        node, incarnation = self._node, uuid.uuid4().hex
        server = NodeServer(
            node.folder, self._endpoint, node.credentials, incarnation, self._health, interceptor
        )
        self._endpoint = server.endpoint  # so that the next incarnation has the same port
        spec = RankSpec(node, 0, incarnation, server.endpoint.advertised, os.getpid())
        async with AsyncExitStack() as stack:
            try:
                ranks = await stack.enter_async_context(self._start_ranks(spec))
                self._node = replace(node, weights_digest=ranks.weights_digest)
                if self._health.is_leaving:
                    return
                await server.start()
                self._server = server
                on_ready(spec.address, ranks.weights_digest)
                await until_first(
                    ranks.until_stopped(), server.until_drained(), server.until_failed()
                )
            finally:  # the server stops first, since stopping the ranks can take seconds
                self._server = None
                await server.stop()


class HeadlessNode:
    """Runs the ranks of a multi-host node on a host other than the first.

    These ranks follow rank 0. The host has no gRPC server, and holds no lease.
    """

    def __init__(
        self, node: NodeSpec, host_rank: int, health: HealthState, start_ranks: RankStarter
    ) -> None:
        self._spec = RankSpec(node, host_rank * len(node.environments))
        self._health = health
        self._start_ranks = start_ranks
        self._is_serving = False
        self._drain_timeout = asyncio.timeout(None)

    def drain(self) -> bool:
        """Keeps the ranks up while host 0 drains. Returns False if they are still starting."""
        if self._is_serving and not self._health.is_leaving:
            wait_s = self._spec.node.grace_s + DRAIN_OVERTIME_S
            log.info("waiting up to %g s for host 0 to drain", wait_s)
            self._health.is_leaving = True
            self._drain_timeout.reschedule(asyncio.get_running_loop().time() + wait_s)
        return self._is_serving

    async def run(self, on_ready: Callable[[int], None]) -> None:
        """Runs until the ranks end, which is an error unless a drain was started.

        It calls `on_ready` with this host's first rank, once that has joined rank 0.
        """
        try:
            async with self._drain_timeout, self._start_ranks(self._spec) as ranks:
                self._is_serving = True
                on_ready(self._spec.rank)
                await until_first(ranks.until_stopped(), self._report_health())
        except (BatonError, TimeoutError):
            if not self._health.is_leaving:
                raise

    async def _report_health(self) -> None:
        while True:  # only host 0 can tell whether the engine makes progress
            self._health.update(NodeState.READY)
            await asyncio.sleep(HEARTBEAT_S)


@contextmanager
def _open_interceptor(node: NodeSpec) -> Iterator[Interceptor | None]:
    """Yields the interceptor that makes the node's spans, or None if tracing is off."""
    with otlp.open_tracer(node.telemetry, f"baton-{node.role}", node.id) as tracer:
        if tracer is None:
            yield None
        else:
            from baton.node.tracing import NodeTracer  # it needs the tracing extra

            yield NodeTracer(tracer)
