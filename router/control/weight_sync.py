"""Brings the cluster's weights to stale nodes: from their folder, or else from a peer."""

import asyncio
import logging
import random
from dataclasses import replace
from functools import partial
from typing import NoReturn

from baton.core.desired_state import INITIAL_WEIGHTS_ID, NO_WEIGHTS_ID, WeightsInfo
from baton.core.messages import CommandType
from baton.core.weight_updates import LoadWeights, ServeWeights
from router.cluster.connection import ClusterConnection
from router.control.cluster_control import TIMEOUT_S
from router.placement.nodes import NodeView

log = logging.getLogger(__name__)

RETRY_S = 5.0


class WeightSyncer:
    """Every router has one. A node that has the weights by now ignores a second offer."""

    def __init__(self, cluster: ClusterConnection) -> None:
        self._cluster = cluster
        self._patients: set[NodeView] = set()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._cluster.changed.wait()
                self._cluster.changed.clear()
                for node in self._cluster.nodes:
                    if node not in self._patients and self._can_be_helped(node):
                        self._patients.add(node)
                        tasks.create_task(self._heal(node))

    def _can_be_helped(self, node: NodeView) -> bool:
        desired_state = self._cluster.desired_state
        weights = desired_state.weights
        if node not in self._cluster.nodes:
            return False
        if desired_state.weights_asleep or weights.id in (
            NO_WEIGHTS_ID,
            node.info.fingerprint.weights,
        ):
            return False
        has_files = weights.folder is not None or weights.id == INITIAL_WEIGHTS_ID
        return has_files or bool(self._lenders(node, weights))

    def _lenders(self, node: NodeView, weights: WeightsInfo) -> list[NodeView]:
        """A lender needs the same tensor-parallel size, since each rank copies one rank's shard."""
        return [
            other
            for other in self._cluster.nodes
            if other.info.fingerprint.weights == weights.id
            and len(other.info.ranks) == len(node.info.ranks)
            and node.info.checkpoint.can_borrow(other.info.checkpoint, weights)
        ]

    async def _heal(self, node: NodeView) -> None:
        await self._cluster.try_command([node], CommandType.WAIT_CONVERGED, TIMEOUT_S)
        weights = self._cluster.desired_state.weights
        error = await self._fetch(node, weights) if self._can_be_helped(node) else None
        if error and weights == self._cluster.desired_state.weights:
            log.warning("%s still lacks version %s: %s", node.info.id, weights.version, error)
            await asyncio.sleep(RETRY_S)
        self._patients.remove(node)
        self._cluster.changed.set()

    async def _fetch(self, node: NodeView, weights: WeightsInfo) -> str | None:
        """Returns why it failed."""
        ask = partial(self._cluster.ask, timeout_s=TIMEOUT_S)
        if weights.id == INITIAL_WEIGHTS_ID:  # its own MODEL has them, if that has been put back
            weights = replace(weights, folder="", digest=node.info.checkpoint.weights_digest)
        # Even with no folder: this waits behind a trainer's last bucket, and may find it done.
        error = (await ask([node], lambda number, _: LoadWeights(number, weights)))[node].error
        if not error or not (lenders := self._lenders(node, weights)):
            return error
        lender = random.choice(lenders)
        loan = (await ask([lender], lambda number, _: ServeWeights(number, weights.id)))[lender]
        if loan.error:
            return f"{lender.info.id}: {loan.error}"
        sources = loan.result.sources
        return (await ask([node], lambda n, _: LoadWeights(n, weights, sources)))[node].error
