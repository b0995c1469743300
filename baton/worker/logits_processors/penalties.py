"""The logits processors that penalize tokens which have occurred before."""

from collections.abc import Iterable, Sequence
from copy import copy

import numpy as np

from baton.core.request import SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.edits import Bias, Edit, Rescale, TokenIds


class _TokenSet:
    """A growing set of token ids, kept in an array so that a step only has to slice it."""

    def __init__(self, initial: Iterable[int], max_added: int) -> None:
        self._indices = {token_id: index for index, token_id in enumerate(set(initial))}
        self._ids = np.empty(len(self._indices) + max_added, np.int64)
        self._ids[: len(self._indices)] = list(self._indices)

    def add(self, token_id: int) -> int:
        """Returns the token's index in `ids`."""
        index = self._indices.setdefault(token_id, len(self._indices))
        self._ids[index] = token_id
        return index

    def ids(self) -> TokenIds:
        return self._ids[: len(self._indices)]

    def truncate(self, size: int) -> None:
        """Removes all but the first `size` ids. Slices keep the others until the next `add`."""
        while len(self._indices) > size:
            self._indices.popitem()


class RepetitionPenalty(LogitsProcessor):
    """Applies `repetition_penalty` to the tokens of the prompt and of the answer."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.repetition_penalty != 1

    def __init__(self, params: SamplingParams, prompt: Sequence[int], _: GrammarCompiler) -> None:
        self._factor = params.repetition_penalty
        self._seen = _TokenSet(prompt, params.max_tokens)

    def accept_token(self, token_id: int) -> None:
        self._seen.add(token_id)

    def next_edit(self) -> Edit:
        return Rescale(self._seen.ids(), self._factor)

    def draft_edits(self, drafts: Sequence[int]) -> list[Edit | None]:
        size = len(self._seen.ids())
        edits = super().draft_edits(drafts)
        self._seen.truncate(size)
        return edits


class PresenceFrequencyPenalty(LogitsProcessor):
    """Applies `presence_penalty` and `frequency_penalty` to the tokens of the answer."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return bool(params.presence_penalty or params.frequency_penalty)

    def __init__(self, params: SamplingParams, prompt: Sequence[int], _: GrammarCompiler) -> None:
        self._frequency_penalty = params.frequency_penalty
        self._seen = _TokenSet((), params.max_tokens)
        self._amounts = np.full(params.max_tokens, -params.presence_penalty, np.float32)

    def accept_token(self, token_id: int) -> None:
        self._amounts[self._seen.add(token_id)] -= self._frequency_penalty

    def next_edit(self) -> Edit:
        ids = self._seen.ids()
        return Bias(ids, self._amounts[: len(ids)])

    def draft_edits(self, drafts: Sequence[int]) -> list[Edit | None]:
        size, ahead, edits = len(self._seen.ids()), copy(self), list[Edit | None]()
        for token_id in drafts:
            ahead._amounts = ahead._amounts[: size + len(drafts)].copy()  # each edit keeps its own
            ahead.accept_token(token_id)
            edits.append(ahead.next_edit())
        self._seen.truncate(size)
        return edits
