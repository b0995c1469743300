"""What happens to a node, and what it does about it.

A *peer* is the far end of one stream. A stream that this node dialled is named after the
incarnation it was meant for; any other gets a name that is never used again.
"""

from dataclasses import dataclass
from typing import NamedTuple

from baton.core.desired_state import DesiredState, WorkerState
from baton.core.kv_transfer import KVTransfer, PoolHandles, TransferEvent
from baton.core.messages import Message
from baton.core.node import NodeInfo, ProcessId
from baton.core.request import MediaItem
from baton.core.role_change import RoleChange
from baton.core.weight_updates import NO_RESULT, TaskResult, WeightUpdateRequest
from baton.engine.outcomes import SequenceOutcome
from baton.engine.sequence import Sequence
from baton.engine.step import Step, StepResult, StepTiming
from baton.kv_cache.tiers.base import Swap


@dataclass(frozen=True, slots=True)
class Received:
    peer: str
    message: Message


@dataclass(frozen=True, slots=True)
class PeerLost:
    """The stream has closed. The peer itself may live on, and may still be writing."""

    peer: str


@dataclass(frozen=True, slots=True)
class PeerExited:
    """Every rank of that incarnation has been seen to exit."""

    incarnation: str


@dataclass(frozen=True, slots=True)
class QuarantineOverdue:
    """The node is past its quarantine limit. A writer that is silent for `silence_s` is frozen."""

    silence_s: float


@dataclass(frozen=True, slots=True)
class Tick:
    elapsed_s: float


@dataclass(frozen=True, slots=True)
class StepDone:
    step: Step
    result: StepResult
    timing: StepTiming


@dataclass(frozen=True, slots=True)
class Sampled:
    """What a finished step gave to the sequences of all roles."""

    outcomes: list[SequenceOutcome]


@dataclass(frozen=True, slots=True)
class DoorMoved:
    refusal: str | None  # why new work is refused; None once it is taken again


@dataclass(frozen=True, slots=True)
class MoveChanged:
    move: RoleChange


@dataclass(frozen=True, slots=True)
class EvictRequests:
    """Every request has to go on elsewhere."""

    reason: str


@dataclass(frozen=True, slots=True)
class SwapDone:
    """The oldest swap that was under way is done."""


@dataclass(frozen=True, slots=True)
class SequencePrepared:
    sequence: Sequence


@dataclass(frozen=True, slots=True)
class PreprocessDone:
    digest: bytes
    pixels: tuple[bytes, ...] = ()  # of each tile
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Halted:
    refusal: str | None  # why the desired state lets nothing be computed; None once it does again


@dataclass(frozen=True, slots=True)
class Announce:
    """Every router has to hear of this."""

    message: Message


@dataclass(frozen=True, slots=True)
class WeightsChanged:
    info: NodeInfo


@dataclass(frozen=True, slots=True)
class PoolMoved:
    pool: PoolHandles | None  # None just before it is freed


@dataclass(frozen=True, slots=True)
class WorkerTask:
    """An action: work on the rank's memory or weights. These run in order; `WorkerTaskDone` follows."""

    request: DesiredState | WeightUpdateRequest
    peer: str = ""  # that asked for it


@dataclass(frozen=True, slots=True)
class WorkerTaskDone:
    task: WorkerTask
    state: WorkerState
    result: TaskResult = NO_RESULT
    error: str | None = None


Event = (
    Received
    | PeerLost
    | PeerExited
    | QuarantineOverdue
    | Tick
    | StepDone
    | Sampled
    | DoorMoved
    | MoveChanged
    | EvictRequests
    | SwapDone
    | SequencePrepared
    | PreprocessDone
    | Halted
    | Announce
    | WeightsChanged
    | PoolMoved
    | WorkerTaskDone
    | TransferEvent
)


class Send(NamedTuple):
    peer: str
    message: Message


@dataclass(frozen=True, slots=True)
class Dial:
    incarnation: str
    address: str


@dataclass(frozen=True, slots=True)
class Disconnect:
    """`PeerLost` follows, at both ends."""

    peer: str


@dataclass(frozen=True, slots=True)
class WatchExit:
    incarnation: str
    ranks: tuple[ProcessId, ...]


@dataclass(frozen=True, slots=True)
class KillWriter:
    """Kills the ranks of a frozen prefill node on this host. `PeerExited` follows."""

    node_id: str
    ranks: tuple[ProcessId, ...]


@dataclass(frozen=True, slots=True)
class OpenChannel:
    peer: str
    pool: PoolHandles


@dataclass(frozen=True, slots=True)
class CloseChannel:
    """Lets go of the peer's pool, once the transfer under way has ended."""

    peer: str


@dataclass(frozen=True, slots=True)
class AllowWrites:
    grant: int
    blocks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ForbidWrites:
    """Done before any later action, so those may use blocks whose writer this cuts off."""

    grant: int


@dataclass(frozen=True, slots=True)
class AnswerProbe:
    peer: str


@dataclass(frozen=True, slots=True)
class Exit:
    """The node has drained, and was told to leave."""


@dataclass(frozen=True, slots=True)
class Restart:
    """Ends this incarnation, to start another with new memory."""


@dataclass(frozen=True, slots=True)
class PrepareSequence:
    """Has the runner get ready for a sequence, beside the steps. `SequencePrepared` follows."""

    sequence: Sequence


@dataclass(frozen=True, slots=True)
class PreprocessMedia:
    """Has a file made into tiles, beside the steps. `PreprocessDone` follows."""

    item: MediaItem
    data: bytes


@dataclass(frozen=True, slots=True)
class CancelPreprocess:
    """No sequence waits for this file any more."""

    digest: bytes


@dataclass(frozen=True, slots=True)
class LaunchStep:
    step: Step
    transfers: tuple[KVTransfer, ...]


Action = (
    Send
    | Dial
    | Disconnect
    | WorkerTask
    | WatchExit
    | KillWriter
    | OpenChannel
    | CloseChannel
    | AllowWrites
    | ForbidWrites
    | AnswerProbe
    | Exit
    | Restart
    | PrepareSequence
    | PreprocessMedia
    | CancelPreprocess
    | Swap
    | LaunchStep
)
