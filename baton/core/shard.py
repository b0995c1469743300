"""How tensor parallelism divides heads and other dimensions among a node's ranks."""

from dataclasses import dataclass, replace
from typing import Self

from baton.core.errors import BatonError
from baton.core.units import ceil_div


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's place in a tensor-parallel group of `size` ranks."""

    rank: int = 0
    size: int = 1
    expert_parallel: bool = False  # each rank holds whole experts, not a slice of every expert

    @property
    def all_shards(self) -> list[Self]:
        return [replace(self, rank=rank) for rank in range(self.size)]

    def local_range(self, count: int) -> range:
        """Returns this rank's part of `count` items, which are divided as evenly as possible."""
        return range(*(ceil_div(count * rank, self.size) for rank in (self.rank, self.rank + 1)))

    def kv_heads(self, kv_heads: int) -> range:
        """Returns this rank's KV heads. With fewer heads than ranks, they are replicated."""
        if kv_heads >= self.size:
            return self.local_range(kv_heads)
        head = self.rank * kv_heads // self.size
        return range(head, head + 1)

    def heads(self, heads: int, kv_heads: int) -> range:
        """Returns this rank's query heads, which attend only to its own KV heads."""
        if heads // kv_heads < ceil_div(self.size, kv_heads):
            raise BatonError(
                f"{heads} attention heads cannot be divided among {self.size} ranks; lower "
                "--tensor-parallel-size"
            )
        own_kv, group_size = self.kv_heads(kv_heads), heads // kv_heads
        if kv_heads >= self.size:
            return range(own_kv.start * group_size, own_kv.stop * group_size)
        replicas = Shard(own_kv.start, kv_heads).local_range(self.size)
        in_group = Shard(self.rank - replicas.start, len(replicas)).local_range(group_size)
        return range(
            own_kv.start * group_size + in_group.start, own_kv.start * group_size + in_group.stop
        )


UNSHARDED = Shard()
