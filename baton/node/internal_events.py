"""The events that the parts of a node's state machine raise for each other."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.core.kv import Fingerprint
from baton.core.kv_transfer import PoolHandles
from baton.core.messages import Commit, Grant, GrantDrained, Message, ReadCommit, Submit
from baton.core.role_change import RoleChange
from baton.engine.outcomes import SequenceOutcome


@dataclass(frozen=True, slots=True)
class RequestAdmitted:
    """The lifecycle lets this request in. The decode role may still lack the blocks for it."""

    router: str
    submit: Submit


@dataclass(frozen=True, slots=True)
class GrantArrived:
    """A decode node has sent a grant. With a `refusal`, the lifecycle does not let it start."""

    peer: str
    grant: Grant
    refusal: str | None


@dataclass(frozen=True, slots=True)
class GrantAnswered:
    """A writer has answered one of this node's grants that was still active, and has stopped."""

    answer: Commit | ReadCommit | GrantDrained


@dataclass(frozen=True, slots=True)
class EngineOutcomes:
    """Sequences have produced tokens or prompt outputs, or have failed. Each role picks its own."""

    outcomes: list[SequenceOutcome]


@dataclass(frozen=True, slots=True)
class EvictRequests:
    """Every request and grant on this node must end, so that routers can resume them elsewhere."""

    reason: str
    keeps_kv: bool = False  # the running sequences can then move to other nodes with their KV


@dataclass(frozen=True, slots=True)
class RoleChangeUpdated:
    """A change of this node's role has started, finished or failed."""

    change: RoleChange


@dataclass(frozen=True, slots=True)
class WeightsChanged:
    """The node holds other weights, so all the KV that it has cached is invalid."""

    fingerprint: Fingerprint


@dataclass(frozen=True, slots=True)
class PoolChanged:
    """The KV pool has been allocated anew, or is about to be freed if `pool` is None."""

    pool: PoolHandles | None


@dataclass(frozen=True, slots=True)
class QuarantineOverdue:
    """The quarantine has been over its limit for too long."""

    writer_silence_s: float  # a writer that has been silent for this long counts as frozen


@dataclass(frozen=True, slots=True)
class WriterKilled:
    """A frozen writer is being killed. Its exit will release its quarantined blocks."""


@dataclass(frozen=True, slots=True)
class LoadDone:
    """A `KVSource` has ended a load, and no write can land in its blocks any more."""

    number: int
    # The key of what each of the load's first blocks now holds. It is empty for one with nothing.
    keys: Sequence[bytes] = ()
    error: str | None = None


@dataclass(frozen=True, slots=True)
class LoadTimed:
    """KV has been loaded from a source. A load that ran out of time counts with its deadline."""

    source: str  # a peer's incarnation, or `STORE`
    size_bytes: int  # over all ranks
    time_s: float


@dataclass(frozen=True, slots=True)
class Broadcast:
    """A message must go to every router that has subscribed to this node."""

    message: Message


InternalEvent = (
    RequestAdmitted
    | GrantArrived
    | GrantAnswered
    | EngineOutcomes
    | EvictRequests
    | RoleChangeUpdated
    | WeightsChanged
    | PoolChanged
    | QuarantineOverdue
    | WriterKilled
    | LoadDone
    | LoadTimed
    | Broadcast
)
