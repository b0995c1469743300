"""A cache of token ids, of a fixed size, that a process shares with all those forked from it."""

import mmap
import struct
from hashlib import sha256

from baton.core.packed_ids import PackedIds, from_bytes

TOKEN_CACHE_BYTES = 64 << 20
_CURSOR = struct.Struct("Q")  # where in the ring the next entry goes
_SLOT = struct.Struct("II16s")  # an entry's start, its size in bytes, and its checksum
_RING_BYTES_PER_SLOT = 256
_MAX_ENTRY_SHARE = 4  # one entry takes at most a quarter of the ring


class TokenCache:
    """Maps digests to token ids. Ids are written round a ring, so the oldest are lost first.

    There is no lock, because a worker may be killed at any moment. A checksum covers an entry's key
    and ids, so one that is overwritten, half written or another key's reads as a miss.
    """

    def __init__(self, size_bytes: int = TOKEN_CACHE_BYTES) -> None:
        self._memory = mmap.mmap(-1, size_bytes)  # a page takes memory only once it is used
        self._num_slots = size_bytes // (_RING_BYTES_PER_SLOT + _SLOT.size)
        self._ring_start = _CURSOR.size + self._num_slots * _SLOT.size
        self._ring_bytes = size_bytes - self._ring_start

    def get(self, key: bytes) -> PackedIds | None:
        start, size_bytes, checksum = _SLOT.unpack_from(self._memory, self._slot_offset(key))
        data = self._memory[start : start + size_bytes]
        return from_bytes(data) if checksum == _checksum(key, data) else None

    def put(self, key: bytes, token_ids: PackedIds) -> None:
        data = token_ids.tobytes()
        if len(data) * _MAX_ENTRY_SHARE > self._ring_bytes:
            return
        [cursor] = _CURSOR.unpack_from(self._memory)
        if cursor + len(data) > self._ring_bytes:
            cursor = 0
        _CURSOR.pack_into(self._memory, 0, cursor + len(data))
        start = self._ring_start + cursor
        self._memory[start : start + len(data)] = data
        slot = start, len(data), _checksum(key, data)
        _SLOT.pack_into(self._memory, self._slot_offset(key), *slot)

    def _slot_offset(self, key: bytes) -> int:
        return _CURSOR.size + int.from_bytes(key[:8]) % self._num_slots * _SLOT.size


def _checksum(key: bytes, data: bytes) -> bytes:
    return sha256(key + data).digest()[:16]
