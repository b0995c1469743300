"""The kinds of cache that a layer can have. Each kind's manager says which blocks a sequence needs.

Managers count in *indices*: position p of a sequence is in its block of index p // block_size.
They have no state, so a node and a router get the same answers from them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

# Saving a recurrent state where prompts part costs a step, so a hit must gain this many blocks.
MIN_PARTING_BLOCKS = 2


class KindManager(ABC):
    """Says which of a sequence's blocks the layers of one kind need. Equal kinds compare equal."""

    keeps_all_blocks = False  # whether `first_needed` is always 0

    @abstractmethod
    def first_needed(self, index: int) -> int:
        """Returns the first block that is needed in order to compute from block `index` on.

        A prefix hit up to `index` takes the blocks from there, and a hand-off sends only those.
        """

    @abstractmethod
    def to_reserve(self, index: int, end: int, chunk_blocks: int) -> range:
        """Returns the blocks to reserve for a sequence that computes from block `index` to `end`.

        That many must be enough all the way, if each step writes to at most `chunk_blocks`.
        """

    def num_held(self, end: int) -> int:
        """Returns the blocks that a sequence holds while it generates, at block `end`."""
        return end - self.first_needed(end)

    @property
    def fork_blocks(self) -> int:
        """The blocks that each choice needs for itself, when a prompt is forked."""
        return 1


@dataclass(frozen=True)
class FullAttentionManager(KindManager):
    """Layers that attend to every earlier token."""

    keeps_all_blocks = True

    def first_needed(self, index: int) -> int:
        return 0

    def to_reserve(self, index: int, end: int, chunk_blocks: int) -> range:
        return range(end)


@dataclass(frozen=True)
class SlidingWindowManager(KindManager):
    """Layers that attend only to the last tokens. A block that the window has passed is freed."""

    window_blocks: int  # that a block's first token attends to, besides that block

    def first_needed(self, index: int) -> int:
        return max(index - self.window_blocks, 0)

    def to_reserve(self, index: int, end: int, chunk_blocks: int) -> range:
        first = self.first_needed(index)
        return range(first, min(end, first + self.window_blocks + chunk_blocks))


@dataclass(frozen=True)
class StateManager(KindManager):
    """Recurrent layers. A sequence has their state at one block border, and a log of later inputs.

    The model runner's table has the blocks of the state that a span reads, then those of the state
    that it writes, and then those of the log.
    """

    state_blocks: int
    log_blocks: int

    @property
    def table_length(self) -> int:
        return 2 * self.state_blocks + self.log_blocks

    def first_needed(self, index: int) -> int:
        """A state is cached under the hash of the block at whose end it stands."""
        return max(index - 1, 0)

    def to_reserve(self, index: int, end: int, chunk_blocks: int) -> range:
        """A sequence may read a state that is shared, and write one of its own."""
        return range(self.table_length)

    def num_held(self, end: int) -> int:
        return self.fork_blocks

    @property
    def fork_blocks(self) -> int:
        return self.state_blocks + self.log_blocks
