"""The placement policies of `--policy`. Each gives every node a cost, and the cheapest wins."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from baton.core.settings import PlacementPolicy
from router.placement.nodes import Column, NodeColumns

# A token that a node must compute also delays every later request there, so it counts this much.
MISSING_TOKEN_WEIGHT = 4
# Over a whole answer, reading this many tokens of KV at each step costs as much as computing one.
KV_TOKENS_PER_COMPUTED = 4

# (nodes, the prompt tokens that each node has not cached) -> the cost on each node
CostFunction = Callable[[NodeColumns, Column], Column]


class Policy(NamedTuple):
    """The two cost functions of a placement policy."""

    prefill_cost: CostFunction  # of computing the prompt
    decode_cost: CostFunction  # of generating after a hand-off
    # Whether it looks up prefix hits, and may hold a request for the busy node that has them.
    is_cache_aware: bool = False


def _tokens_to_compute(nodes: NodeColumns, missing: Column) -> Column:
    decoding: Column = nodes.decodes * nodes.kv_tokens // KV_TOKENS_PER_COMPUTED
    # Without this term, a shared system prompt would keep all requests off nodes with empty pools.
    evicted: Column = np.maximum(missing - nodes.free_tokens, 0)
    return MISSING_TOKEN_WEIGHT * missing + evicted + nodes.tokens_ahead + decoding


def _tokens_to_store(nodes: NodeColumns, missing: Column) -> Column:
    return nodes.kv_tokens + missing


def _load(nodes: NodeColumns, missing: Column) -> Column:
    return nodes.sequences * nodes.decodes + nodes.tokens_ahead * (1 - nodes.decodes)


def _last_placed(nodes: NodeColumns, missing: Column) -> Column:
    return nodes.last_placed


POLICIES = {
    PlacementPolicy.COST: Policy(_tokens_to_compute, _tokens_to_store, is_cache_aware=True),
    PlacementPolicy.LEAST_LOADED: Policy(_load, _load),
    PlacementPolicy.ROUND_ROBIN: Policy(_last_placed, _last_placed),
}
