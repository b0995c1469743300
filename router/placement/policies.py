"""What `--policy` names. Each gives every node a cost for a request; the lowest gets it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from baton.core.settings import PlacementPolicy
from router.placement.nodes import Column, NodeColumns

# A token that a request makes a node compute delays all who come after it there, too.
MISSING_TOKEN_WEIGHT = 4
# Over an answer, reading this many tokens of KV at each step costs what computing one does.
KV_TOKENS_PER_COMPUTED = 4

Cost = Callable[[NodeColumns, Column], Column]  # also takes the prompt tokens that each node lacks


class Policy(NamedTuple):
    to_compute: Cost  # the prompt
    to_decode: Cost  # after a hand-off
    weighs_caches: bool = False


def _tokens_to_compute(nodes: NodeColumns, missing: Column) -> Column:
    decoding: Column = nodes.decodes * nodes.kv_tokens // KV_TOKENS_PER_COMPUTED
    # Or else a system prompt that all share would keep them from the nodes with empty pools.
    evicted: Column = np.maximum(missing - nodes.free_tokens, 0)
    return MISSING_TOKEN_WEIGHT * missing + evicted + nodes.tokens_ahead + decoding


def _tokens_to_hold(nodes: NodeColumns, missing: Column) -> Column:
    return nodes.kv_tokens + missing


def _load(nodes: NodeColumns, missing: Column) -> Column:
    return nodes.sequences * nodes.decodes + nodes.tokens_ahead * (1 - nodes.decodes)


def _last_turn(nodes: NodeColumns, missing: Column) -> Column:
    return nodes.last_placed


POLICIES = {
    PlacementPolicy.COST: Policy(_tokens_to_compute, _tokens_to_hold, weighs_caches=True),
    PlacementPolicy.LEAST_LOADED: Policy(_load, _load),
    PlacementPolicy.ROUND_ROBIN: Policy(_last_turn, _last_turn),
}
