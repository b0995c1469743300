"""The store of a cluster on one host."""

from cachetools import TTLCache

from baton.core.settings import RouterSettings
from router.store.base import MAX_RECORD_SHARE, RecordStore, record_bytes


class MemoryStore(RecordStore):
    """Keeps records in the only router of `baton serve`. The least recently used goes first."""

    def __init__(self, settings: RouterSettings) -> None:
        self._records: TTLCache[str, bytes] = TTLCache(
            settings.response_store_bytes, settings.response_store_ttl, getsizeof=record_bytes
        )

    async def put(self, name: str, data: bytes) -> bool:
        if record_bytes(data) * MAX_RECORD_SHARE > self._records.maxsize:
            return False
        self._records[name] = data
        return True

    async def get(self, name: str) -> bytes | None:
        return self._records.get(name)

    async def delete(self, name: str) -> bool:
        return self._records.pop(name, None) is not None
