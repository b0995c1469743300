"""N-gram drafting, also called prompt lookup."""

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
        tokens, text = sequence.token_ids, self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, tokens[len(text) :]))
        for size in self._ngram_sizes:
            if size < len(text) and (match := text.rfind(text[-size:], 0, -1)) >= 0:
                following = tokens[match + size : match + size + count].tolist()
                return (following * count)[:count]  # if it reaches the end, the text is looping
        return []

    def break_even(self, drafts_per_sequence: float) -> float:
        return 0.5  # for the larger step, and because the next step cannot overlap it
