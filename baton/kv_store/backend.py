"""The interface of a place that keeps entries."""

from collections.abc import Iterable, Sequence
from typing import Protocol


class StoreBackend(Protocol):
    """Keeps one model's entries by name, for any number of processes, and evicts them by itself.

    Any thread may call it. A call may block for ever, and raises `OSError` if the backend fails.
    """

    def connect(self) -> None:
        """Makes the backend ready for use, or raises. It is called again after every failure."""

    def contains(self, names: Sequence[str]) -> list[bool]: ...

    def touch(self, names: Sequence[str]) -> list[bool]:
        """Returns `contains`, and counts those entries as just used."""

    def read(self, names: Sequence[str], buffers: Sequence[memoryview]) -> Iterable[bool | None]:
        """Reads entries into buffers. Gives whether each fits exactly, or None if it is absent."""

    def write(self, names: Sequence[str], entries: Sequence[memoryview]) -> list[bool]:
        """Adds entries, each of which appears whole or not at all. Returns which ones it added."""

    def remove(self, name: str) -> None: ...

    def clear(self) -> None:
        """Removes all of the model's entries."""
