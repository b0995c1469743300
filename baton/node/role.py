"""The seam at which a role plugs into a node."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from baton.core.kv_transfer import KVTransfer
from baton.node.events import Action, Event


class Role(ABC):
    """A state machine that shares its node's scheduler with the other roles."""

    @property
    @abstractmethod
    def waiting(self) -> int:
        """Requests that it has taken on, and that the scheduler does not have yet."""

    @property
    def waiting_tokens(self) -> int:
        """Of those, the prompt tokens that this node has to compute."""
        return 0

    @abstractmethod
    def handle(self, event: Event) -> Iterator[Action]:
        """Sees every event, and ignores those that are not its own."""

    def admit(self) -> None:
        """Its chance to add sequences, just before a step is scheduled."""
        return

    def transfers(self) -> list[KVTransfer]:
        """The blocks to send while the step that was just scheduled runs."""
        return []
