"""Tokenizes a long prompt in pieces, so that a conversation's earlier turns come from a cache.

A tokenizer first splits a text at its added tokens, and then treats each part on its own. So a text
that is cut just before an added token has the same ids as its two pieces have together.
"""

import re
from collections.abc import Iterator
from hashlib import sha256

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.packed_ids import PackedIds, pack
from router.inputs.token_cache import TokenCache

PIECE_CHARACTERS = 2048  # the least in any piece but the last
# The shape of the tokens that mark turns, such as `<|im_start|>` and `[INST]`. Searching for the
# shape takes the same time however many added tokens there are.
_TAG = re.compile(r"[<\[][^\s<>\[\]]{1,64}[>\]]")


class IncrementalTokenizer:
    """Gives exactly the tokenizer's ids, and tokenizes only the pieces that it has not seen."""

    def __init__(
        self, tokenizer: Tokenizer, cache: TokenCache, piece_characters: int = PIECE_CHARACTERS
    ) -> None:
        self._tokenizer = tokenizer
        self._cache = cache
        self._piece_characters = piece_characters
        self._cut_tokens = _cut_tokens(tokenizer)
        self._has_tokens_to_add = tokenizer.backend.num_special_tokens_to_add(False) > 0

    def encode(self, text: str, add_special_tokens: bool, salt: str) -> PackedIds:
        """Only texts with the same `salt` share pieces, or timing would show what others sent."""
        if len(text) <= self._piece_characters or (add_special_tokens and self._has_tokens_to_add):
            return pack(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))
        token_ids, salt_digest = pack(()), sha256(salt.encode()).digest()
        for piece in self._pieces(text):
            key = sha256(salt_digest + piece.encode()).digest()
            if (piece_ids := self._cache.get(key)) is None:
                piece_ids = pack(self._tokenizer.encode(piece, add_special_tokens=False))
                self._cache.put(key, piece_ids)
            token_ids += piece_ids
        return token_ids

    def _pieces(self, text: str) -> Iterator[str]:
        """Each cut depends only on the text up to its token, so a longer text keeps the cuts."""
        start, position = 0, self._piece_characters
        while self._cut_tokens and (tag := _TAG.search(text, position)):
            position = tag.end()
            if tag[0] in self._cut_tokens:
                yield text[start : tag.start()]
                start, position = tag.start(), tag.start() + self._piece_characters
        yield text[start:]


def _cut_tokens(tokenizer: Tokenizer) -> frozenset[str]:
    """Returns the added tokens before which the tokenizer splits, whatever is around them."""
    backend = tokenizer.backend
    if backend.encode_special_tokens:  # it reads them as ordinary text
        return frozenset()
    added = backend.get_added_tokens_decoder().values()
    # A token is unsafe if one that depends on the text before it could match in its place,
    unsafe = {token.content for token in added if token.lstrip or token.single_word}
    # or if a match that began earlier could reach into it.
    unsafe |= {
        token.content[index:]
        for token in added
        for index, character in enumerate(token.content)
        if index and character in "<["
    }
    return frozenset(
        token.content
        for token in added
        if _TAG.fullmatch(token.content)
        and not token.normalized
        and not any(
            text.startswith(token.content) or token.content.startswith(text) for text in unsafe
        )
    )
