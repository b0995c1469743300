"""Which part of a model one of a node's ranks holds."""

from dataclasses import dataclass, replace
from typing import Self

from baton.core.errors import BatonError
from baton.core.units import ceil_div


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    size: int = 1
    expert_parallel: bool = False  # each has some experts whole, and not a part of every one

    @property
    def all_shards(self) -> list[Self]:
        return [replace(self, rank=rank) for rank in range(self.size)]

    def local_range(self, count: int) -> range:
        """Of things that are divided as evenly as they can be."""
        return range(*(ceil_div(count * rank, self.size) for rank in (self.rank, self.rank + 1)))

    def kv_heads(self, kv_heads: int) -> range:
        """With fewer of them than ranks, neighbours each hold a copy of one."""
        if kv_heads >= self.size:
            return self.local_range(kv_heads)
        head = self.rank * kv_heads // self.size
        return range(head, head + 1)

    def heads(self, heads: int, kv_heads: int) -> range:
        """The query heads, which read only this rank's KV heads."""
        if heads // kv_heads < ceil_div(self.size, kv_heads):
            raise BatonError(
                f"{heads} attention heads cannot be divided among {self.size} ranks; lower "
                "--tensor-parallel-size"
            )
        ours, readers = self.kv_heads(kv_heads), heads // kv_heads
        if kv_heads >= self.size:
            return range(ours.start * readers, ours.stop * readers)
        holders = Shard(ours.start, kv_heads).local_range(self.size)
        among = Shard(self.rank - holders.start, len(holders)).local_range(readers)
        return range(ours.start * readers + among.start, ours.start * readers + among.stop)


UNSHARDED = Shard()
