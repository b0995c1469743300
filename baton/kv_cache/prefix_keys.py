"""Works out which blocks a prefix consists of, and how much of it a cache can supply."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice, takewhile

from baton.core.block_hashes import group_suffix
from baton.core.kv import KVLayout
from baton.core.kv_sources import WantedPrefix

HasKey = Callable[[bytes], bool]


class PrefixKeys:
    """Turns block hashes into keys. It has no state, so all nodes of a layout get the same answers.

    A block is kept under its *key*: its hash, and then its cache group.

    A recurrent state is kept under the hash of the block at whose end it stands, and the key of
    each of its blocks ends with a number. Its last block has the last group's plain key: it is
    evicted first, so it stands for the whole state.
    """

    def __init__(self, layout: KVLayout) -> None:
        self._layout = layout
        suffix = group_suffix(len(layout.groups) - 1)
        self._state_suffixes = [
            suffix + number.to_bytes(4) if number else suffix
            for number in reversed(range(layout.state_blocks))
        ]

    def keys(self, wanted: WantedPrefix, end: int) -> list[list[bytes]]:
        """Returns each group's keys that the node lacks in order to go on from block `end`.

        An earlier end never takes more blocks than a later one.
        """
        layout, hashes = self._layout, wanted.hashes
        if end <= wanted.start:
            return [[] for _ in layout.groups]
        firsts = zip(layout.token_groups, wanted.first_blocks, strict=False)
        keys = [
            list(group_keys(hashes[max(kind.first_needed(end), first) : end], group))
            for group, (kind, first) in enumerate(firsts)
        ]
        state = iter(self.of_state(hashes[end - 1]))
        return keys + [list(islice(state, kind.state_blocks)) for kind in layout.state_groups]

    def of_state(self, block_hash: bytes) -> list[bytes]:
        return [block_hash + suffix for suffix in self._state_suffixes]

    def has_state(self, block_hash: bytes, has: HasKey) -> bool:
        """Whether a cache has every block of this state."""
        return has(block_hash + self._state_suffixes[-1]) and all(
            map(has, self.of_state(block_hash))
        )

    def longest_hit(self, wanted: WantedPrefix, has: HasKey) -> int:
        """Returns the last end for which a cache has all the `keys`, or else `wanted.start`."""
        return self.hits(wanted.hashes, wanted.first_blocks, has)[0]

    def hits(
        self, hashes: Sequence[bytes], first_blocks: Sequence[int], has: HasKey
    ) -> tuple[int, int]:
        """Returns the last index from which all layers can go on, and the attention layers can."""
        start = min(first_blocks)
        end = seen = self._attention_hit(hashes, first_blocks, has)
        while self._state_suffixes and end > start and not self.has_state(hashes[end - 1], has):
            earlier = range(end - 1, start, -1)
            end = next((at for at in earlier if self.has_state(hashes[at - 1], has)), start)
            end = self._attention_hit(hashes[:end], first_blocks, has)
        return end, seen

    def _attention_hit(
        self, hashes: Sequence[bytes], first_blocks: Sequence[int], has: HasKey
    ) -> int:
        """Returns the last index from which every token group has the blocks that it needs.

        A group that lacks a block moves the end back to that block, so that a window may then need
        earlier ones. No block is looked up twice.
        """
        end, groups = max(len(hashes), min(first_blocks)), self._layout.token_groups
        present_from = [end] * len(groups)  # each group has its blocks from there to `end`
        while True:
            last_end = end
            for group, kind in enumerate(groups):
                first = max(kind.first_needed(end), first_blocks[group])
                stop = min(present_from[group], end)
                found = len(list(takewhile(has, group_keys(hashes[first:stop], group))))
                if first + found < stop:
                    end = first + found
                present_from[group] = first
            if end == last_end:
                return end


def group_keys(hashes: Sequence[bytes], group: int) -> Iterable[bytes]:
    """Returns the keys of the blocks that have these hashes, in a group of attention layers."""
    suffix = group_suffix(group)
    return (each + suffix for each in hashes) if suffix else hashes
