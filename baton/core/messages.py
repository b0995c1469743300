"""The messages between routers and nodes. `proto/baton/wire/node.proto` says what each means."""

from dataclasses import dataclass
from enum import StrEnum

from baton.core.desired_state import INITIAL_WEIGHTS_ID, DesiredState
from baton.core.kv import Fingerprint
from baton.core.kv_transfer import PoolHandle, PoolHandles, TransferReport
from baton.core.node import NodeInfo, NodeStatus
from baton.core.request import FinishReason, PromptOutput, Request, Token
from baton.core.role_change import RoleChange
from baton.core.weight_updates import WeightUpdateRequest

# From a router to a node.


@dataclass(frozen=True, slots=True)
class Subscribe:
    pass


@dataclass(frozen=True, slots=True)
class AddPeer:
    node: NodeInfo


@dataclass(frozen=True, slots=True)
class Submit:
    attempt: int
    request: Request
    prefill_incarnation: str | None = None
    alone: bool = False
    weights_id: str = INITIAL_WEIGHTS_ID


@dataclass(frozen=True, slots=True)
class Abort:
    attempt: int
    choice: int | None = None


class CommandType(StrEnum):
    RESET_CACHE = "reset_cache"
    DRAIN = "drain"
    UNDRAIN = "undrain"
    LEAVE = "leave"
    PING = "ping"
    WAIT_CONVERGED = "wait_converged"


@dataclass(frozen=True, slots=True)
class Command:
    number: int
    command_type: CommandType
    grace_s: float = 0.0


@dataclass(frozen=True, slots=True)
class SetRole:
    number: int
    move: RoleChange
    grace_s: float


@dataclass(frozen=True, slots=True)
class QueueLength:
    requests: int


@dataclass(frozen=True, slots=True)
class MediaUpload:
    digest: bytes
    data: bytes


# From a node to a router, besides NodeInfo, NodeStatus and Move.


@dataclass(frozen=True, slots=True)
class MediaRequest:
    digest: bytes


@dataclass(frozen=True, slots=True)
class CallReply:
    number: int
    error: str | None = None
    answer: str = ""


@dataclass(frozen=True, slots=True)
class KVEvents:
    added: tuple[int, ...]
    removed: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class PrefixCacheHit:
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
class TokenOutput:
    attempt: int
    position: int
    token: Token
    finish_reason: FinishReason | None = None
    choice: int = 0


@dataclass(frozen=True, slots=True)
class TokenBatch:
    attempts: tuple[int, ...]
    positions: tuple[int, ...]
    token_ids: tuple[int, ...]
    choices: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class AttemptPromptOutput:
    attempt: int
    output: PromptOutput


class FailureCause(StrEnum):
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
    cause: FailureCause | None = None


# From a decode node to a prefill node.


@dataclass(frozen=True, slots=True)
class GrantId:
    decode_incarnation: str
    number: int


@dataclass(frozen=True, slots=True)
class RegisterPool:
    pool: PoolHandles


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
class TransportSelected:
    transport: str


@dataclass(frozen=True, slots=True)
class GrantPromptOutput:
    id: GrantId
    output: PromptOutput


@dataclass(frozen=True, slots=True)
class Commit:
    id: GrantId
    first_tokens: tuple[Token, ...]
    transfer: TransferReport
    cached_tokens: int = 0


@dataclass(frozen=True, slots=True)
class GrantDrained:
    id: GrantId
    reason: str
    cause: FailureCause | None = None


@dataclass(frozen=True, slots=True)
class GrantAbandoned:
    id: GrantId
    reason: str


# Between `baton doctor` and a node.


@dataclass(frozen=True, slots=True)
class ProbeTransfer:
    pass


@dataclass(frozen=True, slots=True)
class ProbeTransferReply:
    pool: PoolHandle
    probe_crc32: int


# Between routers.


@dataclass(frozen=True, slots=True)
class LookUpRequest:
    request_id: str


@dataclass(frozen=True, slots=True)
class LookUpReply:
    record: str | None


@dataclass(frozen=True, slots=True)
class AbortRequests:
    nonce: str
    request_ids: tuple[str, ...] = ()
    only_started: bool = False


Message = (
    Subscribe
    | AddPeer
    | Submit
    | Abort
    | Command
    | SetRole
    | QueueLength
    | RoleChange
    | CallReply
    | KVEvents
    | PrefixCacheHit
    | MediaRequest
    | MediaUpload
    | NodeInfo
    | NodeStatus
    | Accepted
    | Refused
    | HandedOff
    | TokenOutput
    | TokenBatch
    | AttemptPromptOutput
    | Ended
    | RegisterPool
    | Grant
    | Revoke
    | GrantPromptOutput
    | Commit
    | GrantDrained
    | TransportSelected
    | GrantAbandoned
    | ProbeTransfer
    | ProbeTransferReply
    | LookUpRequest
    | LookUpReply
    | DesiredState
    | AbortRequests
    | WeightUpdateRequest
)
