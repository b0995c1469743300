"""A model's tokens as bytes, and the grammars that have been compiled over them."""

from contextlib import suppress

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.tokenizer import Tokenizer
from baton.core.units import ceil_div
from baton.worker.grammar.masks import Mask
from baton.worker.grammar.matchers import Matchers


class GrammarError(Exception):
    """Ends the one sequence whose grammar has no way on."""


class GrammarCompiler:
    def __init__(self, config: ModelConfig) -> None:
        tokenizer = Tokenizer(config.folder)
        self.end_ids = tokenizer.all_eos_token_ids(config)
        self._size = config.vocab_size
        self._loaded: LLTokenizer | str
        size = max(config.vocab_size, tokenizer.backend.get_vocab_size())
        source = tokenizer.backend.to_str()
        self._matchers = Matchers(source, size, list(self.end_ids))
        try:  # now, since it holds the GIL for up to a second
            self._loaded = LLTokenizer(source, size, list(self.end_ids) or None)
        except ValueError as error:
            self._loaded = f"this model's tokenizer does not support structured output: {error}"

    @property
    def _tokenizer(self) -> LLTokenizer:
        if isinstance(self._loaded, str):
            raise GrammarError(self._loaded)
        return self._loaded

    @property
    def matchers(self) -> Matchers:
        if isinstance(self._loaded, str):
            raise GrammarError(self._loaded)
        return self._matchers

    def token_bytes(self, token_id: int) -> bytes:
        return self._tokenizer.decode_bytes([token_id])

    def first_token(self, text: bytes) -> int:
        return self._tokenizer.tokenize_bytes(text, parse_special=True)[0]

    def prepare(self, grammar: str) -> None:
        with suppress(GrammarError):  # the sequence's first step reports it
            self.matchers.prepare(grammar)

    def compute_masks(self) -> None:
        self._matchers.catch_up()

    def allowed(self, mask: Mask) -> NDArray[np.uint8]:
        """A bit for each token."""
        bits = np.frombuffer(mask.bits, np.uint8)[: ceil_div(self._size, 8)]
        if mask.error or not bits.any():
            raise GrammarError(f"the grammar cannot be met: {mask.error or 'it allows no token'}")
        return bits

    def only(self, token_id: int) -> NDArray[np.uint8]:
        return np.packbits(np.arange(self._size) == token_id, bitorder="little")
