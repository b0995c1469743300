"""Describes any KV pool as bytes, and works out which bytes of one pool belong in another."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

MAX_BLOCKS = 2**31 - 1  # kernels take their ids as int32


@dataclass(frozen=True, slots=True)
class LayerRegion:
    """One layer's array in a pool: [blocks, heads, head_bytes], for the heads that a rank holds.

    K and V share a region, and so do their scales in fp8. A latent cache is a region of one head.
    A drafter's KV is further layers.
    """

    layer: int
    first_head: int
    heads: int
    head_bytes: int

    @property
    def block_bytes(self) -> int:
        return self.heads * self.head_bytes


@dataclass(frozen=True)
class PoolSpec:
    """The byte layout of one rank's pool: its regions, one after the other."""

    num_blocks: int
    regions: tuple[LayerRegion, ...]

    @property
    def probe_block(self) -> int:
        """The last block. It never holds KV, so a peer can test a transport by writing to it."""
        return self.num_blocks - 1

    @property
    def heads(self) -> range:
        """The model's KV heads that this rank holds."""
        return range(self.regions[0].first_head, self.regions[0].first_head + self.regions[0].heads)

    @property
    def block_bytes(self) -> int:
        return self.size_bytes // self.num_blocks

    @cached_property
    def layers(self) -> int:
        return 1 + max(region.layer for region in self.regions)

    @cached_property
    def region_starts(self) -> list[int]:
        """The offset of each region, and of the pool's end."""
        return list(accumulate((self.num_blocks * p.block_bytes for p in self.regions), initial=0))

    @property
    def size_bytes(self) -> int:
        return self.region_starts[-1]


class Segment(NamedTuple):
    """A byte range to copy within each block, for a run of regions that have the same shape."""

    regions: range
    source_offset: int
    target_offset: int
    size: int


class PoolOverlap:
    """The heads that two ranks' pools have in common, which is what one writes into the other.

    It lets nodes of different tensor-parallel sizes exchange KV.
    """

    def __init__(self, source: PoolSpec, target: PoolSpec) -> None:
        def kinds(spec: PoolSpec) -> list[tuple[int, int]]:
            return [(region.layer, region.head_bytes) for region in spec.regions]

        if kinds(source) != kinds(target):
            raise ValueError("the two pools do not have the same regions")
        self._segments_by_layers: dict[range, list[Segment]] = {}
        self._pairs = list(zip(source.regions, target.regions, strict=True))
        self._by_layer: list[list[int]] = [[] for _ in range(source.layers)]
        for index, region in enumerate(source.regions):
            self._by_layer[region.layer].append(index)
        self._shapes = [
            (ours.first_head, ours.heads, theirs.first_head, theirs.heads, ours.head_bytes)
            for ours, theirs in self._pairs
        ]

    def segments(self, layers: range) -> list[Segment]:
        """Returns the byte ranges to copy for these layers."""
        if layers not in self._segments_by_layers:
            self._segments_by_layers[layers] = self._find_segments(layers)
        return self._segments_by_layers[layers]

    def _find_segments(self, layers: range) -> list[Segment]:
        runs: list[range] = []
        for index in sorted(index for layer in layers for index in self._by_layer[layer]):
            if runs and runs[-1].stop == index and self._shapes[index - 1] == self._shapes[index]:
                runs[-1] = range(runs[-1].start, index + 1)
            else:
                runs.append(range(index, index + 1))
        return [segment for segment in map(self._segment, runs) if segment.size > 0]

    def _segment(self, regions: range) -> Segment:
        ours, theirs = self._pairs[regions.start]
        first = max(ours.first_head, theirs.first_head)
        end = min(ours.first_head + ours.heads, theirs.first_head + theirs.heads)
        heads = (first - ours.first_head, first - theirs.first_head, end - first)
        return Segment(regions, *(count * ours.head_bytes for count in heads))
