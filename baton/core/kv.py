"""KV pools as plain data: their shape, who may share them, and what moves between them."""

from dataclasses import dataclass, fields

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
    def layer_block_bytes(self) -> int:
        return self.kv_heads * 2 * self.block_size * self.head_dim * self.element_bytes

    @property
    def block_bytes(self) -> int:
        return self.layers * self.layer_block_bytes

    def shape(self, num_blocks: int) -> tuple[int, ...]:
        return (self.layers, num_blocks, self.kv_heads, 2, self.block_size, self.head_dim)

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


@dataclass(frozen=True, slots=True)
class PoolHandle:
    """How another process reaches a pool."""

    epoch: int
    num_blocks: int
    transport: str
    address: bytes  # only the transport reads it


@dataclass(frozen=True, slots=True)
class Shipment:
    """The blocks that one step completes for one peer: `sources[i]` goes to `targets[i]`."""

    number: int
    peer: str
    sources: tuple[int, ...]
    targets: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class LayerTiming:
    """When a layer's KV was ready and when it had landed, counted from the start of its step."""

    computed_ms: float
    sent_ms: float


@dataclass(frozen=True, slots=True)
class Shipped:
    """No write of this shipment is under way any more. Without an error, all have landed."""

    number: int
    layers: tuple[LayerTiming, ...] = ()
    error: str | None = None


@dataclass(frozen=True, slots=True)
class TransferReport:
    transport: str
    sent_tokens: int
    sent_bytes: int
    layers: tuple[LayerTiming, ...]  # of the last chunk
