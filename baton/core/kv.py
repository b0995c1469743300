"""The shape of a model's KV, and what must be equal for two nodes to share it."""

from dataclasses import dataclass, fields

from baton.core.pool import Plane, PoolSpec
from baton.core.units import ceil_div

PROTOCOL_VERSION = 1


@dataclass(frozen=True, slots=True)
class KVLayout:
    """A pool is [layers, blocks, kv_heads, 2 (K and V), block_size, head_dim]."""

    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: str
    element_bytes: int

    @property
    def head_bytes(self) -> int:
        return 2 * self.block_size * self.head_dim * self.element_bytes

    @property
    def block_bytes(self) -> int:
        return self.layers * self.kv_heads * self.head_bytes

    def shape(self, num_blocks: int) -> tuple[int, ...]:
        return (self.layers, num_blocks, self.kv_heads, 2, self.block_size, self.head_dim)

    def pool(self, usable_blocks: int) -> PoolSpec:
        planes = (Plane(layer, 0, self.kv_heads, self.head_bytes) for layer in range(self.layers))
        return PoolSpec(usable_blocks + 1, tuple(planes))  # and the spare block

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_size)


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Everything that gives KV bytes their meaning. KV moves only between equal ones."""

    checkpoint: str
    layout: KVLayout
    protocol: int = PROTOCOL_VERSION

    def difference(self, other: "Fingerprint") -> str | None:
        """Names the first field that differs, with both values."""
        for ours, theirs in ((self.layout, other.layout), (self, other)):
            for name in (field.name for field in fields(ours)):
                here, there = getattr(ours, name), getattr(theirs, name)
                if here != there:
                    return f"fingerprints differ in {name}: {here} here, {there} there"
        return None
