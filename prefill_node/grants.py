"""The prefill side of the hand-off: the states of a grant, from its arrival to its answer."""

from dataclasses import dataclass, field
from enum import Enum, auto

from baton.core.kv_transfer import TransferDone
from baton.core.messages import FailureCause, Grant
from baton.core.request import Token
from baton.engine.sequence import Sequence
from baton.node.state_machine import StateMachine, Transitions


class GrantState(Enum):
    """Where a grant stands on the prefill node."""

    QUEUED = auto()  # waiting for blocks in this node's pool
    COMPUTING = auto()  # in the scheduler; its blocks are sent as they fill
    SENDING = auto()  # computed, and waiting for its last writes to land
    DRAINING = auto()  # stopped, and waiting for the writes that have started to end
    COMMITTED = auto()  # answered with `Commit`
    DRAINED = auto()  # answered with `GrantDrained`


class Trigger(Enum):
    """The events that move a grant."""

    SCHEDULED = auto()
    FIRST_TOKENS = auto()
    STOPPED = auto()  # by a revoke, an eviction, a closed stream, or a failed step or transfer
    WRITES_ENDED = auto()  # none of its transfers is in flight


# Both answers promise that no write is left, so only WRITES_ENDED leads to either.
GRANT_TRANSITIONS: Transitions[GrantState, Trigger] = {
    GrantState.QUEUED: {
        Trigger.SCHEDULED: GrantState.COMPUTING,
        Trigger.STOPPED: GrantState.DRAINING,
    },
    GrantState.COMPUTING: {
        Trigger.FIRST_TOKENS: GrantState.SENDING,
        Trigger.STOPPED: GrantState.DRAINING,
    },
    GrantState.SENDING: {
        Trigger.WRITES_ENDED: GrantState.COMMITTED,
        Trigger.STOPPED: GrantState.DRAINING,
    },
    GrantState.DRAINING: {Trigger.WRITES_ENDED: GrantState.DRAINED},
    GrantState.COMMITTED: {},
    GrantState.DRAINED: {},
}


@dataclass(eq=False)
class PrefillJob:
    """A grant that this node has accepted and not yet answered, with its progress."""

    grant: Grant
    peer: str
    sequence: Sequence
    # For each cache group:
    next_blocks: list[int]  # the index in the sequence of the first block that is still to be sent
    next_targets: list[int]  # the index of that block's target in `grant.blocks`
    unsent_blocks: list[int]  # it cannot commit until all are 0
    block_bytes: list[int]  # that it uses of a block in the decode node's pool, over all its ranks
    machine: StateMachine[GrantState, Trigger] = field(
        default_factory=lambda: StateMachine(GRANT_TRANSITIONS, GrantState.QUEUED)
    )
    transfers_in_flight: int = 0
    last_transfer: TransferDone | None = None
    first_tokens: tuple[Token, ...] = ()
    stop_reason: str = ""
    stop_cause: FailureCause | None = None
