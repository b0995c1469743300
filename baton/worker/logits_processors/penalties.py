"""The penalties on tokens that have come before."""

from collections.abc import Iterable, Sequence

import numpy as np

from baton.core.request import SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.edits import Bias, Edit, Ids, Penalty


class _Distinct:
    """Tokens in the order they first came, kept as an array so that a step only slices it."""

    def __init__(self, first: Iterable[int], most_to_come: int) -> None:
        self._places = {token_id: place for place, token_id in enumerate(set(first))}
        self._ids = np.empty(len(self._places) + most_to_come, np.int64)
        self._ids[: len(self._places)] = list(self._places)

    def place(self, token_id: int) -> int:
        place = self._places.setdefault(token_id, len(self._places))
        self._ids[place] = token_id
        return place

    def ids(self) -> Ids:
        return self._ids[: len(self._places)]


class RepetitionPenalty(LogitsProcessor):
    """On the tokens of the prompt and of the answer."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.repetition_penalty != 1

    def __init__(self, params: SamplingParams, prompt: Sequence[int], _: GrammarCompiler) -> None:
        self._factor = params.repetition_penalty
        self._seen = _Distinct(prompt, params.max_tokens)

    def accept_token(self, token_id: int) -> None:
        self._seen.place(token_id)

    def next_edit(self) -> Edit:
        return Penalty(self._seen.ids(), self._factor)


class PresenceFrequencyPenalty(LogitsProcessor):
    """Presence and frequency, on the tokens of the answer."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return bool(params.presence_penalty or params.frequency_penalty)

    def __init__(self, params: SamplingParams, prompt: Sequence[int], _: GrammarCompiler) -> None:
        self._each_time = params.frequency_penalty
        self._seen = _Distinct((), params.max_tokens)
        self._amounts = np.full(params.max_tokens, -params.presence_penalty, np.float32)

    def accept_token(self, token_id: int) -> None:
        self._amounts[self._seen.place(token_id)] -= self._each_time

    def next_edit(self) -> Edit:
        ids = self._seen.ids()
        return Bias(ids, self._amounts[: len(ids)])
