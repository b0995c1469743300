"""Names a full block by all that its KV depends on.

Each hash covers all tokens up to its block's end. They are SHA-256, so a client cannot make two
prompts collide.
"""

import json
import struct
from collections.abc import Iterable
from dataclasses import astuple
from functools import lru_cache
from hashlib import sha256
from typing import Self

from baton.core.kv import Fingerprint
from baton.core.packed_ids import PackedIds
from baton.core.request import Request


class BlockHashes:
    """Those of one sequence, worked out when they are first asked for."""

    def __init__(self, fingerprint: Fingerprint, request: Request) -> None:
        self._block_size = fingerprint.layout.block_size
        self._media = request.media
        self._running = sha256(_seed(fingerprint, request.cache_salt))
        self._known: list[bytes] = []

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _running=self._running.copy(), _known=list(self._known))
        return twin

    def for_blocks(self, token_ids: PackedIds, blocks: range) -> list[bytes]:
        """`token_ids` may only grow from one call to the next."""
        size, known = self._block_size, self._known
        data = token_ids[len(known) * size : blocks.stop * size].tobytes()
        for (block,) in struct.iter_unpack(f"{size * token_ids.itemsize}s", data):
            if self._media and (pictures := self._pictures(len(known) * size)):
                # A new seed, so that no tokens can spell the same bytes as the pictures.
                self._running = sha256(sha256(self._running.digest() + pictures).digest())
            self._running.update(block)
            known.append(self._running.digest())
        return known[blocks.start : blocks.stop]

    def _pictures(self, position: int) -> bytes:
        """The tokens that stand for a picture are the same whatever it shows."""
        return b"".join(
            struct.pack("<q32s", item.start, item.digest)
            for item in self._media
            if item.start < position + self._block_size and position < item.end
        )


def routing_keys(hashes: Iterable[bytes]) -> tuple[int, ...]:
    """What routers know blocks by. A collision could only send a request to the wrong node."""
    return tuple(memoryview(b"".join(hashes)).cast("Q")[::4].tolist())  # each one's first quarter


@lru_cache(64)
def _seed(fingerprint: Fingerprint, salt: str) -> bytes:
    return sha256(json.dumps([astuple(fingerprint), salt]).encode()).digest()
