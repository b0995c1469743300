"""Times the router's choice of nodes for a request, in fleets of several sizes."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from time import thread_time

from baton.core.checkpoint import Checkpoint
from baton.core.messages import KVEvents
from baton.core.node import BlockCounts, FreeCapacity, NodeRole, NodeState, NodeStatus
from baton.core.settings import RouterSettings
from baton_cli.bench.lru import Lru
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.simulation.prompts import Prompts
from baton_cli.planner.traces import TracedRequest
from router.placement.decisions import Placement, PlacementRequest
from router.placement.node_pool import NodePool, PendingLoad
from router.placement.nodes import NodeView

TIMED_SHARE = 0.1  # of the requests: the last ones. Those before them fill the caches


@dataclass(frozen=True)
class PlacementTime:
    """Mean CPU times."""

    nodes: int
    cache_fill: float  # of the prefill pools, when the timing begins
    placement_us: float  # choosing nodes and booking them, without hashing
    hashing_us: float  # the prompt, which is the same work in any node_pool
    report_us: float  # taking in one node's status


class _Rig:
    """A router's books on half prefill and half decode nodes, which only cache what they get.

    There is always one prompt under way for every two prefill nodes.
    """

    def __init__(self, size: int, shape: NodeShape) -> None:
        self._shape = shape
        self._node_pool = NodePool(RouterSettings())
        self._under_way: deque[tuple[PendingLoad, tuple[int, ...]]] = deque()
        self._caches: dict[NodeView, Lru] = {}
        blocks = BlockCounts(shape.blocks, shape.blocks, 0, 0, 0)
        idle = NodeStatus(
            NodeState.READY, 0, 0, blocks, FreeCapacity(shape.max_num_seqs, blocks.free), 0, 0
        )
        for number in range(size):
            node = NodeView(
                shape.info((NodeRole.PREFILL, NodeRole.DECODE)[number % 2], number), idle
            )
            self._node_pool.add(node)
            self._caches[node] = Lru(shape.blocks)

    @property
    def cache_fill(self) -> float:
        sizes = [len(cache) for node, cache in self._caches.items() if not node.decodes]
        return sum(sizes) / (len(sizes) * self._shape.blocks)

    def report_s(self) -> float:
        """Every node reports a change, as busy ones do between any two placements."""
        news = [(n, replace(n.status, running=1 - n.status.running)) for n in self._caches]
        started_s = thread_time()
        for node, status in news:
            self._node_pool.update_status(node, status)
        return (thread_time() - started_s) / len(news)

    def place_s(self, ask: PlacementRequest, keys: tuple[int, ...]) -> float:
        """A request that is held is placed again, and both count."""
        spent_s, booking = 0.0, None
        while not booking:
            started_s = thread_time()
            if isinstance(verdict := self._node_pool.place(ask, Checkpoint()), Placement):
                booking = self._node_pool.add_pending_load(verdict, ask)
            spent_s += thread_time() - started_s
            if not booking or len(self._under_way) >= len(self._caches) // 4:
                self._finish(*self._under_way.popleft())
        self._under_way.append((booking, keys))
        return spent_s

    def _finish(self, booking: PendingLoad, keys: tuple[int, ...]) -> None:
        self._node_pool.clear_pending_blocks(booking)
        self._node_pool.clear_pending_prompt(booking)
        for node in (booking.nodes.decode, booking.nodes.computes_prompt):
            cache, total = self._caches[node], self._shape.blocks
            self._node_pool.update_cache_index(node, KVEvents(keys, cache.use(keys)))
            blocks = BlockCounts(total, total - len(cache), len(cache), 0, 0)
            self._node_pool.update_status(node, replace(node.status, blocks=blocks))


def measure(
    trace: Sequence[TracedRequest], shape: NodeShape, sizes: Iterable[int]
) -> list[PlacementTime]:
    """The fleets take turns at each request, so that all meet the same noise."""
    rigs, prompts = {size: _Rig(size, shape) for size in sizes}, Prompts()
    fingerprint = shape.info(NodeRole.PREFILL, 0).fingerprint
    filling = int(len(trace) * (1 - TIMED_SHARE))
    for traced in trace[:filling]:
        ask = PlacementRequest(prompts.request(traced))
        for rig in rigs.values():
            rig.place_s(ask, ask.block_keys(fingerprint))

    fills = {size: rig.cache_fill for size, rig in rigs.items()}
    hashing_s, placing_s, reporting_s = 0.0, dict.fromkeys(rigs, 0.0), dict.fromkeys(rigs, 0.0)
    for traced in trace[filling:]:
        ask, started_s = PlacementRequest(prompts.request(traced)), thread_time()
        keys = ask.block_keys(fingerprint)
        hashing_s += thread_time() - started_s
        for size, rig in rigs.items():
            reporting_s[size] += rig.report_s()
            placing_s[size] += rig.place_s(ask, keys)
    us = 1e6 / (len(trace) - filling)
    return [
        PlacementTime(
            size, fills[size], us * placing_s[size], us * hashing_s, us * reporting_s[size]
        )
        for size in rigs
    ]
