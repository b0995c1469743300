"""Bounds what the router keeps of requests' bodies until their responses end."""

from collections.abc import Iterator
from contextlib import contextmanager


class ByteBudget:
    """A number of bytes that running requests share."""

    def __init__(self, size_bytes: int) -> None:
        self._free_bytes = size_bytes

    @contextmanager
    def reserve(self, size_bytes: int) -> Iterator[bool]:
        """Takes bytes until the block ends. Yields False, and takes none, if too few are free."""
        if size_bytes > self._free_bytes:
            yield False
            return
        self._free_bytes -= size_bytes
        try:
            yield True
        finally:
            self._free_bytes += size_bytes
