"""A model's tokens as bytes, and the grammars that have been compiled over them."""

from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.tokenizer import Tokenizer
from baton.core.units import ceil_div

_CACHED_GRAMMARS = 128
# Verbose errors would quote the answer.
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarError(Exception):
    """Ends the one sequence whose grammar has no way on."""


class Vocabulary:
    def __init__(self, config: ModelConfig) -> None:
        tokenizer = Tokenizer(config.folder)
        self.end_ids = tokenizer.end_ids(config)
        self._size = config.vocab_size
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._loaded: LLTokenizer | str
        size = max(config.vocab_size, tokenizer.backend.get_vocab_size())
        try:  # now, since it holds the GIL for up to a second
            self._loaded = LLTokenizer(tokenizer.backend.to_str(), size, list(self.end_ids) or None)
        except ValueError as error:
            self._loaded = f"this model's tokenizer does not support structured output: {error}"

    @property
    def _tokenizer(self) -> LLTokenizer:
        if isinstance(self._loaded, str):
            raise GrammarError(self._loaded)
        return self._loaded

    def spell(self, token_id: int) -> bytes:
        return self._tokenizer.decode_bytes([token_id])

    def first_token(self, text: bytes) -> int:
        return self._tokenizer.tokenize_bytes(text, parse_special=True)[0]

    def matcher(self, grammar: str) -> LLMatcher:
        """A grammar's first one can take a second, in which other threads run."""
        return self._compiled(grammar).deep_copy()

    def allowed(self, matcher: LLMatcher) -> NDArray[np.uint8]:
        """A bit for each token."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8, ceil_div(self._size, 8))
        if matcher.is_error() or not bits.any():
            reason = matcher.get_error().partition("\n")[0] or "it allows no token"
            raise GrammarError(f"the grammar cannot be met: {reason}")
        return bits

    def only(self, token_id: int) -> NDArray[np.uint8]:
        return np.packbits(np.arange(self._size) == token_id, bitorder="little")

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first is the slowest, and leaves tables that copies keep
        return matcher
