"""Pauses a cluster, puts it to sleep and wakes it. Each change is a new desired state."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from enum import StrEnum
from http import HTTPStatus

from baton.core.desired_state import NO_WEIGHTS_ID, DesiredState, WeightsInfo
from baton.core.errors import RequestError
from baton.core.messages import CommandType
from baton.registry.base import Registry
from router.cluster.connection import ClusterConnection

TIMEOUT_S = 300.0
# To hand work back once its grace has passed.
_WIND_DOWN_S = 30.0


class PauseMode(StrEnum):
    """What becomes of the requests in hand."""

    ABORT = "abort"
    WAIT = "wait"
    KEEP = "keep"


class ClusterControl:
    """Call the others within `exclusively`. A call that failed can be made again."""

    def __init__(self, cluster: ClusterConnection, registry: Registry) -> None:
        self._cluster = cluster
        self._registry = registry

    @asynccontextmanager
    async def exclusively(self) -> AsyncIterator[None]:
        async with self._registry.lock():
            # The last holder may have been another router, whose desired state is still on its way.
            await self._cluster.try_command(self._cluster.nodes, CommandType.PING)
            if not self._cluster.nodes:
                raise RequestError("no node is up", status=HTTPStatus.SERVICE_UNAVAILABLE)
            yield

    async def pause(self, mode: PauseMode, timeout_s: float) -> None:
        """Under `wait`, what has not finished within the time is kept."""
        desired_state = self._cluster.desired_state
        if mode is PauseMode.ABORT:
            self._cluster.dismiss(only_started=desired_state.paused)
        if mode is PauseMode.WAIT:
            await self.enact(
                replace(desired_state, paused=True), timeout_s + _WIND_DOWN_S, timeout_s
            )
        else:
            await self.enact(replace(desired_state, paused=True), timeout_s)

    async def resume(self, timeout_s: float) -> None:
        await self.enact(replace(self._cluster.desired_state, paused=False), timeout_s)

    async def sleep(self, keeps_weights: bool, timeout_s: float) -> None:
        desired_state = replace(self._cluster.desired_state, weights_asleep=True, pool_asleep=True)
        if not keeps_weights:
            desired_state = replace(
                desired_state, weights=WeightsInfo(NO_WEIGHTS_ID, desired_state.weights.version)
            )
        self._cluster.dismiss()
        await self.enact(desired_state, timeout_s)

    async def wake(self, weights: bool, pool: bool, timeout_s: float) -> None:
        desired_state = self._cluster.desired_state
        woken = replace(
            desired_state,
            weights_asleep=desired_state.weights_asleep and not weights,
            pool_asleep=desired_state.pool_asleep and not pool,
        )
        await self.enact(woken, timeout_s)

    async def enact(
        self, desired_state: DesiredState, timeout_s: float, grace_s: float = 0.0
    ) -> None:
        """Returns when every node has reached it."""
        cluster = self._cluster
        cluster.adopt(
            replace(desired_state, number=cluster.desired_state.number + 1, grace_s=grace_s)
        )
        await cluster.command(cluster.nodes, CommandType.WAIT_CONVERGED, timeout_s)
