"""Gives every node the adapter catalog and the archives that it lacks, and this router too."""

import asyncio
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from functools import partial
from typing import NoReturn

from baton.checkpoint.adapter_archive import AdapterArchive
from baton.core.adapters import ALREADY_SENT, AdaptersInUse
from baton.core.errors import BatonError
from baton.core.messages import CommandType
from baton.core.node import NodeState
from baton.core.retry import jittered
from baton.wire.streams import StreamClosedError
from router.cluster.adapter_transfers import AdapterTransfers
from router.cluster.adapters import AdapterVersion
from router.cluster.connection import ClusterConnection
from router.placement.nodes import NodeView

log = logging.getLogger(__name__)

FIRST_RETRY_S = 1.0
MAX_RETRY_S = 300.0

# A version, with the node that it goes to, or with None if it comes to this router.
_Transfer = tuple[AdapterVersion, NodeView | None]


def has_room_for(node: NodeView, rank: int) -> bool:
    """Whether the node has slots that take an adapter of this rank."""
    return node.info.limits.max_lora_rank >= max(rank, 1)


class AdapterSyncer:
    """Compares what each node has with what this router needs, and closes the gap.

    Every router runs one. A node takes an archive from one router at a time, and the others stop
    when it reports the version.
    """

    def __init__(self, cluster: ClusterConnection, transfers: AdapterTransfers) -> None:
        self._cluster = cluster
        self._adapters = cluster.adapters
        self._transfers = transfers
        self._told: dict[NodeView, AdaptersInUse] = {}
        self._running: dict[_Transfer, asyncio.Task[None]] = {}
        self._refusals: dict[_Transfer, str] = {}
        # A node that joins gets one archive at a time, and so does a router that joins.
        self._locks = defaultdict[NodeView | None, asyncio.Lock](asyncio.Lock)
        self._synced = asyncio.Event()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._adapters.changed.wait()
                self._adapters.changed.clear()
                self._tell_nodes()
                self._update_transfers(tasks)
                self._synced.set()
                self._synced.clear()

    async def distribute(self, version: AdapterVersion) -> None:
        """Waits until `nodes_lacking` is empty. Raises `BatonError` if one of them refuses."""
        self._tell_nodes()
        await self._cluster.sync()  # a node may just have freed this very version
        while lacking := self.nodes_lacking(version):
            for node in lacking:
                if refusal := self._refusals.get((version, node)):
                    raise BatonError(f"{node.info.id}: {refusal}")
            await self._synced.wait()

    def nodes_lacking(self, version: AdapterVersion) -> list[NodeView]:
        """Returns the nodes that a load waits for. Any others get the version when they can."""
        lacking = (node for node in self._cluster.usable_nodes() if _lacks(node, version))
        return [node for node in lacking if node.status.state is not NodeState.STALLED]

    def _tell_nodes(self) -> None:
        catalog, in_use, nodes = self._adapters.catalog, self._adapters.in_use, self._cluster.nodes
        for node in nodes:
            told = self._told.get(node, AdaptersInUse())
            if told.catalog_number != catalog.number:
                self._cluster.send(node, catalog)
            if told != in_use:
                self._cluster.send(node, in_use)
        self._told = dict.fromkeys(nodes, in_use)

    def _update_transfers(self, tasks: asyncio.TaskGroup) -> None:
        nodes = set(self._cluster.nodes)
        needed: dict[_Transfer, Callable[[], Coroutine[None, None, None]]] = {}
        for version in self._adapters.versions.values():
            if archive := version.archive:
                for node in nodes:
                    if _lacks(node, version):
                        needed[version, node] = partial(self._upload, version, node, archive)
            elif self._nodes_with(version):
                needed[version, None] = partial(self._download, version)
        for transfer in self._running.keys() - needed.keys():
            self._running.pop(transfer).cancel()
            self._refusals.pop(transfer, None)
        for transfer, attempt in needed.items():
            if transfer not in self._running:
                self._running[transfer] = tasks.create_task(self._repeat(transfer, attempt))
        for gone in self._locks.keys() - nodes - {None}:
            del self._locks[gone]

    async def _repeat(
        self, transfer: _Transfer, attempt: Callable[[], Coroutine[None, None, None]]
    ) -> None:
        """Tries a transfer until it is cancelled, which it is once it has had its effect."""
        (version, node), delay_s = transfer, FIRST_RETRY_S
        # A load does not wait behind all that a joining node lacks.
        is_urgent = node and version.digest in self._adapters.in_use.digests
        while True:
            try:
                async with nullcontext() if is_urgent else self._locks[node]:
                    await attempt()
            except StreamClosedError as error:
                log.info("a transfer of the adapter %.16s broke off: %s", version.digest, error)
            except BatonError as error:
                if str(error) != ALREADY_SENT:
                    target = node.info.id if node else "this router"
                    log.warning("%s lacks the adapter %.16s: %s", target, version.digest, error)
                    self._refusals[transfer] = str(error)
                    self._adapters.changed.set()
                    delay_s = min(4 * delay_s, MAX_RETRY_S)
            await asyncio.sleep(jittered(delay_s))

    async def _upload(
        self, version: AdapterVersion, node: NodeView, archive: AdapterArchive
    ) -> None:
        # The node must first hear that the version is in use, or it would free it at once.
        await self._cluster.try_command([node], CommandType.PING)
        try:
            await self._transfers.upload(node.info, archive)
        except ValueError:  # the archive is closed, and this task is about to be cancelled
            if self._adapters.versions.get(version.digest) is version:
                raise

    async def _download(self, version: AdapterVersion) -> None:
        if nodes := self._nodes_with(version):
            archive = await self._transfers.download(random.choice(nodes).info, version)
            self._adapters.add_archive(archive)

    def _nodes_with(self, version: AdapterVersion) -> list[NodeView]:
        return [node for node in self._cluster.nodes if version.digest in node.adapters]


def _lacks(node: NodeView, version: AdapterVersion) -> bool:
    return has_room_for(node, version.rank) and version.digest not in node.adapters
