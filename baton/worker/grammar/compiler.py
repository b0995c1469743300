"""Gives logits processors grammar matchers, and a model's tokens as bytes."""

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.tokenizer import Tokenizer
from baton.core.units import ceil_div
from baton.worker.grammar.masks import Mask
from baton.worker.grammar.matchers import GrammarMatcher, MatcherPool


class GrammarError(Exception):
    """A sequence's grammar cannot be compiled or continued. It ends that sequence alone."""


class GrammarCompiler:
    """Compiles grammars over one model's vocabulary, and converts between its tokens and bytes."""

    def __init__(self, config: ModelConfig) -> None:
        tokenizer = Tokenizer(config.folder)
        self.eos_token_ids = tokenizer.all_eos_token_ids(config)
        self._vocab_size = config.vocab_size
        size = max(config.vocab_size, tokenizer.backend.get_vocab_size())
        tokenizer_json, eos_token_ids = tokenizer.backend.to_str(), list(self.eos_token_ids)
        self._matchers = MatcherPool(tokenizer_json, size, eos_token_ids)
        self._tokenizer: LLTokenizer | None = None
        self._load_error = ""
        try:  # now and not at first use, since it holds the GIL for up to a second
            self._tokenizer = LLTokenizer(tokenizer_json, size, eos_token_ids or None)
        except ValueError as error:
            self._load_error = f"this model's tokenizer does not support structured output: {error}"

    def prepare(self, grammar: str) -> None:
        """Compiles a grammar ahead of its first use, which reports any error. Thread-safe."""
        if self._tokenizer is not None:
            self._matchers.prepare(grammar)

    def new_matcher(self, grammar: str) -> GrammarMatcher:
        self._require_tokenizer()
        return self._matchers.new_matcher(grammar)

    def compute_masks(self) -> None:
        """Brings every matcher's next mask, as far as that is possible within a step's wait."""
        self._matchers.compute_masks()

    def allowed_bits(self, mask: Mask) -> NDArray[np.uint8]:
        """Returns one bit per logit. Raises `GrammarError` if the mask allows no token."""
        bits = np.frombuffer(mask.bits, np.uint8)[: ceil_div(self._vocab_size, 8)]
        if mask.error or not bits.any():
            raise GrammarError(f"the grammar cannot be met: {mask.error or 'it allows no token'}")
        return bits

    def single_token_bits(self, token_id: int) -> NDArray[np.uint8]:
        """Returns one bit per logit, of which only this token's is set."""
        return np.packbits(np.arange(self._vocab_size) == token_id, bitorder="little")

    def token_bytes(self, token_id: int) -> bytes:
        return self._require_tokenizer().decode_bytes([token_id])

    def first_token(self, text: bytes) -> int:
        """Returns the first token of `text`, in which special tokens are recognized."""
        return self._require_tokenizer().tokenize_bytes(text, parse_special=True)[0]

    def _require_tokenizer(self) -> LLTokenizer:
        if self._tokenizer is None:
            raise GrammarError(self._load_error)
        return self._tokenizer
