"""The logits processors that ban certain tokens from coming next."""

from collections import defaultdict
from collections.abc import Sequence

from baton.core.request import SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.edits import Bias, Edit


class MinTokens(LogitsProcessor):
    """Bans the stop tokens until the answer has `min_tokens` tokens."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return bool(params.min_tokens and params.stop_token_ids)

    def __init__(self, params: SamplingParams, prompt: Sequence[int], _: GrammarCompiler) -> None:
        self._remaining = params.min_tokens
        self._ban = Bias.ban(params.stop_token_ids)

    def accept_token(self, token_id: int) -> None:
        self._remaining -= 1

    def next_edit(self) -> Edit | None:
        return self._ban if self._remaining > 0 else None


class BadWords(LogitsProcessor):
    """Bans the token that would complete one of `bad_words` within the answer."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return bool(params.bad_words)

    def __init__(self, params: SamplingParams, prompt: Sequence[int], _: GrammarCompiler) -> None:
        self._last_by_prefix: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in params.bad_words:
            self._last_by_prefix[word.token_ids[:-1]].append(word.token_ids[-1])
        # A step costs the sum of these lengths, however many words there are.
        self._prefix_lengths = set(map(len, self._last_by_prefix))
        self._max_length = max(self._prefix_lengths)
        self._tail: tuple[int, ...] = ()  # the answer's last tokens, up to that many

    def accept_token(self, token_id: int) -> None:
        tail = (*self._tail, token_id)
        self._tail = tail[1:] if len(tail) > self._max_length else tail

    def next_edit(self) -> Edit | None:
        size = len(self._tail)
        prefixes = (self._tail[size - n :] for n in self._prefix_lengths if n <= size)
        banned = [last for prefix in prefixes for last in self._last_by_prefix.get(prefix, ())]
        return Bias.ban(banned) if banned else None
