"""The rules that keep certain tokens from coming next."""

from collections import defaultdict
from collections.abc import Sequence

from baton.core.request import SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.edits import Bias, Edit


class MinTokens(LogitsProcessor):
    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return bool(params.min_tokens and params.stop_token_ids)

    def __init__(self, params: SamplingParams, prompt: Sequence[int], _: GrammarCompiler) -> None:
        self._missing = params.min_tokens
        self._ban = Bias.ban(params.stop_token_ids)

    def accept_token(self, token_id: int) -> None:
        self._missing -= 1

    def next_edit(self) -> Edit | None:
        return self._ban if self._missing > 0 else None


class BadWords(LogitsProcessor):
    """Bans the token that would complete a phrase within the answer."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return bool(params.bad_words)

    def __init__(self, params: SamplingParams, prompt: Sequence[int], _: GrammarCompiler) -> None:
        self._endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for phrase in params.bad_words:
            self._endings[phrase.token_ids[:-1]].append(phrase.token_ids[-1])
        self._lengths = set(map(len, self._endings))  # a step costs no more than their sum
        self._longest = max(self._lengths)
        self._tail: tuple[int, ...] = ()

    def accept_token(self, token_id: int) -> None:
        self._tail = (*self._tail, token_id)[len(self._tail) == self._longest :]

    def next_edit(self) -> Edit | None:
        known = len(self._tail)
        beginnings = (self._tail[known - length :] for length in self._lengths if length <= known)
        ids = [last for beginning in beginnings for last in self._endings.get(beginning, ())]
        return Bias.ban(ids) if ids else None
