"""One sequence's blocks, and what the cache manager reads of the sequence itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import NamedTuple, Protocol

from baton.core.block_hashes import BlockHashes
from baton.core.cache_sources import TokenSources
from baton.core.kv_sources import PrefixSource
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
class StateTable:
    """The blocks that one sequence holds for recurrent layers. Each list has the groups in turn."""

    own: list[int]  # a state that only it writes. Empty if it will write none
    log: list[int]
    index: int = 0  # after the scheduled steps, its state stands at the start of this block
    shared: list[int] = field(default_factory=list)  # that state, unless it is `own`
    parting: int = 0  # the index at which it parts from an earlier prompt, or 0
    cached_hashes: list[bytes] = field(default_factory=list)  # of the states that it read or saved
    forks: list["StateTable"] = field(default_factory=list)  # one for each choice, until the fork
    log_source: list[int] = field(default_factory=list)  # after a fork, until its first step
    is_synced: bool = False  # the model runner has these blocks in its tables

    @property
    def current(self) -> list[int]:
        """The state at `index`."""
        return self.shared or self.own

    @property
    def held_blocks(self) -> list[int]:
        of_forks = (block for fork in self.forks for block in fork.held_blocks)
        return [*self.shared, *self.own, *self.log, *self.log_source, *of_forks]


@dataclass(slots=True)
class BlockTable:
    """The blocks that one sequence holds. Only `baton.kv_cache` changes it."""

    groups: Sequence[GroupTable] = ()  # those of attention layers
    num_hashed_blocks: int = 0  # leading blocks that the prefix cache has been told of
    hashes: BlockHashes | None = None
    # These sum the groups up, so that most steps need not look at them.
    length: int = 0  # of the shortest group
    is_synced: bool = False  # the model runner has been told of every block
    num_passed_blocks: int = 0  # leading blocks that no step will write to again
    state: StateTable | None = None
    awaits_swap: bool = False  # its first step must, as in `Allocation`


class NewBlocks(NamedTuple):
    """An update to the model runner's copy of one group's block table."""

    group: int
    first: int  # the index at which the blocks go
    blocks: list[int]


class SpanBlocks(NamedTuple):
    """What the model runner must know of a span's blocks. `Span` explains the fields."""

    new_blocks: tuple[NewBlocks, ...] = ()
    state_from: int = 0
    state_to: int = 0


def held_blocks(groups: Sequence[GroupTable], state: StateTable | None) -> list[int]:
    """Lists all the blocks of these tables, in order of position."""
    blocks = by_position([each.blocks for each in groups])
    for each in groups:
        blocks += each.fork_blocks
        if each.cow_source is not None:
            blocks.append(each.cow_source)
    return blocks + state.held_blocks if state else blocks


def by_position(groups: Sequence[list[int]]) -> list[int]:
    """Merges the blocks of several groups, so that the pool evicts them all from the end."""
    merged = chain.from_iterable(zip_longest(*groups, fillvalue=NO_BLOCK))
    return [block for block in merged if block != NO_BLOCK]


class CacheableSequence(Protocol):
    """The fields of `baton.engine.sequence.Sequence` that the cache manager reads."""

    request: Request
    token_ids: PackedIds
    block_table: BlockTable
    max_len: int
    num_computed_tokens: int
    unverified_drafts: tuple[int, ...]
    num_forks: int
    prefill_only: bool
    is_copy: bool
    preemptions: int
    prefix_sources: tuple[PrefixSource, ...]
    sources: TokenSources
