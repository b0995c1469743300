"""Pauses, resumes, puts to sleep and wakes the cluster. Each change is a new `DesiredState`."""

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

DEFAULT_TIMEOUT_S = 300.0
_EVICTION_S = 30.0  # the time that nodes get to evict their requests after the grace period


class PauseMode(StrEnum):
    """What a pause does with running requests: abort them, wait for them, or keep them queued."""

    ABORT = "abort"
    WAIT = "wait"
    KEEP = "keep"


class ClusterControl:
    """Changes the cluster's desired state, and waits until every node has applied it.

    Call the methods inside `async with lock()`. A call that failed is safe to repeat.
    """

    def __init__(self, cluster: ClusterConnection, registry: Registry) -> None:
        self._cluster = cluster
        self._registry = registry

    @asynccontextmanager
    async def lock(self) -> AsyncIterator[None]:
        """Keeps all other callers, on any router, from changing the desired state."""
        async with self._registry.lock():
            # The last holder may have been another router, whose change is still on its way.
            await self._cluster.sync()
            if not self._cluster.nodes:
                raise RequestError("no node is up", status=HTTPStatus.SERVICE_UNAVAILABLE)
            yield

    async def pause(self, mode: PauseMode, timeout_s: float) -> None:
        """Stops generation. With `WAIT`, requests that outlast `timeout_s` are kept queued."""
        current = self._cluster.desired_state
        if mode is PauseMode.ABORT:
            self._cluster.abort_requests(only_started=current.paused)
        if mode is PauseMode.WAIT:
            await self.apply(replace(current, paused=True), timeout_s + _EVICTION_S, timeout_s)
        else:
            await self.apply(replace(current, paused=True), timeout_s)

    async def resume(self, timeout_s: float) -> None:
        await self.apply(replace(self._cluster.desired_state, paused=False), timeout_s)

    async def sleep(self, keeps_weights: bool, timeout_s: float) -> None:
        """Aborts all requests, and frees the devices' memory."""
        asleep = replace(self._cluster.desired_state, weights_asleep=True, pool_asleep=True)
        if not keeps_weights:
            asleep = replace(asleep, weights=WeightsInfo(NO_WEIGHTS_ID, asleep.weights.version))
        self._cluster.abort_requests()
        await self.apply(asleep, timeout_s)

    async def wake(self, weights: bool, pool: bool, timeout_s: float) -> None:
        """Wakes the weights, the KV pool, or both."""
        current = self._cluster.desired_state
        woken = replace(
            current,
            weights_asleep=current.weights_asleep and not weights,
            pool_asleep=current.pool_asleep and not pool,
        )
        await self.apply(woken, timeout_s)

    async def apply(self, state: DesiredState, timeout_s: float, grace_s: float = 0.0) -> None:
        """Makes `state` the desired state, and returns when every node has reached it."""
        cluster = self._cluster
        cluster.adopt(replace(state, number=cluster.desired_state.number + 1, grace_s=grace_s))
        await cluster.command(cluster.nodes, CommandType.WAIT_CONVERGED, timeout_s)
