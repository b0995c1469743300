"""The registry of a cluster on one host, which lives in its router."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import NoReturn

from baton.registry.base import LockedError, LockName, MemberKind, Registry


class MemoryRegistry(Registry):
    def __init__(self) -> None:
        self._leases = {members: frozenset[str]() for members in MemberKind}
        self._changed = asyncio.Event()
        self._locks = {what: asyncio.Lock() for what in LockName}

    def replace(self, members: MemberKind, addresses: Iterable[str]) -> None:
        """For members that cannot reach this process's memory."""
        self._leases[members] = frozenset(addresses)
        self._changed.set()
        self._changed = asyncio.Event()

    async def hold_lease(self, members: MemberKind, address: str) -> NoReturn:
        self.replace(members, self._leases[members] | {address})
        try:
            await asyncio.Future[NoReturn]()
        finally:
            self.replace(members, self._leases[members] - {address})

    async def watch(self, members: MemberKind) -> AsyncIterator[frozenset[str]]:
        known = None
        while True:
            if known == self._leases[members]:
                await self._changed.wait()
            else:
                yield (known := self._leases[members])

    @asynccontextmanager
    async def lock(self, what: LockName = LockName.DESIRED_STATE) -> AsyncIterator[None]:
        if self._locks[what].locked():
            raise LockedError
        async with self._locks[what]:
            yield

    async def watch_leadership(self) -> AsyncIterator[bool]:
        """Its one router has no rival."""
        yield True
