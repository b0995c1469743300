"""What a registry does. A lease says where to look for a member, not whether it is well."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from enum import StrEnum
from http import HTTPStatus
from typing import NoReturn

from baton.core.errors import RequestError


class LockedError(RequestError):
    def __init__(self) -> None:
        super().__init__("another change to the cluster is under way", status=HTTPStatus.CONFLICT)


class MemberKind(StrEnum):
    NODES = "nodes"
    ROUTERS = "routers"


class LockName(StrEnum):
    DESIRED_STATE = "lock"
    ROLES = "roles-lock"


class Registry(ABC):
    @abstractmethod
    async def hold_lease(self, members: MemberKind, address: str) -> NoReturn:
        """Keeps a lease on the address until it is cancelled."""

    @abstractmethod
    def watch(self, members: MemberKind) -> AsyncIterator[frozenset[str]]:
        """The leased addresses, now and after each change. Silent while they cannot be known."""

    @abstractmethod
    def lock(self, what: LockName = LockName.DESIRED_STATE) -> AbstractAsyncContextManager[None]:
        """Held by whoever changes the cluster. It never waits: it raises a `RequestError`."""

    @abstractmethod
    def watch_leadership(self) -> AsyncIterator[bool]:
        """Whether this caller leads, now and after each change. At most one does at a time."""
