"""Guesses that a sequence goes on as it did the last time that it said the same words."""

from weakref import WeakKeyDictionary

from baton.core.speculation import SpeculativeConfig
from baton.engine.sequence import Sequence


class NgramDrafter:
    patience = 0.0  # a miss means that the quotation is over

    def __init__(self, config: SpeculativeConfig) -> None:
        self._sizes = range(config.prompt_lookup_max, config.prompt_lookup_min - 1, -1)
        # A character for each token, so that looking for some is a substring search.
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def guess(self, sequence: Sequence, count: int) -> list[int]:
        """Up to `count` tokens, to follow those that the host has seen."""
        tokens, text = sequence.token_ids, self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, tokens[len(text) :]))
        for size in self._sizes:
            if size < len(text) and (at := text.rfind(text[-size:], 0, -1)) >= 0:
                sequel = tokens[at + size : at + size + count].tolist()
                return (sequel * count)[:count]  # if it runs into the present, it is a loop
        return []

    def break_even(self, drafts: float) -> float:
        return 0.5  # for the larger step, and for the next one's wait
