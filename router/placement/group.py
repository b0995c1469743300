"""Places a request among nodes of one fingerprint: those that can pass KV to each other."""

import numpy as np

from baton.core.node import NodeInfo, blocks_to_reserve
from baton.core.settings import Disaggregate, RouterSettings
from router.placement.cache_index import CacheIndex
from router.placement.decisions import Delay, Hold, Placement, PlacementRequest, PlacementResult
from router.placement.nodes import Column, Mask, NodeColumns, NodeView
from router.placement.policies import POLICIES


class FingerprintGroup:
    def __init__(self, first: NodeInfo, settings: RouterSettings) -> None:
        self.checkpoint = first.checkpoint
        self._fingerprint = first.fingerprint
        self._disaggregate = settings.disaggregate
        self._policy = POLICIES[settings.policy]
        self.index = CacheIndex()
        self.slots: dict[NodeView, int] = {}
        self._nodes: list[NodeView | None] = []  # by slot
        self._table = np.zeros((len(NodeColumns._fields), 0), np.int64)
        self._columns = NodeColumns(*self._table)

    def add(self, node: NodeView) -> None:
        if None not in self._nodes:
            self._nodes.append(None)
            self._table = np.pad(self._table, ((0, 0), (0, 1)))
            self._columns = NodeColumns(*self._table)
        self.slots[node] = slot = self._nodes.index(None)
        self._nodes[slot] = node
        self.refresh(node)

    def refresh(self, node: NodeView) -> None:
        """At once: left to the next placement, this would be work for each busy node."""
        self._table[:, self.slots[node]] = node.row()

    def remove(self, node: NodeView) -> None:
        slot = self.slots.pop(node)
        self._nodes[slot], self._table[:, slot] = None, 0
        self.index.forget(slot)

    def place(self, ask: PlacementRequest) -> PlacementResult:
        nodes, request = self._columns, ask.request
        rows, blocks = len(request.choices), blocks_to_reserve(request, self._fingerprint.layout)
        fits = nodes.longest >= request.max_len
        could_own = fits & (nodes.most_sequences >= rows) & (nodes.most_blocks >= blocks)
        if ask.alone:
            # An idle node that lacks the room has lost it to writes that may never end.
            hosts = could_own & ((nodes.sequences > 0) | (nodes.room_blocks >= blocks))
            if not hosts.any():
                return Delay.BUSY if could_own.any() else Delay.NOWHERE
            slot = self._best(nodes.sequences, hosts)
            return Placement(int(nodes.sequences[slot]), self._node(slot), None, 0, ())

        owners, prefillers = could_own & (nodes.decodes == 1), fits & (nodes.decodes == 0)
        for avoided in ask.avoided:
            if avoided in self.slots:
                prefillers[self.slots[avoided]] = False
        if request.params.pooling and (could_own & prefillers).any():
            owners = could_own & prefillers  # nothing is generated, so nothing is handed off
        if request.params.pooling or self._disaggregate is Disaggregate.NEVER:
            prefillers[:] = False
        if not owners.any():
            return Delay.NOWHERE
        owners &= (nodes.room_sequences >= rows) & (nodes.room_blocks >= blocks)
        return self._choose(ask, owners, prefillers) if owners.any() else Delay.BUSY

    def _choose(self, ask: PlacementRequest, owners: Mask, prefillers: Mask) -> PlacementResult:
        nodes, policy, hands_off = self._columns, self._policy, bool(prefillers.any())
        computers, soon = prefillers if hands_off else owners, nodes.can_start_soon == 1
        may_keep = hands_off and self._disaggregate is Disaggregate.AUTO
        if not may_keep and not (computers & soon).any():
            return Delay.BUSY

        has_choice = np.count_nonzero(owners | prefillers) > 1 + hands_off
        keys = (
            ask.block_keys(self._fingerprint)
            if may_keep or (has_choice and policy.weighs_caches)
            else ()
        )
        hits = self.index.hits(keys, len(self._nodes))
        cached = hits * self._fingerprint.layout.block_size
        missing = len(ask.request.token_ids) - cached
        if may_keep and (keepers := owners & soon & nodes.can_keep(missing, cached)).any():
            computers, hands_off = keepers, False

        costs = policy.to_compute(nodes, missing)
        slot = self._best(costs, computers)
        if not soon[slot]:
            if (
                policy.weighs_caches
                and hits[slot] > hits[self._best(nodes.tokens_ahead, computers)]
            ):
                return Hold(int(costs[slot]), self._node(slot), int(missing[slot]))
            if not (computers & soon).any():
                return Delay.BUSY
            slot = self._best(costs, computers & soon)

        decode, prefill = self._node(slot), None
        if hands_off:
            decode, prefill = (
                self._node(self._best(policy.to_decode(nodes, missing), owners)),
                decode,
            )
        return Placement(int(costs[slot]), decode, prefill, int(missing[slot]), keys[hits[slot] :])

    def _best(self, costs: Column, among: Mask) -> int:
        """Equals take turns."""
        cheapest = np.flatnonzero(among & (costs == costs[among].min()))
        return int(cheapest[self._columns.last_placed[cheapest].argmin()])

    def _node(self, slot: int) -> NodeView:
        node = self._nodes[slot]
        assert node
        return node
