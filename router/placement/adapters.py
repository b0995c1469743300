"""Which nodes can run a request's LoRA adapter, and what it would cost each of them."""

from collections.abc import Sequence

import numpy as np

from baton.core.request import Adapter
from router.placement.nodes import Column, Mask, NodeView

# Both are in the tokens by which `--policy cost` compares nodes.
LOAD_COST = 1024  # of copying the adapter into a slot
SHARING_COST = 8192  # of each adapter that the node would have in use beyond its slots


def stores_adapter(nodes: Sequence[NodeView | None], adapter: Adapter) -> Mask:
    return np.array([node is not None and adapter.digest in node.adapters for node in nodes])


def adapter_costs(nodes: Sequence[NodeView | None], adapter: Adapter) -> Column:
    return np.array([_cost(node, adapter.digest) if node else 0 for node in nodes], np.int64)


def _cost(node: NodeView, digest: str) -> int:
    if not (slots := node.status.adapter_slots):
        return 0
    in_use = {*node.pending_adapters, *(each.digest for each in (*slots.running, *slots.waiting))}
    needs_load = digest not in in_use and digest not in slots.digests
    beyond_slots = max(len(in_use | {digest}) - node.info.limits.max_loras, 0)
    return LOAD_COST * needs_load + SHARING_COST * beyond_slots
