"""What a rank and its cache messager tell each other, and what peers are told of it."""

from collections.abc import Collection
from dataclasses import dataclass

from baton.core.pool_spec import PoolSpec

PROBE_GRANT = 0  # stands for ever, for the spare block; real grants are numbered from 1


@dataclass(frozen=True, slots=True)
class PoolAddress:
    transport: str
    data: bytes  # only that transport reads it
    # The pool's owner can stop a grant's writes by itself, so they need no quarantine.
    can_cut_off: bool


@dataclass(frozen=True, slots=True)
class PoolHandle:
    """How another process reaches a pool."""

    epoch: int
    spec: PoolSpec
    addresses: tuple[PoolAddress, ...]  # the best first; a writer only ever moves down the list

    def can_cut_off(self, tried: Collection[str]) -> bool:
        """Whether a writer that has come as far as these transports can always be cut off."""
        first = max((at for at, a in enumerate(self.addresses) if a.transport in tried), default=0)
        return all(address.can_cut_off for address in self.addresses[first:])


PoolHandles = tuple[PoolHandle, ...]  # each rank's share, with the same epoch and the same blocks


@dataclass(frozen=True, slots=True)
class KVTransfer:
    """The blocks that one step completes for one peer.

    `sources[i]` goes to `targets[i]`, under the grant numbered `grants[i]`.
    """

    number: int
    peer: str
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    grants: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class LayerTiming:
    """When a layer's KV was ready and when it had landed, counted from the start of its step."""

    computed_ms: float
    sent_ms: float


@dataclass(frozen=True, slots=True)
class ChannelOpened:
    peer: str
    transport: str


@dataclass(frozen=True, slots=True)
class TransferTimedOut:
    """A transfer's writes have passed their deadline, and may yet land. `TransferDone` follows."""

    number: int
    error: str


@dataclass(frozen=True, slots=True)
class TransferDone:
    """No write of this transfer can land any more. Without an error, all have."""

    number: int
    transport: str = ""
    layers: tuple[LayerTiming, ...] = ()
    error: str | None = None


TransferEvent = ChannelOpened | TransferTimedOut | TransferDone


@dataclass(frozen=True, slots=True)
class TransferReport:
    transport: str
    sent_tokens: int
    sent_bytes: int
    layers: tuple[LayerTiming, ...]  # of the last chunk

    @property
    def exposed_ms(self) -> float:
        """The part of the transfer that no layer's computing hid."""
        return max(self.layers[-1].sent_ms - self.layers[-1].computed_ms, 0) if self.layers else 0
