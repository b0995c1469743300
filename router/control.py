"""Pauses a cluster, puts it to sleep and wakes it. Each change is a new regime."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from enum import StrEnum
from http import HTTPStatus

from baton.core.errors import RequestError
from baton.core.messages import Verb
from baton.core.regime import NO_WEIGHTS, Regime, Weights
from baton.registry.base import Registry
from router.cluster import Cluster

TIMEOUT_S = 300.0
# To hand work back once its grace has passed.
_WIND_DOWN_S = 30.0


class PauseMode(StrEnum):
    """What becomes of the requests in hand."""

    ABORT = "abort"
    WAIT = "wait"
    KEEP = "keep"


class Control:
    """Call the others within `exclusively`. A call that failed can be made again."""

    def __init__(self, cluster: Cluster, registry: Registry) -> None:
        self._cluster = cluster
        self._registry = registry

    @asynccontextmanager
    async def exclusively(self) -> AsyncIterator[None]:
        async with self._registry.lock():
            # The last holder may have been another router, whose regime is still on its way.
            await self._cluster.try_command(self._cluster.nodes, Verb.PING)
            if not self._cluster.nodes:
                raise RequestError("no node is up", status=HTTPStatus.SERVICE_UNAVAILABLE)
            yield

    async def pause(self, mode: PauseMode, timeout_s: float) -> None:
        """Under `wait`, what has not finished within the time is kept."""
        regime = self._cluster.regime
        if mode is PauseMode.ABORT:
            self._cluster.dismiss(only_begun=regime.paused)
        if mode is PauseMode.WAIT:
            await self.enact(replace(regime, paused=True), timeout_s + _WIND_DOWN_S, timeout_s)
        else:
            await self.enact(replace(regime, paused=True), timeout_s)

    async def resume(self, timeout_s: float) -> None:
        await self.enact(replace(self._cluster.regime, paused=False), timeout_s)

    async def sleep(self, keeps_weights: bool, timeout_s: float) -> None:
        regime = replace(self._cluster.regime, weights_asleep=True, pool_asleep=True)
        if not keeps_weights:
            regime = replace(regime, weights=Weights(NO_WEIGHTS, regime.weights.version))
        self._cluster.dismiss()
        await self.enact(regime, timeout_s)

    async def wake(self, weights: bool, pool: bool, timeout_s: float) -> None:
        regime = self._cluster.regime
        woken = replace(
            regime,
            weights_asleep=regime.weights_asleep and not weights,
            pool_asleep=regime.pool_asleep and not pool,
        )
        await self.enact(woken, timeout_s)

    async def enact(self, regime: Regime, timeout_s: float, grace_s: float = 0.0) -> None:
        """Returns when every node has reached it."""
        cluster = self._cluster
        cluster.adopt(replace(regime, number=cluster.regime.number + 1, grace_s=grace_s))
        await cluster.command(cluster.nodes, Verb.SETTLE, timeout_s)
