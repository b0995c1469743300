"""N-gram drafting, also called prompt lookup."""

from itertools import takewhile
from operator import eq

import numpy as np

from baton.core.speculation import SpeculativeConfig
from baton.engine.sequence import Sequence

# These two bound the host's time for a step, however long its sequences are.
SEARCHED_TOKENS = 1 << 19  # a step's sequences share them equally, and each searches its latest
_MAX_CANDIDATES = 1024  # the latest matches of the shortest n-gram, of which one may be longer


class NgramDrafter:
    """Finds the latest earlier occurrence of a sequence's last tokens, and drafts what followed."""

    max_credit = 0.0  # a miss means that the repeated passage has ended

    def __init__(self, config: SpeculativeConfig) -> None:
        self._min_size, self._max_size = config.prompt_lookup_min, config.prompt_lookup_max

    def draft(self, sequence: Sequence, count: int, batch_size: int) -> list[int]:
        """Assumes that the step in flight, if there is one, samples what it would guess itself."""
        skipped, unverified = sequence.num_pending_tokens, sequence.unverified_drafts
        wanted = skipped + len(unverified) + count
        guess = self._continue(sequence, wanted, SEARCHED_TOKENS // batch_size)
        skipped += sum(takewhile(bool, map(eq, unverified, guess)))
        return guess[skipped : skipped + count]

    def break_even(self, drafts_per_sequence: float) -> float:
        return 0.25  # for the larger step

    def _continue(self, sequence: Sequence, count: int, window: int) -> list[int]:
        """Returns `count` tokens to follow the last `window` of `sequence.token_ids`, or none."""
        tokens, shortest = np.frombuffer(sequence.token_ids, np.uint32)[-window:], self._min_size
        if len(tokens) <= shortest:
            return []
        # Where an n-gram matches, by the index of the token that follows it.
        is_match = tokens[shortest - 1 : -1] == tokens[-1]
        for size in range(2, shortest + 1):
            is_match &= tokens[shortest - size : -size] == tokens[-size]
        if not len(found := is_match.nonzero()[0]):
            return []
        ends = found[-_MAX_CANDIDATES:] + shortest
        for size in range(shortest + 1, min(self._max_size, len(tokens)) + 1):
            longer = ends[(ends >= size) & (tokens[ends - size] == tokens[-size])]
            if not len(longer):
                break
            ends = longer
        following: list[int] = tokens[ends[-1] : ends[-1] + count].tolist()
        return (following * count)[:count]  # if it reaches the end, the text is looping
