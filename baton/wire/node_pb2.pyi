from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Verb(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    VERB_UNSPECIFIED: _ClassVar[Verb]
    VERB_RESET_CACHE: _ClassVar[Verb]
    VERB_DRAIN: _ClassVar[Verb]
    VERB_UNDRAIN: _ClassVar[Verb]
    VERB_LEAVE: _ClassVar[Verb]
    VERB_PING: _ClassVar[Verb]
    VERB_SETTLE: _ClassVar[Verb]

class ConduitKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CONDUIT_KIND_UNSPECIFIED: _ClassVar[ConduitKind]
    CONDUIT_KIND_SHM: _ClassVar[ConduitKind]
    CONDUIT_KIND_IPC: _ClassVar[ConduitKind]
    CONDUIT_KIND_GLOO: _ClassVar[ConduitKind]
    CONDUIT_KIND_NCCL: _ClassVar[ConduitKind]

class Blame(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BLAME_UNSPECIFIED: _ClassVar[Blame]
    BLAME_REQUEST: _ClassVar[Blame]
    BLAME_LOST_PREFILL: _ClassVar[Blame]
    BLAME_DRAIN: _ClassVar[Blame]

class Pooling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    POOLING_UNSPECIFIED: _ClassVar[Pooling]
    POOLING_LAST: _ClassVar[Pooling]
    POOLING_MEAN: _ClassVar[Pooling]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_STOP: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]
    FINISH_REASON_ABORT: _ClassVar[FinishReason]

class NodeRole(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NODE_ROLE_UNSPECIFIED: _ClassVar[NodeRole]
    NODE_ROLE_PREFILL: _ClassVar[NodeRole]
    NODE_ROLE_DECODE: _ClassVar[NodeRole]
    NODE_ROLE_MIXED: _ClassVar[NodeRole]

class NodeState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NODE_STATE_UNSPECIFIED: _ClassVar[NodeState]
    NODE_STATE_READY: _ClassVar[NodeState]
    NODE_STATE_STALLED: _ClassVar[NodeState]
    NODE_STATE_DRAINING: _ClassVar[NodeState]
    NODE_STATE_ISOLATED: _ClassVar[NodeState]
    NODE_STATE_PAUSED: _ClassVar[NodeState]
    NODE_STATE_ASLEEP: _ClassVar[NodeState]
    NODE_STATE_STALE: _ClassVar[NodeState]
VERB_UNSPECIFIED: Verb
VERB_RESET_CACHE: Verb
VERB_DRAIN: Verb
VERB_UNDRAIN: Verb
VERB_LEAVE: Verb
VERB_PING: Verb
VERB_SETTLE: Verb
CONDUIT_KIND_UNSPECIFIED: ConduitKind
CONDUIT_KIND_SHM: ConduitKind
CONDUIT_KIND_IPC: ConduitKind
CONDUIT_KIND_GLOO: ConduitKind
CONDUIT_KIND_NCCL: ConduitKind
BLAME_UNSPECIFIED: Blame
BLAME_REQUEST: Blame
BLAME_LOST_PREFILL: Blame
BLAME_DRAIN: Blame
POOLING_UNSPECIFIED: Pooling
POOLING_LAST: Pooling
POOLING_MEAN: Pooling
FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_STOP: FinishReason
FINISH_REASON_LENGTH: FinishReason
FINISH_REASON_ABORT: FinishReason
NODE_ROLE_UNSPECIFIED: NodeRole
NODE_ROLE_PREFILL: NodeRole
NODE_ROLE_DECODE: NodeRole
NODE_ROLE_MIXED: NodeRole
NODE_STATE_UNSPECIFIED: NodeState
NODE_STATE_READY: NodeState
NODE_STATE_STALLED: NodeState
NODE_STATE_DRAINING: NodeState
NODE_STATE_ISOLATED: NodeState
NODE_STATE_PAUSED: NodeState
NODE_STATE_ASLEEP: NodeState
NODE_STATE_STALE: NodeState

class Envelope(_message.Message):
    __slots__ = ("messages",)
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    def __init__(self, messages: _Optional[_Iterable[_Union[Message, _Mapping]]] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("subscribe", "introduce", "submit", "abort", "command", "upload", "node_info", "node_status", "accepted", "refused", "handed_off", "output", "ended", "outputs", "prompt_read", "reused", "done", "cache_news", "want", "offer", "grant", "revoke", "commit", "drained", "connected", "gave_up", "grant_read", "trial", "trial_result", "look_up", "found", "regime", "dismiss", "inspect", "fetch", "lend", "plug", "pour", "unplug")
    SUBSCRIBE_FIELD_NUMBER: _ClassVar[int]
    INTRODUCE_FIELD_NUMBER: _ClassVar[int]
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    NODE_INFO_FIELD_NUMBER: _ClassVar[int]
    NODE_STATUS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    HANDED_OFF_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_READ_FIELD_NUMBER: _ClassVar[int]
    REUSED_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    CACHE_NEWS_FIELD_NUMBER: _ClassVar[int]
    WANT_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    GRANT_FIELD_NUMBER: _ClassVar[int]
    REVOKE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    DRAINED_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    GAVE_UP_FIELD_NUMBER: _ClassVar[int]
    GRANT_READ_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    TRIAL_RESULT_FIELD_NUMBER: _ClassVar[int]
    LOOK_UP_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    REGIME_FIELD_NUMBER: _ClassVar[int]
    DISMISS_FIELD_NUMBER: _ClassVar[int]
    INSPECT_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    LEND_FIELD_NUMBER: _ClassVar[int]
    PLUG_FIELD_NUMBER: _ClassVar[int]
    POUR_FIELD_NUMBER: _ClassVar[int]
    UNPLUG_FIELD_NUMBER: _ClassVar[int]
    subscribe: Subscribe
    introduce: Introduce
    submit: Submit
    abort: Abort
    command: Command
    upload: Upload
    node_info: NodeInfo
    node_status: NodeStatus
    accepted: Accepted
    refused: Refused
    handed_off: HandedOff
    output: Output
    ended: Ended
    outputs: Outputs
    prompt_read: PromptRead
    reused: Reused
    done: Done
    cache_news: CacheNews
    want: Want
    offer: Offer
    grant: Grant
    revoke: Revoke
    commit: Commit
    drained: Drained
    connected: Connected
    gave_up: GaveUp
    grant_read: GrantRead
    trial: Trial
    trial_result: TrialResult
    look_up: LookUp
    found: Found
    regime: Regime
    dismiss: Dismiss
    inspect: Inspect
    fetch: Fetch
    lend: Lend
    plug: Plug
    pour: Pour
    unplug: Unplug
    def __init__(self, subscribe: _Optional[_Union[Subscribe, _Mapping]] = ..., introduce: _Optional[_Union[Introduce, _Mapping]] = ..., submit: _Optional[_Union[Submit, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ..., command: _Optional[_Union[Command, _Mapping]] = ..., upload: _Optional[_Union[Upload, _Mapping]] = ..., node_info: _Optional[_Union[NodeInfo, _Mapping]] = ..., node_status: _Optional[_Union[NodeStatus, _Mapping]] = ..., accepted: _Optional[_Union[Accepted, _Mapping]] = ..., refused: _Optional[_Union[Refused, _Mapping]] = ..., handed_off: _Optional[_Union[HandedOff, _Mapping]] = ..., output: _Optional[_Union[Output, _Mapping]] = ..., ended: _Optional[_Union[Ended, _Mapping]] = ..., outputs: _Optional[_Union[Outputs, _Mapping]] = ..., prompt_read: _Optional[_Union[PromptRead, _Mapping]] = ..., reused: _Optional[_Union[Reused, _Mapping]] = ..., done: _Optional[_Union[Done, _Mapping]] = ..., cache_news: _Optional[_Union[CacheNews, _Mapping]] = ..., want: _Optional[_Union[Want, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., grant: _Optional[_Union[Grant, _Mapping]] = ..., revoke: _Optional[_Union[Revoke, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., drained: _Optional[_Union[Drained, _Mapping]] = ..., connected: _Optional[_Union[Connected, _Mapping]] = ..., gave_up: _Optional[_Union[GaveUp, _Mapping]] = ..., grant_read: _Optional[_Union[GrantRead, _Mapping]] = ..., trial: _Optional[_Union[Trial, _Mapping]] = ..., trial_result: _Optional[_Union[TrialResult, _Mapping]] = ..., look_up: _Optional[_Union[LookUp, _Mapping]] = ..., found: _Optional[_Union[Found, _Mapping]] = ..., regime: _Optional[_Union[Regime, _Mapping]] = ..., dismiss: _Optional[_Union[Dismiss, _Mapping]] = ..., inspect: _Optional[_Union[Inspect, _Mapping]] = ..., fetch: _Optional[_Union[Fetch, _Mapping]] = ..., lend: _Optional[_Union[Lend, _Mapping]] = ..., plug: _Optional[_Union[Plug, _Mapping]] = ..., pour: _Optional[_Union[Pour, _Mapping]] = ..., unplug: _Optional[_Union[Unplug, _Mapping]] = ...) -> None: ...

class LookUp(_message.Message):
    __slots__ = ("request_id",)
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    def __init__(self, request_id: _Optional[str] = ...) -> None: ...

class Found(_message.Message):
    __slots__ = ("record",)
    RECORD_FIELD_NUMBER: _ClassVar[int]
    record: str
    def __init__(self, record: _Optional[str] = ...) -> None: ...

class Subscribe(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Introduce(_message.Message):
    __slots__ = ("node",)
    NODE_FIELD_NUMBER: _ClassVar[int]
    node: NodeInfo
    def __init__(self, node: _Optional[_Union[NodeInfo, _Mapping]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("attempt", "request", "prefill_incarnation", "alone", "weights_id")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    PREFILL_INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    request: Request
    prefill_incarnation: str
    alone: bool
    weights_id: str
    def __init__(self, attempt: _Optional[int] = ..., request: _Optional[_Union[Request, _Mapping]] = ..., prefill_incarnation: _Optional[str] = ..., alone: _Optional[bool] = ..., weights_id: _Optional[str] = ...) -> None: ...

class Abort(_message.Message):
    __slots__ = ("attempt", "choice")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    choice: int
    def __init__(self, attempt: _Optional[int] = ..., choice: _Optional[int] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("number", "verb", "grace_s")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VERB_FIELD_NUMBER: _ClassVar[int]
    GRACE_S_FIELD_NUMBER: _ClassVar[int]
    number: int
    verb: Verb
    grace_s: float
    def __init__(self, number: _Optional[int] = ..., verb: _Optional[_Union[Verb, str]] = ..., grace_s: _Optional[float] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ("number", "error", "answer")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    number: int
    error: str
    answer: str
    def __init__(self, number: _Optional[int] = ..., error: _Optional[str] = ..., answer: _Optional[str] = ...) -> None: ...

class Regime(_message.Message):
    __slots__ = ("number", "paused", "grace_s", "weights_asleep", "pool_asleep", "weights")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    GRACE_S_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ASLEEP_FIELD_NUMBER: _ClassVar[int]
    POOL_ASLEEP_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    number: int
    paused: bool
    grace_s: float
    weights_asleep: bool
    pool_asleep: bool
    weights: Weights
    def __init__(self, number: _Optional[int] = ..., paused: _Optional[bool] = ..., grace_s: _Optional[float] = ..., weights_asleep: _Optional[bool] = ..., pool_asleep: _Optional[bool] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("id", "version", "folder", "identity")
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    id: str
    version: str
    folder: str
    identity: str
    def __init__(self, id: _Optional[str] = ..., version: _Optional[str] = ..., folder: _Optional[str] = ..., identity: _Optional[str] = ...) -> None: ...

class Dismiss(_message.Message):
    __slots__ = ("nonce", "request_ids", "only_begun")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    ONLY_BEGUN_FIELD_NUMBER: _ClassVar[int]
    nonce: str
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    only_begun: bool
    def __init__(self, nonce: _Optional[str] = ..., request_ids: _Optional[_Iterable[str]] = ..., only_begun: _Optional[bool] = ...) -> None: ...

class Inspect(_message.Message):
    __slots__ = ("number", "folder")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    number: int
    folder: str
    def __init__(self, number: _Optional[int] = ..., folder: _Optional[str] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("number", "weights", "lender")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LENDER_FIELD_NUMBER: _ClassVar[int]
    number: int
    weights: Weights
    lender: str
    def __init__(self, number: _Optional[int] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., lender: _Optional[str] = ...) -> None: ...

class Lend(_message.Message):
    __slots__ = ("number", "weights_id")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    number: int
    weights_id: str
    def __init__(self, number: _Optional[int] = ..., weights_id: _Optional[str] = ...) -> None: ...

class Plug(_message.Message):
    __slots__ = ("number", "tensors", "conduit")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    CONDUIT_FIELD_NUMBER: _ClassVar[int]
    number: int
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    conduit: Conduit
    def __init__(self, number: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., conduit: _Optional[_Union[Conduit, _Mapping]] = ...) -> None: ...

class Pour(_message.Message):
    __slots__ = ("number", "weights", "slices", "size_bytes")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    number: int
    weights: Weights
    slices: _containers.RepeatedCompositeFieldContainer[Slice]
    size_bytes: int
    def __init__(self, number: _Optional[int] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., slices: _Optional[_Iterable[_Union[Slice, _Mapping]]] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Unplug(_message.Message):
    __slots__ = ("number",)
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    number: int
    def __init__(self, number: _Optional[int] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "shape", "dtype")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ...) -> None: ...

class Conduit(_message.Message):
    __slots__ = ("kind", "address", "size_bytes", "rank", "world_size")
    KIND_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    kind: ConduitKind
    address: str
    size_bytes: int
    rank: int
    world_size: int
    def __init__(self, kind: _Optional[_Union[ConduitKind, str]] = ..., address: _Optional[str] = ..., size_bytes: _Optional[int] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("name", "first_row", "rows", "offset")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    name: str
    first_row: int
    rows: int
    offset: int
    def __init__(self, name: _Optional[str] = ..., first_row: _Optional[int] = ..., rows: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

class CacheNews(_message.Message):
    __slots__ = ("added", "removed")
    ADDED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    added: _containers.RepeatedScalarFieldContainer[int]
    removed: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, added: _Optional[_Iterable[int]] = ..., removed: _Optional[_Iterable[int]] = ...) -> None: ...

class Want(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    def __init__(self, digest: _Optional[bytes] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ("digest", "data")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    data: bytes
    def __init__(self, digest: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class Reused(_message.Message):
    __slots__ = ("attempt", "tokens")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    tokens: int
    def __init__(self, attempt: _Optional[int] = ..., tokens: _Optional[int] = ...) -> None: ...

class Accepted(_message.Message):
    __slots__ = ("attempt",)
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    def __init__(self, attempt: _Optional[int] = ...) -> None: ...

class Refused(_message.Message):
    __slots__ = ("attempt",)
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    def __init__(self, attempt: _Optional[int] = ...) -> None: ...

class HandedOff(_message.Message):
    __slots__ = ("attempt", "transfer")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    transfer: TransferReport
    def __init__(self, attempt: _Optional[int] = ..., transfer: _Optional[_Union[TransferReport, _Mapping]] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("attempt", "position", "token", "finish_reason", "choice")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    position: int
    token: Token
    finish_reason: FinishReason
    choice: int
    def __init__(self, attempt: _Optional[int] = ..., position: _Optional[int] = ..., token: _Optional[_Union[Token, _Mapping]] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., choice: _Optional[int] = ...) -> None: ...

class Outputs(_message.Message):
    __slots__ = ("attempts", "positions", "token_ids", "choices")
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    attempts: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    choices: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, attempts: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., choices: _Optional[_Iterable[int]] = ...) -> None: ...

class PromptRead(_message.Message):
    __slots__ = ("attempt", "reading")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    READING_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    reading: Reading
    def __init__(self, attempt: _Optional[int] = ..., reading: _Optional[_Union[Reading, _Mapping]] = ...) -> None: ...

class Ended(_message.Message):
    __slots__ = ("attempt", "computed_prompt_tokens", "preemptions", "error", "blame")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    BLAME_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    computed_prompt_tokens: int
    preemptions: int
    error: str
    blame: Blame
    def __init__(self, attempt: _Optional[int] = ..., computed_prompt_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., error: _Optional[str] = ..., blame: _Optional[_Union[Blame, str]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("pool",)
    POOL_FIELD_NUMBER: _ClassVar[int]
    pool: PoolHandle
    def __init__(self, pool: _Optional[_Union[PoolHandle, _Mapping]] = ...) -> None: ...

class GrantId(_message.Message):
    __slots__ = ("decode_incarnation", "number")
    DECODE_INCARNATION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    decode_incarnation: str
    number: int
    def __init__(self, decode_incarnation: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("id", "prefill_incarnation", "pool_epoch", "fingerprint", "request", "blocks", "first_block")
    ID_FIELD_NUMBER: _ClassVar[int]
    PREFILL_INCARNATION_FIELD_NUMBER: _ClassVar[int]
    POOL_EPOCH_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FIRST_BLOCK_FIELD_NUMBER: _ClassVar[int]
    id: GrantId
    prefill_incarnation: str
    pool_epoch: int
    fingerprint: Fingerprint
    request: Request
    blocks: _containers.RepeatedScalarFieldContainer[int]
    first_block: int
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., prefill_incarnation: _Optional[str] = ..., pool_epoch: _Optional[int] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., request: _Optional[_Union[Request, _Mapping]] = ..., blocks: _Optional[_Iterable[int]] = ..., first_block: _Optional[int] = ...) -> None: ...

class Revoke(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: GrantId
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ...) -> None: ...

class GrantRead(_message.Message):
    __slots__ = ("id", "reading")
    ID_FIELD_NUMBER: _ClassVar[int]
    READING_FIELD_NUMBER: _ClassVar[int]
    id: GrantId
    reading: Reading
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., reading: _Optional[_Union[Reading, _Mapping]] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("id", "first_tokens", "transfer", "cached_tokens")
    ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: GrantId
    first_tokens: _containers.RepeatedCompositeFieldContainer[Token]
    transfer: TransferReport
    cached_tokens: int
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., first_tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., transfer: _Optional[_Union[TransferReport, _Mapping]] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class Drained(_message.Message):
    __slots__ = ("id", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: GrantId
    reason: str
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., reason: _Optional[str] = ...) -> None: ...

class Connected(_message.Message):
    __slots__ = ("transport",)
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    transport: str
    def __init__(self, transport: _Optional[str] = ...) -> None: ...

class GaveUp(_message.Message):
    __slots__ = ("id", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: GrantId
    reason: str
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., reason: _Optional[str] = ...) -> None: ...

class Trial(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TrialResult(_message.Message):
    __slots__ = ("pool", "spare_crc32")
    POOL_FIELD_NUMBER: _ClassVar[int]
    SPARE_CRC32_FIELD_NUMBER: _ClassVar[int]
    pool: PoolHandle
    spare_crc32: int
    def __init__(self, pool: _Optional[_Union[PoolHandle, _Mapping]] = ..., spare_crc32: _Optional[int] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("token_ids", "prompt_len", "params", "choices", "cache_salt", "media")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LEN_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    token_ids: bytes
    prompt_len: int
    params: SamplingParams
    choices: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: str
    media: _containers.RepeatedCompositeFieldContainer[Media]
    def __init__(self, token_ids: _Optional[bytes] = ..., prompt_len: _Optional[int] = ..., params: _Optional[_Union[SamplingParams, _Mapping]] = ..., choices: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., media: _Optional[_Iterable[_Union[Media, _Mapping]]] = ...) -> None: ...

class Media(_message.Message):
    __slots__ = ("digest", "start", "end", "tile_starts", "frames")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    TILE_STARTS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    start: int
    end: int
    tile_starts: _containers.RepeatedScalarFieldContainer[int]
    frames: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, digest: _Optional[bytes] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., tile_starts: _Optional[_Iterable[int]] = ..., frames: _Optional[_Iterable[int]] = ...) -> None: ...

class SamplingParams(_message.Message):
    __slots__ = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop_token_ids", "top_logprobs", "processed_logprobs", "min_p", "min_tokens", "presence_penalty", "frequency_penalty", "repetition_penalty", "biases", "banned", "grammar", "thinking", "prompt_logprobs", "pooling")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROCESSED_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    BANNED_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    THINKING_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: int
    processed_logprobs: bool
    min_p: float
    min_tokens: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    biases: _containers.RepeatedCompositeFieldContainer[Bias]
    banned: _containers.RepeatedCompositeFieldContainer[Phrase]
    grammar: str
    thinking: Thinking
    prompt_logprobs: int
    pooling: Pooling
    def __init__(self, max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[int] = ..., processed_logprobs: _Optional[bool] = ..., min_p: _Optional[float] = ..., min_tokens: _Optional[int] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., biases: _Optional[_Iterable[_Union[Bias, _Mapping]]] = ..., banned: _Optional[_Iterable[_Union[Phrase, _Mapping]]] = ..., grammar: _Optional[str] = ..., thinking: _Optional[_Union[Thinking, _Mapping]] = ..., prompt_logprobs: _Optional[int] = ..., pooling: _Optional[_Union[Pooling, str]] = ...) -> None: ...

class Bias(_message.Message):
    __slots__ = ("token_id", "amount")
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    AMOUNT_FIELD_NUMBER: _ClassVar[int]
    token_id: int
    amount: float
    def __init__(self, token_id: _Optional[int] = ..., amount: _Optional[float] = ...) -> None: ...

class Phrase(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Thinking(_message.Message):
    __slots__ = ("start", "end", "is_open", "max_tokens")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    IS_OPEN_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    start: str
    end: str
    is_open: bool
    max_tokens: int
    def __init__(self, start: _Optional[str] = ..., end: _Optional[str] = ..., is_open: _Optional[bool] = ..., max_tokens: _Optional[int] = ...) -> None: ...

class Reading(_message.Message):
    __slots__ = ("start", "logprobs", "embedding")
    START_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    start: int
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    embedding: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, start: _Optional[int] = ..., logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., embedding: _Optional[_Iterable[float]] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "logprobs")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprobs: Logprobs
    def __init__(self, id: _Optional[int] = ..., logprobs: _Optional[_Union[Logprobs, _Mapping]] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("chosen", "top_ids", "top_values", "rank")
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_VALUES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    chosen: float
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_values: _containers.RepeatedScalarFieldContainer[float]
    rank: int
    def __init__(self, chosen: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_values: _Optional[_Iterable[float]] = ..., rank: _Optional[int] = ...) -> None: ...

class NodeInfo(_message.Message):
    __slots__ = ("id", "incarnation", "role", "host", "address", "front_pid", "ranks", "fingerprint", "limits", "tokenizer", "caches_prefixes")
    ID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    FRONT_PID_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    CACHES_PREFIXES_FIELD_NUMBER: _ClassVar[int]
    id: str
    incarnation: str
    role: NodeRole
    host: str
    address: str
    front_pid: int
    ranks: _containers.RepeatedCompositeFieldContainer[ProcessId]
    fingerprint: Fingerprint
    limits: Limits
    tokenizer: str
    caches_prefixes: bool
    def __init__(self, id: _Optional[str] = ..., incarnation: _Optional[str] = ..., role: _Optional[_Union[NodeRole, str]] = ..., host: _Optional[str] = ..., address: _Optional[str] = ..., front_pid: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[ProcessId, _Mapping]]] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., tokenizer: _Optional[str] = ..., caches_prefixes: _Optional[bool] = ...) -> None: ...

class ProcessId(_message.Message):
    __slots__ = ("pid", "started", "scope")
    PID_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    pid: int
    started: float
    scope: str
    def __init__(self, pid: _Optional[int] = ..., started: _Optional[float] = ..., scope: _Optional[str] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "vocab_size", "tile_tokens")
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    TILE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    vocab_size: int
    tile_tokens: int
    def __init__(self, max_model_len: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., max_num_batched_tokens: _Optional[int] = ..., vocab_size: _Optional[int] = ..., tile_tokens: _Optional[int] = ...) -> None: ...

class NodeStatus(_message.Message):
    __slots__ = ("state", "running", "waiting", "blocks", "room", "computed_tokens", "preemptions", "busy_s", "idle_s", "hit_tokens", "host_hit_tokens", "host_blocks", "backlog_tokens", "drafted_tokens", "accepted_tokens", "regime")
    STATE_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    BUSY_S_FIELD_NUMBER: _ClassVar[int]
    IDLE_S_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HOST_HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REGIME_FIELD_NUMBER: _ClassVar[int]
    state: NodeState
    running: int
    waiting: int
    blocks: BlockCounts
    room: Room
    computed_tokens: int
    preemptions: int
    busy_s: float
    idle_s: float
    hit_tokens: int
    host_hit_tokens: int
    host_blocks: BlockCounts
    backlog_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    regime: int
    def __init__(self, state: _Optional[_Union[NodeState, str]] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., blocks: _Optional[_Union[BlockCounts, _Mapping]] = ..., room: _Optional[_Union[Room, _Mapping]] = ..., computed_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., busy_s: _Optional[float] = ..., idle_s: _Optional[float] = ..., hit_tokens: _Optional[int] = ..., host_hit_tokens: _Optional[int] = ..., host_blocks: _Optional[_Union[BlockCounts, _Mapping]] = ..., backlog_tokens: _Optional[int] = ..., drafted_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ..., regime: _Optional[int] = ...) -> None: ...

class BlockCounts(_message.Message):
    __slots__ = ("total", "free", "cached", "held", "quarantined")
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    QUARANTINED_FIELD_NUMBER: _ClassVar[int]
    total: int
    free: int
    cached: int
    held: int
    quarantined: int
    def __init__(self, total: _Optional[int] = ..., free: _Optional[int] = ..., cached: _Optional[int] = ..., held: _Optional[int] = ..., quarantined: _Optional[int] = ...) -> None: ...

class Room(_message.Message):
    __slots__ = ("sequences", "blocks")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    sequences: int
    blocks: int
    def __init__(self, sequences: _Optional[int] = ..., blocks: _Optional[int] = ...) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("checkpoint", "layout", "protocol", "weights")
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    checkpoint: str
    layout: KVLayout
    protocol: int
    weights: str
    def __init__(self, checkpoint: _Optional[str] = ..., layout: _Optional[_Union[KVLayout, _Mapping]] = ..., protocol: _Optional[int] = ..., weights: _Optional[str] = ...) -> None: ...

class KVLayout(_message.Message):
    __slots__ = ("layers", "kv_heads", "head_dim", "block_size", "dtype", "element_bytes", "is_latent")
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_LATENT_FIELD_NUMBER: _ClassVar[int]
    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: str
    element_bytes: int
    is_latent: bool
    def __init__(self, layers: _Optional[int] = ..., kv_heads: _Optional[int] = ..., head_dim: _Optional[int] = ..., block_size: _Optional[int] = ..., dtype: _Optional[str] = ..., element_bytes: _Optional[int] = ..., is_latent: _Optional[bool] = ...) -> None: ...

class PoolHandle(_message.Message):
    __slots__ = ("epoch", "spec", "addresses")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    spec: PoolSpec
    addresses: _containers.RepeatedCompositeFieldContainer[PoolAddress]
    def __init__(self, epoch: _Optional[int] = ..., spec: _Optional[_Union[PoolSpec, _Mapping]] = ..., addresses: _Optional[_Iterable[_Union[PoolAddress, _Mapping]]] = ...) -> None: ...

class PoolAddress(_message.Message):
    __slots__ = ("transport", "data", "can_cut_off")
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CAN_CUT_OFF_FIELD_NUMBER: _ClassVar[int]
    transport: str
    data: bytes
    can_cut_off: bool
    def __init__(self, transport: _Optional[str] = ..., data: _Optional[bytes] = ..., can_cut_off: _Optional[bool] = ...) -> None: ...

class PoolSpec(_message.Message):
    __slots__ = ("num_blocks", "planes")
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PLANES_FIELD_NUMBER: _ClassVar[int]
    num_blocks: int
    planes: _containers.RepeatedCompositeFieldContainer[Plane]
    def __init__(self, num_blocks: _Optional[int] = ..., planes: _Optional[_Iterable[_Union[Plane, _Mapping]]] = ...) -> None: ...

class Plane(_message.Message):
    __slots__ = ("layer", "first_head", "heads", "head_bytes")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    FIRST_HEAD_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    HEAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    layer: int
    first_head: int
    heads: int
    head_bytes: int
    def __init__(self, layer: _Optional[int] = ..., first_head: _Optional[int] = ..., heads: _Optional[int] = ..., head_bytes: _Optional[int] = ...) -> None: ...

class TransferReport(_message.Message):
    __slots__ = ("transport", "sent_tokens", "sent_bytes", "layers")
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    SENT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    transport: str
    sent_tokens: int
    sent_bytes: int
    layers: _containers.RepeatedCompositeFieldContainer[LayerTiming]
    def __init__(self, transport: _Optional[str] = ..., sent_tokens: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., layers: _Optional[_Iterable[_Union[LayerTiming, _Mapping]]] = ...) -> None: ...

class LayerTiming(_message.Message):
    __slots__ = ("computed_ms", "sent_ms")
    COMPUTED_MS_FIELD_NUMBER: _ClassVar[int]
    SENT_MS_FIELD_NUMBER: _ClassVar[int]
    computed_ms: float
    sent_ms: float
    def __init__(self, computed_ms: _Optional[float] = ..., sent_ms: _Optional[float] = ...) -> None: ...
