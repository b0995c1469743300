"""The code that runs in a grammar's sandbox process: llguidance's compiler and matchers."""

from collections.abc import Iterator
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Verbose errors would quote the answer.
_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_ERROR_CHARACTERS = 400


class MaskRequest(NamedTuple):
    """Asks for a matcher's next mask, and for the mask after each of its drafts."""

    matcher_id: int  # an id that the process has not seen starts a new matcher
    token_ids: list[int]  # the tokens since its last mask
    drafts: list[int]


class Mask(NamedTuple):
    """The tokens that a grammar allows next."""

    bits: bytes  # one bit per token, the lowest first
    matches_so_far: bool = True  # the grammar has allowed every token up to here
    error: str | None = None


class MaskHandler:
    """Compiles one grammar, and computes the masks of all the sequences that use it."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer = LLTokenizer(tokenizer_json, vocab_size, eos_token_ids or None)
        self._matchers: dict[int, LLMatcher] = {}
        self._mismatched: set[int] = set()  # matchers that were given a token outside the grammar

    def compile(self, grammar: str) -> Mask:
        """Returns the first mask. It is the slowest, and builds tables that all matchers share."""
        self._initial = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        return _mask_of(self._initial)

    def compute_masks(
        self, dropped_ids: list[int], requests: list[MaskRequest]
    ) -> list[list[Mask]]:
        """Frees the matchers in `dropped_ids`, and answers each request."""
        for matcher_id in dropped_ids:
            self._matchers.pop(matcher_id, None)
            self._mismatched.discard(matcher_id)
        return [
            [self._advance(matcher_id, token_ids), *self._look_ahead(matcher_id, drafts)]
            for matcher_id, token_ids, drafts in requests
        ]

    def _advance(self, matcher_id: int, token_ids: list[int]) -> Mask:
        if matcher_id not in self._matchers:
            self._matchers[matcher_id] = self._initial.deep_copy()
        matcher = self._matchers[matcher_id]
        for token_id in token_ids:
            if matcher_id in self._mismatched or matcher.is_stopped():
                break
            if matcher.try_consume_tokens([token_id]) != 1:
                self._mismatched.add(matcher_id)
        return _mask_of(matcher, matcher_id not in self._mismatched)

    def _look_ahead(self, matcher_id: int, drafts: list[int]) -> Iterator[Mask]:
        """Yields the mask after each draft, up to the first that the grammar rules out.

        It works on a copy, since llguidance cannot roll every grammar back, nor undo an error.
        """
        if not drafts or matcher_id in self._mismatched:
            return
        ahead = self._matchers[matcher_id].deep_copy()
        for token_id in drafts:
            if ahead.is_stopped() or ahead.try_consume_tokens([token_id]) != 1:
                return
            yield _mask_of(ahead)


def _mask_of(matcher: LLMatcher, matches_so_far: bool = True) -> Mask:
    bits, error = matcher.compute_bitmask(), None
    if matcher.is_error():
        error = matcher.get_error().partition("\n")[0][:_MAX_ERROR_CHARACTERS]
    return Mask(bits, matches_so_far, error)
