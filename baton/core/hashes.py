"""Names a full block by all that its KV depends on.

Each hash takes in the one before it. They are SHA-256, so a client cannot make two prompts collide.
"""

import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from functools import lru_cache
from hashlib import sha256
from typing import Self

from baton.core.kv import Fingerprint
from baton.core.request import Request


class BlockHashes:
    """Those of one sequence, worked out when they are first asked for."""

    def __init__(self, fingerprint: Fingerprint, request: Request) -> None:
        self._block_size = fingerprint.layout.block_size
        self._media = request.media
        self._chain = [_seed(fingerprint, request.cache_salt)]

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _chain=list(self._chain))
        return twin

    def of(self, token_ids: Sequence[int], blocks: range) -> list[bytes]:
        """`token_ids` may only grow from one call to the next."""
        size, chain = self._block_size, self._chain
        first, end = (len(chain) - 1) * size, blocks.stop * size
        if first < end:
            data = struct.pack(f"<{end - first}I", *token_ids[first:end])
            for at in range(0, end - first, size):
                pictures = self._pictures(first + at) if self._media else b""
                chain.append(sha256(chain[-1] + data[4 * at : 4 * (at + size)] + pictures).digest())
        return chain[blocks.start + 1 : blocks.stop + 1]

    def _pictures(self, position: int) -> bytes:
        """The tokens that stand for a picture are the same whatever it shows."""
        return b"".join(
            struct.pack("<q32s", item.start, item.digest)
            for item in self._media
            if item.start < position + self._block_size and position < item.end
        )


def short_keys(hashes: Iterable[bytes]) -> tuple[int, ...]:
    """What routers know blocks by. A collision could only send a request to the wrong node."""
    return tuple(int.from_bytes(each[:8]) for each in hashes)


@lru_cache(64)
def _seed(fingerprint: Fingerprint, salt: str) -> bytes:
    return sha256(json.dumps([astuple(fingerprint), salt]).encode()).digest()
