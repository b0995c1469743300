"""Keeps entries as objects in Mooncake Store, which evicts them by itself."""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any

from baton.core.addresses import is_loopback
from baton.core.kv_store import FORMAT_NAME
from baton.kv_store import loopback
from baton.kv_store.backend import StoreBackend

# Mooncake's error codes.
_NO_ROOM = -200
_BUFFER_TOO_SMALL = -600
_NOT_FOUND = -704
_STILL_BEING_WRITTEN = -703


class MooncakeBackend(StoreBackend):
    """A client of one Mooncake master, over TCP. It may lend Mooncake some memory of its own."""

    def __init__(self, master: str, model: str, lent_bytes: int, own_host: str) -> None:
        """Other clients connect to `own_host` for the memory that this one lends."""
        self._master, self._lent_bytes, self._own_host = master, lent_bytes, own_host
        self._prefix = f"{FORMAT_NAME}/{model}/"
        self._client: Any = None
        os.environ.setdefault("MC_STORE_CLIENT_SETUP_RETRIES", "1")  # the rank tries again
        if "MC_LOG_LEVEL" not in os.environ:
            _silence_native_code()

    def connect(self) -> None:
        if self._client is None:
            self._client = self._join()  # from here on, it connects again by itself
        self.contains(["ping"])

    def contains(self, names: Sequence[str]) -> list[bool]:
        codes = self._client.batch_is_exist(self._keys(names)) if names else []
        return [code == 1 for code in _checked(codes)]

    def touch(self, names: Sequence[str]) -> list[bool]:
        return self.contains(names)  # which renews the objects' leases

    def read(self, names: Sequence[str], buffers: Sequence[memoryview]) -> list[bool | None]:
        sizes = list(map(len, buffers))
        codes = self._client.batch_get_into(self._keys(names), list(map(_address, buffers)), sizes)
        # Any other error, such as the death of the host that has the object, is a plain miss.
        return [
            code == size if code >= 0 or code == _BUFFER_TOO_SMALL else None
            for code, size in zip(codes, sizes, strict=True)
        ]

    def write(self, names: Sequence[str], entries: Sequence[memoryview]) -> list[bool]:
        addresses, sizes = list(map(_address, entries)), list(map(len, entries))
        codes = self._client.batch_put_from(self._keys(names), addresses, sizes)
        if all(code == _NO_ROOM for code in codes):
            raise OSError(
                "Mooncake has no free memory; run a mooncake_client that has a segment, or lend it "
                "some with --kv-store-size"
            )
        if all(codes):
            _checked(codes)
        return [code == 0 for code in codes]

    def remove(self, name: str) -> None:
        self._client.remove(self._prefix + name, True)  # even if a reader has a lease on it

    def clear(self) -> None:
        _checked([self._client.remove_by_regex(f"^{self._prefix}", True)])

    def _join(self) -> Any:
        """Returns a new client. Mooncake has no setting for the address on which that listens."""
        from mooncake.store import MooncakeDistributedStore

        if stays_local := is_loopback(self._own_host):
            loopback.check_support()
        client = MooncakeDistributedStore()
        code = client.setup(
            self._own_host, "P2PHANDSHAKE", self._lent_bytes, 0, "tcp", "", self._master
        )
        if stays_local:
            loopback.restrict_listeners()
        if code:
            raise OSError(f"cannot join its master (Mooncake's error {code})")
        return client

    def _keys(self, names: Sequence[str]) -> list[str]:
        return [self._prefix + name for name in names]


def _silence_native_code() -> None:
    """At any level, Mooncake logs each call that fails. Python keeps its standard error."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 1)
        os.dup2(null.fileno(), 2)


def _checked(codes: list[int]) -> list[int]:
    for code in codes:
        if code < 0 and code not in (_NOT_FOUND, _STILL_BEING_WRITTEN):
            raise OSError(f"a call to Mooncake failed with its error {code}")
    return codes


def _address(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
