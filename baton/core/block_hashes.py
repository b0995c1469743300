"""Hashes each full KV block by all that its contents depend on, for prefix caching.

A hash covers the fingerprint, the adapter, the cache salt, and all tokens and media up to the
block's end. It leaves out the protocol version. Hashes are SHA-256, so a client cannot make two
prompts collide.
"""

import json
import struct
from collections.abc import Iterable
from dataclasses import fields
from functools import lru_cache
from hashlib import sha256
from typing import Any, Self

from baton.core.kv import Fingerprint
from baton.core.packed_ids import PackedIds
from baton.core.request import Request

HASH_BYTES = 32


class BlockHashes:
    """The block hashes of one sequence. Each is computed once, when it is first needed."""

    def __init__(self, fingerprint: Fingerprint, request: Request) -> None:
        self._block_size = fingerprint.layout.block_size
        self._media = request.media
        adapter_digest = request.adapter.digest if request.adapter else ""
        self._running = sha256(_seed(fingerprint, request.cache_salt, adapter_digest))
        self._hashes: list[bytes] = []

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _running=self._running.copy(), _hashes=list(self._hashes))
        return clone

    def for_blocks(self, token_ids: PackedIds, blocks: range) -> list[bytes]:
        """Returns the hashes of these blocks. `token_ids` may only grow between calls."""
        size, hashes = self._block_size, self._hashes
        data = token_ids[len(hashes) * size : blocks.stop * size].tobytes()
        for (block,) in struct.iter_unpack(f"{size * token_ids.itemsize}s", data):
            if self._media and (media := self._media_digests(len(hashes) * size)):
                # Reseed, so that no token ids can produce the same input bytes as the media.
                self._running = sha256(sha256(self._running.digest() + media).digest())
            self._running.update(block)
            hashes.append(self._running.digest())
        return hashes[blocks.start : blocks.stop]

    def known_from(self, index: int) -> list[bytes]:
        """Returns the hashes that have been computed so far, from this block on."""
        return self._hashes[index:]

    def _media_digests(self, position: int) -> bytes:
        """Identifies the media in a block, since placeholder tokens are equal for all images."""
        return b"".join(
            struct.pack("<q32s", item.start, item.digest)
            for item in self._media
            if item.start < position + self._block_size and position < item.end
        )


def group_suffix(group: int) -> bytes:
    """Returns what follows a block's hash in the key under which a cache group's block is kept."""
    return bytes([group]) if group else b""


def group_routing_key(key: int, group: int) -> int:
    """Returns the routing key of a cache group's block, given that of the block's hash."""
    return key ^ group


def routing_keys(hashes: Iterable[bytes]) -> tuple[int, ...]:
    """Shortens block hashes to their first 8 bytes, which routers index blocks by.

    A collision could only send a request to a node that does not cache its prefix.
    """
    return tuple(memoryview(b"".join(hashes)).cast("Q")[::4].tolist())


@lru_cache(64)
def _seed(fingerprint: Fingerprint, salt: str, adapter_digest: str) -> bytes:
    return sha256(json.dumps([_describe(fingerprint), salt, adapter_digest]).encode()).digest()


@lru_cache(16)
def _describe(fingerprint: Fingerprint) -> str:
    """Returns the fingerprint as a text that an upgrade keeps, so that the KV store still hits.

    It has the cache groups too, since another version may divide the layers in another way.
    """
    described = _set_fields(fingerprint) | {"layer_groups": fingerprint.layout.layer_groups}
    described.pop("protocol", None)
    return json.dumps(described, default=_set_fields, sort_keys=True)


def _set_fields(instance: Any) -> dict[str, object]:
    """Leaves out a dataclass's fields that have their defaults, so a new field changes no hash."""
    values = ((field, getattr(instance, field.name)) for field in fields(instance))
    return {field.name: value for field, value in values if value != field.default}
