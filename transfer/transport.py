"""The interface between the cache messager and a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.core.kv_transfer import KVTransfer
from baton.core.pool_spec import PoolSpec, Segment
from baton.core.settings import Device
from baton.kernels.events import DeviceEvent
from transfer.pool import Pool

SendSegments = Callable[[Sequence[Segment], DeviceEvent], None]
"""Writes segments of a transfer's blocks, after the device has reached the event. Each segment is
of the blocks of its own cache group, which has at least one. The writes have landed when the device
reaches the next event that the calling thread records."""


@dataclass(frozen=True)
class TransportConfig:
    """The settings that a transport needs, besides its pool."""

    device: Device
    token: str
    host: str = "127.0.0.1"
    rdma_devices: str | None = None
    timeout_s: float = 20.0  # without progress
    advertised_host: str | None = None  # for peers to connect to, if that is not `host`


class Channel(ABC):
    """A connection for writing into one peer's pool.

    One thread opens and uses it. It raises `TransferError` on failure.
    """

    # A send of fewer bytes costs the host more time than it saves by starting early.
    min_send_bytes = 0

    @abstractmethod
    def plan(self, transfer: KVTransfer) -> SendSegments:
        """Prepares a transfer's block ids. Returns the function that sends its layers."""

    @abstractmethod
    def close(self) -> None: ...


class Transport(ABC):
    """One way to move KV: it makes this rank's pool reachable, and opens channels to others."""

    address: bytes  # what a peer passes to `open` to reach this pool
    can_cut_off = False  # whether `forbid` stops a grant's writes

    @abstractmethod
    def __init__(self, pool: Pool, config: TransportConfig) -> None: ...

    @staticmethod
    def unavailable_reason(config: TransportConfig) -> str | None:
        """Returns why the transport cannot work on this host, if that is known without a pool."""
        return None

    @abstractmethod
    def open(self, address: bytes, target: PoolSpec) -> Channel:
        """Opens a channel to the pool at a peer's `address`."""

    def allow(self, grant: int, blocks: Sequence[int]) -> None:
        """Accepts writes to `blocks` under the grant. Needed only with `can_cut_off`."""
        return

    def forbid(self, grant: int) -> None:
        """Drops all further writes under the grant. Needed only with `can_cut_off`."""
        return

    def close(self) -> None:
        """Releases the pool. The caller has closed this transport's channels."""
        return
