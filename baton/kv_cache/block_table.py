"""One sequence's blocks, and what the cache manager reads of the sequence itself."""

from dataclasses import dataclass, field
from typing import Protocol

from baton.core.block_hashes import BlockHashes
from baton.core.packed_ids import PackedIds
from baton.core.request import Request


@dataclass(slots=True)
class BlockTable:
    """The blocks that one sequence holds. Only `baton.kv_cache` changes it."""

    blocks: list[int] = field(default_factory=list)  # position p is in blocks[p // block_size]
    fork_blocks: list[int] = field(default_factory=list)  # one for each choice, until the fork
    # After a fork: the prompt's partly filled block, which the first step copies (copy on write).
    cow_source: int | None = None
    num_synced_blocks: int = 0  # leading blocks that the model runner has been told of
    num_hashed_blocks: int = 0  # leading blocks that the prefix cache has been told of
    hashes: BlockHashes | None = None


class CacheableSequence(Protocol):
    """The fields of `baton.engine.sequence.Sequence` that the cache manager reads."""

    request: Request
    token_ids: PackedIds
    block_table: BlockTable
    num_computed_tokens: int
    unverified_drafts: tuple[int, ...]
    num_forks: int
    prefill_only: bool
    preemptions: int
