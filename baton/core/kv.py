"""The layout of a model's KV cache, and the fingerprint that two nodes need to share KV."""

from dataclasses import dataclass, fields, replace
from typing import Self

from baton.core.desired_state import INITIAL_WEIGHTS_ID
from baton.core.pool_spec import LayerRegion, PoolSpec
from baton.core.shard import UNSHARDED, Shard
from baton.core.units import ceil_div

PROTOCOL_VERSION = 2

SCALE_BYTES = 2  # of the scale that each key and each value has in fp8
_ALIGNMENT_BYTES = 16


@dataclass(frozen=True, slots=True)
class KVLayout:
    """The shape and dtype of a KV pool: [layers, blocks, kv_heads, 2, block_size, head_dim].

    The 2 is for K and V. In fp8, each head's part of a block ends with its scales, so they move
    with the block. A latent (MLA) cache has one head and only keys, which contain the values.

    A draft model's layers follow the model's, in an array of their own shape with the same blocks.
    Every rank has all their heads.
    """

    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: str  # such as "bfloat16", or "fp8 of bfloat16"
    element_bytes: int
    is_latent: bool = False
    draft_layers: int = 0
    draft_kv_heads: int = 0
    draft_head_dim: int = 0

    @property
    def draft(self) -> "KVLayout":
        """The layout of the draft model's layers alone."""
        shape = self.draft_layers, self.draft_kv_heads, self.draft_head_dim
        return KVLayout(*shape, self.block_size, self.dtype, self.element_bytes)

    def in_fp8(self) -> Self:
        return replace(self, dtype=f"fp8 of {self.dtype}", element_bytes=1)

    @property
    def is_fp8(self) -> bool:
        return self.element_bytes == 1

    @property
    def head_bytes(self) -> int:
        """The size of one head's keys and values in one block of one layer."""
        row_bytes = self.head_dim * self.element_bytes + (SCALE_BYTES if self.is_fp8 else 0)
        rows = self.block_size * (1 if self.is_latent else 2)
        return ceil_div(rows * row_bytes, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES

    @property
    def block_bytes(self) -> int:
        draft_bytes = self.draft.block_bytes if self.draft_layers else 0
        return self.layers * self.kv_heads * self.head_bytes + draft_bytes

    def for_shard(self, shard: Shard) -> Self:
        """Returns the layout of the part that one tensor-parallel rank holds."""
        return replace(self, kv_heads=len(shard.kv_heads(self.kv_heads)))

    def pool_spec(self, usable_blocks: int, shard: Shard = UNSHARDED) -> PoolSpec:
        """Returns the byte layout of one rank's pool, which has one more block for probes."""
        heads = shard.kv_heads(self.kv_heads)
        shapes = [(heads.start, len(heads), self.head_bytes)] * self.layers
        shapes += [(0, self.draft_kv_heads, self.draft.head_bytes)] * self.draft_layers
        regions = (LayerRegion(layer, *shape) for layer, shape in enumerate(shapes))
        return PoolSpec(usable_blocks + 1, tuple(regions))

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_size)


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Everything that determines what KV bytes mean. Nodes share KV only if theirs are equal."""

    checkpoint: str  # from `Checkpoint.id`
    layout: KVLayout
    protocol: int = PROTOCOL_VERSION
    weights: str = INITIAL_WEIGHTS_ID
    drafter: str = ""  # the speculative method whose KV is in the pool, and its draft model's id

    def difference(self, other: "Fingerprint") -> str | None:
        """Describes the first field that differs, with both values, or returns None."""
        if self.drafter != other.drafter:  # first, since it explains a different layer count
            here, there = self.drafter or "none", other.drafter or "none"
            return f"fingerprints differ in drafter: {here} here, {there} there"
        for ours, theirs in ((self.layout, other.layout), (self, other)):
            for name in (field.name for field in fields(ours)):
                here, there = getattr(ours, name), getattr(theirs, name)
                if here != there:
                    return f"fingerprints differ in {name}: {here} here, {there} there"
        return None
