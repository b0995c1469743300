"""The seam at which a transport plugs into the cache messager."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.core.kv_transfer import KVTransfer
from baton.core.pool_spec import PoolSpec, Segment
from baton.core.settings import Device
from baton.kernels.events import DeviceEvent
from transfer.pool import Pool

Send = Callable[[Sequence[Segment], DeviceEvent], None]
"""Sends segments of a transfer's blocks, once the mark is reached. They have landed by the next
mark that the calling thread makes."""


@dataclass(frozen=True)
class TransportConfig:
    """What a transport needs to know of the rank that it serves, besides its pool."""

    device: Device
    token: str
    host: str = "127.0.0.1"
    rdma_devices: str | None = None
    timeout_s: float = 20.0  # without progress
    advertised_host: str | None = None  # if peers cannot call `host`


class Channel(ABC):
    """A way into one peer's pool. One thread opens and uses it. Failures are `TransferError`s."""

    @abstractmethod
    def plan(self, transfer: KVTransfer) -> Send: ...

    @abstractmethod
    def close(self) -> None: ...


class Transport(ABC):
    """Makes a rank's pool reachable, and reaches those of its peers."""

    address: bytes  # what a peer's `open` needs
    can_cut_off = False  # whether `forbid` stops a grant's writes

    @abstractmethod
    def __init__(self, pool: Pool, site: TransportConfig) -> None: ...

    @staticmethod
    def unavailable_reason(site: TransportConfig) -> str | None:
        """What this transport needs and is plainly not there."""
        return None

    @abstractmethod
    def open(self, address: bytes, target: PoolSpec) -> Channel: ...

    def allow(self, grant: int, blocks: Sequence[int]) -> None:
        return

    def forbid(self, grant: int) -> None:
        return

    def close(self) -> None:
        """Lets go of the pool. Its own channels have been closed."""
        return
