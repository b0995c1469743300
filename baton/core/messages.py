"""The messages between routers and nodes. `proto/baton/wire/node.proto` says what each means."""

from dataclasses import dataclass
from enum import StrEnum

from baton.core.errands import Errand
from baton.core.kv import Fingerprint
from baton.core.move import Move
from baton.core.node import NodeInfo, NodeStatus
from baton.core.regime import FIRST_WEIGHTS, Regime
from baton.core.request import FinishReason, Reading, Request, Token
from baton.core.shipping import NodePool, PoolHandle, TransferReport

# From a router to a node.


@dataclass(frozen=True, slots=True)
class Subscribe:
    pass


@dataclass(frozen=True, slots=True)
class Introduce:
    node: NodeInfo


@dataclass(frozen=True, slots=True)
class Submit:
    attempt: int
    request: Request
    prefill_incarnation: str | None = None
    alone: bool = False
    weights_id: str = FIRST_WEIGHTS


@dataclass(frozen=True, slots=True)
class Abort:
    attempt: int
    choice: int | None = None


class Verb(StrEnum):
    RESET_CACHE = "reset_cache"
    DRAIN = "drain"
    UNDRAIN = "undrain"
    LEAVE = "leave"
    PING = "ping"
    SETTLE = "settle"


@dataclass(frozen=True, slots=True)
class Command:
    number: int
    verb: Verb
    grace_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Reassign:
    number: int
    move: Move
    grace_s: float


@dataclass(frozen=True, slots=True)
class Queued:
    requests: int


@dataclass(frozen=True, slots=True)
class Upload:
    digest: bytes
    data: bytes


# From a node to a router, besides NodeInfo, NodeStatus and Move.


@dataclass(frozen=True, slots=True)
class Want:
    digest: bytes


@dataclass(frozen=True, slots=True)
class Done:
    number: int
    error: str | None = None
    answer: str = ""


@dataclass(frozen=True, slots=True)
class CacheNews:
    added: tuple[int, ...]
    removed: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Reused:
    attempt: int
    tokens: int


@dataclass(frozen=True, slots=True)
class Accepted:
    attempt: int


@dataclass(frozen=True, slots=True)
class Refused:
    attempt: int


@dataclass(frozen=True, slots=True)
class HandedOff:
    attempt: int
    transfer: TransferReport


@dataclass(frozen=True, slots=True)
class Output:
    attempt: int
    position: int
    token: Token
    finish_reason: FinishReason | None = None
    choice: int = 0


@dataclass(frozen=True, slots=True)
class Outputs:
    attempts: tuple[int, ...]
    positions: tuple[int, ...]
    token_ids: tuple[int, ...]
    choices: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class PromptRead:
    attempt: int
    reading: Reading


class Blame(StrEnum):
    REQUEST = "request"
    LOST_PREFILL = "lost_prefill"
    DRAIN = "drain"
    MODEL = "model"


@dataclass(frozen=True, slots=True)
class Ended:
    attempt: int
    computed_prompt_tokens: int = 0
    preemptions: int = 0
    error: str | None = None
    blame: Blame | None = None


# From a decode node to a prefill node.


@dataclass(frozen=True, slots=True)
class GrantId:
    decode_incarnation: str
    number: int


@dataclass(frozen=True, slots=True)
class Offer:
    pool: NodePool


@dataclass(frozen=True, slots=True)
class Grant:
    id: GrantId
    prefill_incarnation: str
    pool_epoch: int
    fingerprint: Fingerprint
    request: Request
    blocks: tuple[int, ...]
    first_block: int = 0


@dataclass(frozen=True, slots=True)
class Revoke:
    id: GrantId


# From a prefill node to a decode node.


@dataclass(frozen=True, slots=True)
class Connected:
    transport: str


@dataclass(frozen=True, slots=True)
class GrantRead:
    id: GrantId
    reading: Reading


@dataclass(frozen=True, slots=True)
class Commit:
    id: GrantId
    first_tokens: tuple[Token, ...]
    transfer: TransferReport
    cached_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Drained:
    id: GrantId
    reason: str
    blame: Blame | None = None


@dataclass(frozen=True, slots=True)
class GaveUp:
    id: GrantId
    reason: str


# Between `baton doctor` and a node.


@dataclass(frozen=True, slots=True)
class Trial:
    pass


@dataclass(frozen=True, slots=True)
class TrialResult:
    pool: PoolHandle
    spare_crc32: int


# Between routers.


@dataclass(frozen=True, slots=True)
class LookUp:
    request_id: str


@dataclass(frozen=True, slots=True)
class Found:
    record: str | None


@dataclass(frozen=True, slots=True)
class Dismiss:
    nonce: str
    request_ids: tuple[str, ...] = ()
    only_begun: bool = False


Message = (
    Subscribe
    | Introduce
    | Submit
    | Abort
    | Command
    | Reassign
    | Queued
    | Move
    | Done
    | CacheNews
    | Reused
    | Want
    | Upload
    | NodeInfo
    | NodeStatus
    | Accepted
    | Refused
    | HandedOff
    | Output
    | Outputs
    | PromptRead
    | Ended
    | Offer
    | Grant
    | Revoke
    | GrantRead
    | Commit
    | Drained
    | Connected
    | GaveUp
    | Trial
    | TrialResult
    | LookUp
    | Found
    | Regime
    | Dismiss
    | Errand
)
