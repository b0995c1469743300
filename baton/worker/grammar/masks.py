"""What runs in a grammar's worker process: llguidance's compiler and matchers."""

from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Verbose errors would quote the answer.
_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_ERROR_CHARACTERS = 400


class Advance(NamedTuple):
    matcher: int  # a number that has not been seen makes a new one
    token_ids: list[int]  # since its last mask


class Mask(NamedTuple):
    bits: bytes  # one for each token that may come next
    fits: bool = True  # the grammar has allowed every token so far
    error: str | None = None


class MaskWorker:
    def __init__(self, tokenizer: str, size: int, end_ids: list[int]) -> None:
        self._tokenizer = LLTokenizer(tokenizer, size, end_ids or None)
        self._matchers: dict[int, LLMatcher] = {}
        self._misfits: set[int] = set()

    def compile(self, grammar: str) -> Mask:
        self._first = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        return _mask_of(self._first)  # the first is the slowest, and leaves tables to its copies

    def masks(self, dropped: list[int], advances: list[Advance]) -> list[Mask]:
        for number in dropped:
            self._matchers.pop(number, None)
            self._misfits.discard(number)
        return [self._mask(*advance) for advance in advances]

    def _mask(self, number: int, token_ids: list[int]) -> Mask:
        if number not in self._matchers:
            self._matchers[number] = self._first.deep_copy()
        matcher = self._matchers[number]
        for token_id in token_ids:
            if number in self._misfits or matcher.is_stopped():
                break
            if matcher.try_consume_tokens([token_id]) != 1:
                self._misfits.add(number)
        return _mask_of(matcher, number not in self._misfits)


def _mask_of(matcher: LLMatcher, fits: bool = True) -> Mask:
    bits, error = matcher.compute_bitmask(), None
    if matcher.is_error():
        error = matcher.get_error().partition("\n")[0][:_MAX_ERROR_CHARACTERS]
    return Mask(bits, fits, error)
