"""The interface by which the prefill and decode roles plug into a node."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from baton.core.kv_transfer import KVTransfer
from baton.core.node import NodeInfo
from baton.engine.scheduler import Scheduler
from baton.node.event_bus import EventBus
from baton.node.peers.grants import GrantManager
from baton.node.peers.pools import PeerPools


class Role(ABC):
    """One side of the hand-off: a state machine that shares the scheduler with the other side."""

    @abstractmethod
    def register(self, bus: EventBus) -> None:
        """Registers a handler for each event and message that the role acts on."""

    @property
    @abstractmethod
    def num_waiting(self) -> int:
        """The number of requests that the role has accepted and the scheduler does not have yet."""

    @property
    def num_waiting_tokens(self) -> int:
        """The prompt tokens of the waiting requests that this node must compute."""
        return 0

    def before_schedule(self) -> None:
        """Adds waiting sequences to the scheduler, just before steps are scheduled."""
        return

    def take_transfers(self) -> list[KVTransfer]:
        """Returns the blocks to send to peers while the step that was just scheduled runs."""
        return []


# Creates the roles that share a node's scheduler. They live in packages above this one.
RoleFactory = Callable[[NodeInfo, Scheduler, GrantManager, PeerPools], Iterable[Role]]
