"""Turns a client's text or token ids into checked token ids."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import ContextLengthError, ContextOverflow, RequestError
from baton.core.packed_ids import PackedIds, max_token_id, pack
from router.inputs.incremental_tokenizer import IncrementalTokenizer
from router.inputs.request import InputRequest
from router.inputs.token_cache import TokenCache


class PromptTokenizer:
    """Tokenizes and validates. Each method raises a `RequestError` that names `field`."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._incremental = IncrementalTokenizer(tokenizer, TokenCache())

    def encode(
        self, text: str, field: str, add_special_tokens: bool = False, salt: str = ""
    ) -> PackedIds:
        try:
            text.encode()  # JSON inside a tool call's arguments can still spell a lone surrogate
        except UnicodeEncodeError as error:
            raise RequestError(f"{field} holds a lone surrogate", param=field) from error
        return self._incremental.encode(text, add_special_tokens, salt)

    def encode_prompt(
        self, prompt: str | Sequence[int], field: str, request: InputRequest, max_model_len: int
    ) -> PackedIds:
        """Returns the ids of a prompt that is not empty, and leaves room for one more token."""
        if isinstance(prompt, str):
            fewest_tokens = math.ceil(len(prompt) / self._tokenizer.max_token_chars)
            if fewest_tokens > max_model_len:
                raise ContextLengthError(
                    f"prompt has {len(prompt):,} characters; "
                    f"--max-model-len is {max_model_len:,} tokens",
                    ContextOverflow(fewest_tokens, max_model_len),
                    param=field,
                )
            prompt = self.encode(prompt, field, request.add_special_tokens, request.cache_salt)
        if not prompt:
            raise RequestError("prompt is empty", param=field)
        if len(prompt) >= max_model_len:
            raise ContextLengthError(
                f"prompt has {len(prompt):,} tokens; --max-model-len is {max_model_len:,}, "
                "and the answer needs at least one",
                ContextOverflow(len(prompt), max_model_len),
                param=field,
            )
        return self.check_ids(prompt, field)

    def truncate(
        self, token_ids: Sequence[int], kept: int, from_left: bool, has_special_tokens: bool
    ) -> Sequence[int]:
        """Cuts the ids to `kept`. Those that the tokenizer added stay, as in transformers."""
        if (excess := len(token_ids) - kept) <= 0:
            return token_ids
        leading, trailing = self._count_special_tokens() if has_special_tokens else (0, 0)
        if kept <= leading + trailing:
            raise RequestError(
                f"truncate_prompt_tokens leaves {kept} tokens, and the tokenizer adds "
                f"{leading + trailing} of its own; raise it",
                param="truncate_prompt_tokens",
            )
        start = leading if from_left else kept - trailing
        return [*token_ids[:start], *token_ids[start + excess :]]

    def _count_special_tokens(self) -> tuple[int, int]:
        """Returns how many tokens the tokenizer adds before a text, and how many after it."""
        plain, whole = (self._incremental.encode("a", special, "") for special in (False, True))
        added = len(whole) - len(plain)
        leading = next(n for n in range(added + 1) if whole[n : n + len(plain)] == plain)
        return leading, added - leading

    def check_ids(self, token_ids: Collection[int], field: str) -> PackedIds:
        """Returns the ids packed, if all of them are in the vocabulary."""
        if not token_ids:
            return pack(())
        with suppress(OverflowError):
            if max_token_id(packed := pack(token_ids)) < self._vocab_size:
                return packed
        wrong = next(token_id for token_id in token_ids if not 0 <= token_id < self._vocab_size)
        raise RequestError(
            f"{field} has token id {wrong}; ids go from 0 to {self._vocab_size - 1}", param=field
        )
