"""N-gram drafting, also called prompt lookup."""

from itertools import takewhile
from operator import eq
from weakref import WeakKeyDictionary

from baton.core.speculation import SpeculativeConfig
from baton.engine.sequence import Sequence


class NgramDrafter:
    """Finds the latest earlier occurrence of a sequence's last tokens, and drafts what followed."""

    max_credit = 0.0  # a miss means that the repeated passage has ended

    def __init__(self, config: SpeculativeConfig) -> None:
        self._ngram_sizes = range(config.prompt_lookup_max, config.prompt_lookup_min - 1, -1)
        # One character per token, so that finding an n-gram is a substring search.
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def draft(self, sequence: Sequence, count: int) -> list[int]:
        """Assumes that the step in flight, if there is one, samples what it would guess itself."""
        skipped, unverified = sequence.num_pending_tokens, sequence.unverified_drafts
        guess = self._continue(sequence, skipped + len(unverified) + count)
        skipped += sum(takewhile(bool, map(eq, unverified, guess)))
        return guess[skipped : skipped + count]

    def break_even(self, drafts_per_sequence: float) -> float:
        return 0.25  # for the larger step

    def _continue(self, sequence: Sequence, count: int) -> list[int]:
        """Returns `count` tokens to follow `sequence.token_ids`, or none."""
        tokens, text = sequence.token_ids, self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, tokens[len(text) :]))
        for size in self._ngram_sizes:
            if size < len(text) and (match := text.rfind(text[-size:], 0, -1)) >= 0:
                following = tokens[match + size : match + size + count].tolist()
                return (following * count)[:count]  # if it reaches the end, the text is looping
        return []
