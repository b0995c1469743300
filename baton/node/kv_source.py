"""The interface by which a node gets KV from outside itself, such as from a peer or the store."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from baton.core.kv_sources import WantedPrefix
from baton.node.event_bus import Effects, EventBus


@dataclass(frozen=True, slots=True)
class KVLoad:
    """One attempt to fill empty blocks with as much of a prefix as one source has."""

    number: int
    source: str  # as in `PrefixSource.name`
    wanted: WantedPrefix
    blocks: tuple[int, ...]  # enough for all that is wanted. No step or swap touches them


class KVSource(ABC):
    """A state machine that fills the blocks of loads. `KVLoader` decides all else."""

    @abstractmethod
    def register(self, bus: EventBus) -> None:
        """Registers a handler for each event and message that the source acts on."""

    @abstractmethod
    def can_load(self, name: str, wanted: WantedPrefix) -> bool:
        """Whether this is the source of that name, and is worth waiting for."""

    @abstractmethod
    def start(self, load: KVLoad) -> Effects:
        """Starts to fill the load's blocks. `LoadDone` follows, unless the load is cancelled."""

    @abstractmethod
    def cancel(self, load: KVLoad) -> Effects:
        """Gives up a load that has started, whose blocks are then released.

        If a write may still land in them, the source must quarantine or hold them meanwhile.
        """
