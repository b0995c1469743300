"""What is asked of placement, and what it can answer."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from baton.core.block_hashes import BlockHashes, routing_keys
from baton.core.kv import Fingerprint
from baton.core.request import Request
from router.placement.nodes import NodeView


@dataclass
class PlacementRequest:
    request: Request
    avoided: Collection[NodeView] = ()  # as prefill nodes
    alone: bool = False
    _keys: dict[Fingerprint, tuple[int, ...]] = field(default_factory=dict)

    def block_keys(self, fingerprint: Fingerprint) -> tuple[int, ...]:
        """Of the blocks that a node could skip."""
        if fingerprint not in self._keys:
            tokens = self.request.token_ids
            blocks = range((len(tokens) - 1) // fingerprint.layout.block_size)
            hashes = BlockHashes(fingerprint, self.request).for_blocks(tokens, blocks)
            self._keys[fingerprint] = routing_keys(hashes)
        return self._keys[fingerprint]


class Placement(NamedTuple):
    cost: int
    decode: NodeView
    prefill: NodeView | None
    missing_tokens: int  # that the computing node is expected to compute
    missing_keys: tuple[int, ...]  # and so to cache

    @property
    def computes_prompt(self) -> NodeView:
        return self.prefill or self.decode


class Hold(NamedTuple):
    """The request had better wait for a busy node that has its prefix."""

    cost: int
    node: NodeView
    missing_tokens: int


class Delay(Enum):
    BUSY = auto()  # there will be room once other requests have ended
    NOWHERE = auto()  # no node could take it even if idle, so it must keep no others waiting


PlacementResult = Placement | Hold | Delay
