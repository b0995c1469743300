"""What a registry does. A lease says where to look for a member, not whether it is well."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from enum import StrEnum
from typing import NoReturn


class Members(StrEnum):
    NODES = "nodes"
    ROUTERS = "routers"


class Registry(ABC):
    @abstractmethod
    async def hold(self, members: Members, address: str) -> NoReturn:
        """Keeps a lease on the address until it is cancelled."""

    @abstractmethod
    def watch(self, members: Members) -> AsyncIterator[frozenset[str]]:
        """The leased addresses, now and after each change. Silent while they cannot be known."""
