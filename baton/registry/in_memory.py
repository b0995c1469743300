"""The registry of a cluster on one host."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import NoReturn

from baton.registry.base import LockedError, LockName, MemberKind, Registry


class MemoryRegistry(Registry):
    """Keeps leases and locks in the memory of the only router of `baton serve`."""

    def __init__(self) -> None:
        self._leases = {kind: frozenset[str]() for kind in MemberKind}
        self._changed = asyncio.Event()
        self._locks = {name: asyncio.Lock() for name in LockName}

    def replace(self, kind: MemberKind, addresses: Iterable[str]) -> None:
        """Sets all the addresses, on behalf of members that run in other processes."""
        self._leases[kind] = frozenset(addresses)
        self._changed.set()
        self._changed = asyncio.Event()

    async def hold_lease(self, kind: MemberKind, address: str) -> NoReturn:
        self.replace(kind, self._leases[kind] | {address})
        try:
            await asyncio.Future[NoReturn]()
        finally:
            self.replace(kind, self._leases[kind] - {address})

    async def watch(self, kind: MemberKind) -> AsyncIterator[frozenset[str]]:
        known = None
        while True:
            if known == self._leases[kind]:
                await self._changed.wait()
            else:
                yield (known := self._leases[kind])

    @asynccontextmanager
    async def lock(self, name: LockName = LockName.DESIRED_STATE) -> AsyncIterator[None]:
        if self._locks[name].locked():
            raise LockedError
        async with self._locks[name]:
            yield

    async def watch_leadership(self) -> AsyncIterator[bool]:
        yield True  # there is no other router
