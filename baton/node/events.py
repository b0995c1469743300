"""What happens to a node, and what it does about it.

A *peer* is the far end of one stream. A stream that this node dialled is named after the
incarnation it was meant for; any other gets a name that is never used again.
"""

from dataclasses import dataclass
from typing import NamedTuple

from baton.core.errands import Errand
from baton.core.messages import Message
from baton.core.move import Move
from baton.core.node import NodeInfo, ProcessId
from baton.core.regime import Regime
from baton.core.request import Media
from baton.core.shipping import MessagerNews, NodePool, Shipment
from baton.engine.outcomes import Outcome
from baton.engine.sequence import Sequence
from baton.engine.step import Step, StepResult, StepTiming, Swap


@dataclass(frozen=True, slots=True)
class Received:
    peer: str
    message: Message


@dataclass(frozen=True, slots=True)
class PeerLost:
    """The stream has closed. The peer itself may live on, and may still be writing."""

    peer: str


@dataclass(frozen=True, slots=True)
class Exited:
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

    outcomes: list[Outcome]


@dataclass(frozen=True, slots=True)
class DoorMoved:
    refusal: str | None  # why new work is refused; None once it is taken again


@dataclass(frozen=True, slots=True)
class MoveChanged:
    move: Move


@dataclass(frozen=True, slots=True)
class HandBack:
    """Every request has to go on elsewhere."""

    reason: str


@dataclass(frozen=True, slots=True)
class Swapped:
    """The oldest swap that was under way is done."""


@dataclass(frozen=True, slots=True)
class Prepared:
    sequence: Sequence


@dataclass(frozen=True, slots=True)
class CutDone:
    digest: bytes
    pixels: tuple[bytes, ...] = ()  # of each tile
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Halted:
    refusal: str | None  # why the regime lets nothing be computed; None once it does again


@dataclass(frozen=True, slots=True)
class Announce:
    """Every router has to hear of this."""

    message: Message


@dataclass(frozen=True, slots=True)
class WeightsChanged:
    info: NodeInfo


@dataclass(frozen=True, slots=True)
class PoolMoved:
    pool: NodePool | None  # None just before it is freed


@dataclass(frozen=True, slots=True)
class Condition:
    """What a rank, or all of a node's, have in memory."""

    weights_id: str
    weights_asleep: bool
    pool: NodePool | None


@dataclass(frozen=True, slots=True)
class Chore:
    """An action: work on the rank's memory or weights. These run in order; `ChoreDone` follows."""

    task: Regime | Errand
    peer: str = ""  # that asked for it


@dataclass(frozen=True, slots=True)
class ChoreDone:
    chore: Chore
    condition: Condition
    answer: str = ""
    error: str | None = None


Event = (
    Received
    | PeerLost
    | Exited
    | QuarantineOverdue
    | Tick
    | StepDone
    | Sampled
    | DoorMoved
    | MoveChanged
    | HandBack
    | Swapped
    | Prepared
    | CutDone
    | Halted
    | Announce
    | WeightsChanged
    | PoolMoved
    | ChoreDone
    | MessagerNews
)


class Send(NamedTuple):
    peer: str
    message: Message


@dataclass(frozen=True, slots=True)
class Dial:
    incarnation: str
    address: str


@dataclass(frozen=True, slots=True)
class HangUp:
    """`PeerLost` follows, at both ends."""

    peer: str


@dataclass(frozen=True, slots=True)
class WatchExit:
    incarnation: str
    ranks: tuple[ProcessId, ...]


@dataclass(frozen=True, slots=True)
class KillWriter:
    """Kills the ranks of a frozen prefill node on this host. `Exited` follows."""

    node_id: str
    ranks: tuple[ProcessId, ...]


@dataclass(frozen=True, slots=True)
class OpenChannel:
    peer: str
    pool: NodePool


@dataclass(frozen=True, slots=True)
class CloseChannel:
    """Lets go of the peer's pool, once the shipment under way has ended."""

    peer: str


@dataclass(frozen=True, slots=True)
class Allow:
    grant: int
    blocks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Forbid:
    """Done before any later action, so those may use blocks whose writer this cuts off."""

    grant: int


@dataclass(frozen=True, slots=True)
class AnswerTrial:
    peer: str


@dataclass(frozen=True, slots=True)
class Exit:
    """The node has drained, and was told to leave."""


@dataclass(frozen=True, slots=True)
class Restart:
    """Ends this incarnation, to start another with new memory."""


@dataclass(frozen=True, slots=True)
class Prepare:
    """Has the runner get ready for a sequence, beside the steps. `Prepared` follows."""

    sequence: Sequence


@dataclass(frozen=True, slots=True)
class Cut:
    """Has a file made into tiles, beside the steps. `CutDone` follows."""

    item: Media
    data: bytes


@dataclass(frozen=True, slots=True)
class StopCut:
    """No sequence waits for this file any more."""

    digest: bytes


@dataclass(frozen=True, slots=True)
class Launch:
    step: Step
    shipments: tuple[Shipment, ...]


Action = (
    Send
    | Dial
    | HangUp
    | Chore
    | WatchExit
    | KillWriter
    | OpenChannel
    | CloseChannel
    | Allow
    | Forbid
    | AnswerTrial
    | Exit
    | Restart
    | Prepare
    | Cut
    | StopCut
    | Swap
    | Launch
)
