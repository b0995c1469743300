"""The header that makes a stored entry recognizable, and shows that it is whole."""

import struct
from hashlib import sha256

from xxhash import xxh3_64

from baton.core.kv_store import FORMAT_VERSION, HEADER_BYTES

_MAGIC = b"BATON-KV"
# The magic, the version, the body's size, the body's checksum, and the SHA-256 of the entry's name.
_HEADER = struct.Struct("<8sQQQ32s")


def seal(name: str, entry: memoryview) -> None:
    """Writes the header of an entry whose body is in place."""
    entry[:HEADER_BYTES] = _header(name, entry[HEADER_BYTES:])


def is_intact(name: str, entry: memoryview) -> bool:
    """Whether these are the bytes that were sealed under this name, in this version."""
    return entry[:HEADER_BYTES] == _header(name, entry[HEADER_BYTES:])


def _header(name: str, body: memoryview) -> bytes:
    checksum, name_digest = xxh3_64(body).intdigest(), sha256(name.encode()).digest()
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, len(body), checksum, name_digest)
