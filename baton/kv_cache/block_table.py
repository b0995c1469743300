"""One sequence's blocks, and what the cache manager reads of the sequence itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import NamedTuple, Protocol

from baton.core.block_hashes import BlockHashes
from baton.core.packed_ids import PackedIds
from baton.core.request import Request

NO_BLOCK = -1


@dataclass(slots=True)
class GroupTable:
    """The blocks that one sequence holds in one cache group."""

    blocks: list[int]  # position p is in blocks[p // block_size], which is NO_BLOCK if not held
    first: int = 0  # it holds no block before this one
    fork_blocks: list[int] = field(default_factory=list)  # one for each choice, until the fork
    # After a fork: the prompt's partly filled block, which the first step copies (copy on write).
    cow_source: int | None = None
    num_synced_blocks: int = 0  # leading blocks that the model runner has been told of


@dataclass(slots=True)
class BlockTable:
    """The blocks that one sequence holds. Only `baton.kv_cache` changes it."""

    groups: Sequence[GroupTable] = ()
    num_hashed_blocks: int = 0  # leading blocks that the prefix cache has been told of
    hashes: BlockHashes | None = None
    # These sum the groups up, so that most steps need not look at them.
    length: int = 0  # of the shortest group
    is_synced: bool = False  # the model runner has been told of every block
    num_passed_blocks: int = 0  # leading blocks that no step will write to again


class NewBlocks(NamedTuple):
    """An update to the model runner's copy of one group's block table."""

    group: int
    first: int  # the index at which the blocks go
    blocks: list[int]


def held_blocks(groups: Sequence[GroupTable]) -> list[int]:
    """Lists all the blocks of these tables, in order of position."""
    blocks = by_position([each.blocks for each in groups])
    for each in groups:
        blocks += each.fork_blocks
        if each.cow_source is not None:
            blocks.append(each.cow_source)
    return blocks


def by_position(groups: Sequence[list[int]]) -> list[int]:
    """Merges the blocks of several groups, so that the pool evicts them all from the end."""
    merged = chain.from_iterable(zip_longest(*groups, fillvalue=NO_BLOCK))
    return [block for block in merged if block != NO_BLOCK]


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
