"""The interface of a store."""

from abc import ABC, abstractmethod

RECORD_OVERHEAD_BYTES = 512  # for its name and its entries in the indexes
MAX_RECORD_SHARE = 4  # a record may take a quarter of the store, so that it cannot empty it


class RecordStore(ABC):
    """Holds named records, which expire by age, and sooner if the store is full."""

    @abstractmethod
    async def put(self, name: str, data: bytes) -> bool:
        """Returns whether the record was stored. It never raises for an outage."""

    @abstractmethod
    async def get(self, name: str) -> bytes | None:
        """Returns None for an unknown name. Raises a 503 during an outage."""

    @abstractmethod
    async def delete(self, name: str) -> bool:
        """Returns whether there was such a record. Raises a 503 during an outage."""


def record_bytes(data: bytes) -> int:
    """Returns what a record counts against the store's size."""
    return len(data) + RECORD_OVERHEAD_BYTES
