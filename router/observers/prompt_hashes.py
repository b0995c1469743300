"""Reduces a prompt to short hashes, by which a router compares it with earlier prompts.

These are not the block hashes. They leave out the weights, so that a prompt is still recognized
after an update, and numpy computes them, so that a long prompt is cheap. A collision could only
give a miss the wrong explanation.
"""

import json
from collections.abc import Sequence
from hashlib import blake2b, shake_256

import numpy as np
from numpy.typing import NDArray

from baton.core.request import Request

# A hash covers this many tokens. Trying all the texts of a shorter segment would be easy.
SEGMENT_TOKENS = 16
_SCOPE_BYTES = 16
_HASH_BYTES = 4
# A prompt that differs in its first segment is recognized by two of its next few segments, if
# they start within its first tokens.
_OPENING_SEGMENTS = 6
_OPENING_TOKENS = 128
_WINDOWS = np.arange(_OPENING_TOKENS + SEGMENT_TOKENS)[:, None] + np.arange(SEGMENT_TOKENS)


class PromptHashes:
    """The hashes of one running request's prompt.

    A *key* is a scope and then the hash of each full segment, so keys that sort next to each other
    share the longest prefix. The scope and the hash function both come from the router's secret,
    the cache salt and the adapter, so nothing is comparable across salts or adapters.
    """

    def __init__(self, secret: bytes, request: Request) -> None:
        names = json.dumps([request.cache_salt, request.adapter and request.adapter.digest])
        seed = shake_256(secret + names.encode()).digest(_SCOPE_BYTES + 8 * (SEGMENT_TOKENS + 1))
        coefficients = np.frombuffer(seed, np.uint64, offset=_SCOPE_BYTES)
        self._factors, self._offset = coefficients[1:], coefficients[:1]
        self._seed = seed
        self._tokens = np.frombuffer(request.token_ids, np.uint32, request.prompt_len)
        if request.media:  # placeholder tokens are equal for all images
            self._tokens = self._tokens.copy()
            for item in request.media:
                self._tokens[item.start] ^= int.from_bytes(item.digest[:4])
        self.num_tokens = request.prompt_len
        self.key = seed[:_SCOPE_BYTES] + self._hash_segments(self._tokens)

    def key_with(self, answer: Sequence[int]) -> bytes:
        """Returns the key of the prompt followed by these tokens."""
        rest = self._tokens[key_tokens(self.key) :].tolist()
        return self.key + self._hash_segments(np.array([*rest, *answer], np.uint32))

    def hash_before(self, position: int) -> bytes:
        """Returns the hash of the segment's worth of tokens that ends at any position."""
        return self._hash_segments(self._tokens[position - SEGMENT_TOKENS : position])

    def openings(self) -> list[int]:
        """Returns the hashes of adjacent pairs of segments, from the second segment on."""
        hashes = np.frombuffer(self.key, np.uint32, offset=_SCOPE_BYTES)[1:_OPENING_SEGMENTS]
        return _pairs(hashes, 1)

    def shifted_openings(self) -> list[int]:
        """Returns such a hash for every start among the first tokens, aligned or not."""
        windows = _WINDOWS[: max(self.num_tokens - SEGMENT_TOKENS + 1, 0)]
        return _pairs(self._hash(self._tokens[windows]), SEGMENT_TOKENS)

    def token_checks(self, start: int) -> bytes:
        """Returns a byte for each token of a segment. Each depends on all tokens up to its own."""
        running, checks = blake2b(self._seed, digest_size=1), bytearray()
        running.update(key_prefix(self.key, start))
        for token in self._tokens[start : start + SEGMENT_TOKENS].tolist():
            running.update(token.to_bytes(4))
            checks += running.digest()
        return bytes(checks)

    def _hash_segments(self, tokens: NDArray[np.uint32]) -> bytes:
        full = tokens[: len(tokens) - len(tokens) % SEGMENT_TOKENS]
        return self._hash(full.reshape(-1, SEGMENT_TOKENS)).tobytes()

    def _hash(self, rows: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Hashes each row by multiply-shift, under which two rows collide once in 2^32."""
        return ((rows @ self._factors + self._offset) >> 32).astype(np.uint32)


def key_tokens(key: bytes) -> int:
    """Returns how many tokens a key covers."""
    return (len(key) - _SCOPE_BYTES) // _HASH_BYTES * SEGMENT_TOKENS


def key_prefix(key: bytes, num_tokens: int) -> bytes:
    """Returns the key of the full segments among the first tokens."""
    return key[: _SCOPE_BYTES + num_tokens // SEGMENT_TOKENS * _HASH_BYTES]


def shared_tokens(first: bytes, second: bytes) -> int:
    """Returns the tokens in the leading segments that two keys share. Both must have a segment."""
    if not first.startswith(key_prefix(second, SEGMENT_TOKENS)):
        return 0
    count = (min(len(first), len(second)) - _SCOPE_BYTES) // _HASH_BYTES
    ours, theirs = (np.frombuffer(key, np.uint32, count, _SCOPE_BYTES) for key in (first, second))
    # The first segments are equal, so 0 means that none differs.
    return (int((ours != theirs).argmax()) or count) * SEGMENT_TOKENS


def _pairs(hashes: NDArray[np.uint32], distance: int) -> list[int]:
    values = hashes.tolist()
    return [first << 32 | second for first, second in zip(values, values[distance:], strict=False)]
