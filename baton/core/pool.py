"""One description for every kind of KV pool, and which of its bytes belong in another."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

MAX_BLOCKS = 2**31 - 1  # kernels take their ids as int32


@dataclass(frozen=True, slots=True)
class Plane:
    """One array of a layer: [blocks, heads, head_bytes], for the heads that this rank holds.

    K and V share a plane. So do their scales, in fp8. A latent cache is a plane of one head, and a
    drafter's KV is a further layer.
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
    """A pool is its planes, end to end."""

    num_blocks: int
    planes: tuple[Plane, ...]

    @property
    def spare_block(self) -> int:
        """The last block never holds KV, so a peer can try a route by writing to it."""
        return self.num_blocks - 1

    @property
    def heads(self) -> range:
        """Those that the rank holds of a model's own KV."""
        return range(self.planes[0].first_head, self.planes[0].first_head + self.planes[0].heads)

    @property
    def block_bytes(self) -> int:
        return self.size_bytes // self.num_blocks

    @cached_property
    def layers(self) -> int:
        return 1 + max(plane.layer for plane in self.planes)

    @cached_property
    def plane_starts(self) -> list[int]:
        """The offset of each plane, and of the pool's end."""
        return list(accumulate((self.num_blocks * p.block_bytes for p in self.planes), initial=0))

    @property
    def size_bytes(self) -> int:
        return self.plane_starts[-1]


class Strip(NamedTuple):
    """The bytes of each block that two pools have in common, in a run of like planes."""

    planes: range
    source_offset: int
    target_offset: int
    size: int


class Overlap:
    """What a rank with one pool has to write into another: the heads that both hold."""

    def __init__(self, source: PoolSpec, target: PoolSpec) -> None:
        def kinds(spec: PoolSpec) -> list[tuple[int, int]]:
            return [(plane.layer, plane.head_bytes) for plane in spec.planes]

        if kinds(source) != kinds(target):
            raise ValueError("the two pools do not have the same planes")
        self._known: dict[range, list[Strip]] = {}
        self._pairs = list(zip(source.planes, target.planes, strict=True))
        self._by_layer: list[list[int]] = [[] for _ in range(source.layers)]
        for index, plane in enumerate(source.planes):
            self._by_layer[plane.layer].append(index)
        self._shapes = [
            (ours.first_head, ours.heads, theirs.first_head, theirs.heads, ours.head_bytes)
            for ours, theirs in self._pairs
        ]

    def strips(self, layers: range) -> list[Strip]:
        if layers not in self._known:
            self._known[layers] = self._find_strips(layers)
        return self._known[layers]

    def _find_strips(self, layers: range) -> list[Strip]:
        runs: list[range] = []
        for index in sorted(index for layer in layers for index in self._by_layer[layer]):
            if runs and runs[-1].stop == index and self._shapes[index - 1] == self._shapes[index]:
                runs[-1] = range(runs[-1].start, index + 1)
            else:
                runs.append(range(index, index + 1))
        return [strip for strip in map(self._strip, runs) if strip.size > 0]

    def _strip(self, planes: range) -> Strip:
        ours, theirs = self._pairs[planes.start]
        first = max(ours.first_head, theirs.first_head)
        end = min(ours.first_head + ours.heads, theirs.first_head + theirs.heads)
        heads = (first - ours.first_head, first - theirs.first_head, end - first)
        return Strip(planes, *(count * ours.head_bytes for count in heads))
