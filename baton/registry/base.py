"""The interface of a registry."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from enum import StrEnum
from http import HTTPStatus
from typing import NoReturn

from baton.core.errors import RequestError


class LockedError(RequestError):
    """Another caller holds the lock. It reaches the operator as a 409."""

    def __init__(self) -> None:
        super().__init__("another change to the cluster is under way", status=HTTPStatus.CONFLICT)


class MemberKind(StrEnum):
    """The two kinds of process that hold leases."""

    NODES = "nodes"
    ROUTERS = "routers"


class LockName(StrEnum):
    """What a cluster-wide lock guards. The values are keys in Redis."""

    DESIRED_STATE = "lock"  # pauses, sleep and weight updates
    ROLES = "roles-lock"
    ADAPTERS = "adapters-lock"


class Registry(ABC):
    """Holds the addresses of a cluster's members, its locks, and the choice of a leading router.

    A lease says where to find a member. It does not say that the member is healthy.
    """

    @abstractmethod
    async def hold_lease(self, kind: MemberKind, address: str) -> NoReturn:
        """Keeps a lease on the address until it is cancelled."""

    @abstractmethod
    def watch(self, kind: MemberKind) -> AsyncIterator[frozenset[str]]:
        """Yields the leased addresses, now and at each change, but not during an outage."""

    @abstractmethod
    def lock(self, name: LockName = LockName.DESIRED_STATE) -> AbstractAsyncContextManager[None]:
        """Takes a cluster-wide lock. It never waits, and raises a `RequestError` if it fails."""

    @abstractmethod
    def watch_leadership(self) -> AsyncIterator[bool]:
        """Yields whether this caller leads, now and at each change. At most one caller does."""
