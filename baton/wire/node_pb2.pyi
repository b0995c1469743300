from baton.wire import regime_pb2 as _regime_pb2
from baton.wire import request_pb2 as _request_pb2
from baton.wire import state_pb2 as _state_pb2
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

class Blame(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BLAME_UNSPECIFIED: _ClassVar[Blame]
    BLAME_REQUEST: _ClassVar[Blame]
    BLAME_LOST_PREFILL: _ClassVar[Blame]
    BLAME_DRAIN: _ClassVar[Blame]
    BLAME_MODEL: _ClassVar[Blame]
VERB_UNSPECIFIED: Verb
VERB_RESET_CACHE: Verb
VERB_DRAIN: Verb
VERB_UNDRAIN: Verb
VERB_LEAVE: Verb
VERB_PING: Verb
VERB_SETTLE: Verb
BLAME_UNSPECIFIED: Blame
BLAME_REQUEST: Blame
BLAME_LOST_PREFILL: Blame
BLAME_DRAIN: Blame
BLAME_MODEL: Blame

class Envelope(_message.Message):
    __slots__ = ("messages",)
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    def __init__(self, messages: _Optional[_Iterable[_Union[Message, _Mapping]]] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("subscribe", "introduce", "submit", "abort", "command", "upload", "reassign", "queued", "node_info", "node_status", "accepted", "refused", "handed_off", "output", "ended", "outputs", "prompt_read", "reused", "done", "cache_news", "want", "move", "offer", "grant", "revoke", "commit", "drained", "connected", "gave_up", "grant_read", "trial", "trial_result", "look_up", "found", "regime", "dismiss", "inspect", "fetch", "lend", "plug", "pour", "unplug")
    SUBSCRIBE_FIELD_NUMBER: _ClassVar[int]
    INTRODUCE_FIELD_NUMBER: _ClassVar[int]
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    REASSIGN_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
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
    MOVE_FIELD_NUMBER: _ClassVar[int]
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
    reassign: Reassign
    queued: Queued
    node_info: _state_pb2.NodeInfo
    node_status: _state_pb2.NodeStatus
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
    move: _state_pb2.Move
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
    regime: _regime_pb2.Regime
    dismiss: _regime_pb2.Dismiss
    inspect: _regime_pb2.Inspect
    fetch: _regime_pb2.Fetch
    lend: _regime_pb2.Lend
    plug: _regime_pb2.Plug
    pour: _regime_pb2.Pour
    unplug: _regime_pb2.Unplug
    def __init__(self, subscribe: _Optional[_Union[Subscribe, _Mapping]] = ..., introduce: _Optional[_Union[Introduce, _Mapping]] = ..., submit: _Optional[_Union[Submit, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ..., command: _Optional[_Union[Command, _Mapping]] = ..., upload: _Optional[_Union[Upload, _Mapping]] = ..., reassign: _Optional[_Union[Reassign, _Mapping]] = ..., queued: _Optional[_Union[Queued, _Mapping]] = ..., node_info: _Optional[_Union[_state_pb2.NodeInfo, _Mapping]] = ..., node_status: _Optional[_Union[_state_pb2.NodeStatus, _Mapping]] = ..., accepted: _Optional[_Union[Accepted, _Mapping]] = ..., refused: _Optional[_Union[Refused, _Mapping]] = ..., handed_off: _Optional[_Union[HandedOff, _Mapping]] = ..., output: _Optional[_Union[Output, _Mapping]] = ..., ended: _Optional[_Union[Ended, _Mapping]] = ..., outputs: _Optional[_Union[Outputs, _Mapping]] = ..., prompt_read: _Optional[_Union[PromptRead, _Mapping]] = ..., reused: _Optional[_Union[Reused, _Mapping]] = ..., done: _Optional[_Union[Done, _Mapping]] = ..., cache_news: _Optional[_Union[CacheNews, _Mapping]] = ..., want: _Optional[_Union[Want, _Mapping]] = ..., move: _Optional[_Union[_state_pb2.Move, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., grant: _Optional[_Union[Grant, _Mapping]] = ..., revoke: _Optional[_Union[Revoke, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., drained: _Optional[_Union[Drained, _Mapping]] = ..., connected: _Optional[_Union[Connected, _Mapping]] = ..., gave_up: _Optional[_Union[GaveUp, _Mapping]] = ..., grant_read: _Optional[_Union[GrantRead, _Mapping]] = ..., trial: _Optional[_Union[Trial, _Mapping]] = ..., trial_result: _Optional[_Union[TrialResult, _Mapping]] = ..., look_up: _Optional[_Union[LookUp, _Mapping]] = ..., found: _Optional[_Union[Found, _Mapping]] = ..., regime: _Optional[_Union[_regime_pb2.Regime, _Mapping]] = ..., dismiss: _Optional[_Union[_regime_pb2.Dismiss, _Mapping]] = ..., inspect: _Optional[_Union[_regime_pb2.Inspect, _Mapping]] = ..., fetch: _Optional[_Union[_regime_pb2.Fetch, _Mapping]] = ..., lend: _Optional[_Union[_regime_pb2.Lend, _Mapping]] = ..., plug: _Optional[_Union[_regime_pb2.Plug, _Mapping]] = ..., pour: _Optional[_Union[_regime_pb2.Pour, _Mapping]] = ..., unplug: _Optional[_Union[_regime_pb2.Unplug, _Mapping]] = ...) -> None: ...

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
    node: _state_pb2.NodeInfo
    def __init__(self, node: _Optional[_Union[_state_pb2.NodeInfo, _Mapping]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("attempt", "request", "prefill_incarnation", "alone", "weights_id")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    PREFILL_INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    request: _request_pb2.Request
    prefill_incarnation: str
    alone: bool
    weights_id: str
    def __init__(self, attempt: _Optional[int] = ..., request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., prefill_incarnation: _Optional[str] = ..., alone: _Optional[bool] = ..., weights_id: _Optional[str] = ...) -> None: ...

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

class Reassign(_message.Message):
    __slots__ = ("number", "move", "grace_s")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    GRACE_S_FIELD_NUMBER: _ClassVar[int]
    number: int
    move: _state_pb2.Move
    grace_s: float
    def __init__(self, number: _Optional[int] = ..., move: _Optional[_Union[_state_pb2.Move, _Mapping]] = ..., grace_s: _Optional[float] = ...) -> None: ...

class Queued(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: int
    def __init__(self, requests: _Optional[int] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ("number", "error", "answer")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    number: int
    error: str
    answer: str
    def __init__(self, number: _Optional[int] = ..., error: _Optional[str] = ..., answer: _Optional[str] = ...) -> None: ...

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
    transfer: _state_pb2.TransferReport
    def __init__(self, attempt: _Optional[int] = ..., transfer: _Optional[_Union[_state_pb2.TransferReport, _Mapping]] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("attempt", "position", "token", "finish_reason", "choice")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    position: int
    token: _request_pb2.Token
    finish_reason: _request_pb2.FinishReason
    choice: int
    def __init__(self, attempt: _Optional[int] = ..., position: _Optional[int] = ..., token: _Optional[_Union[_request_pb2.Token, _Mapping]] = ..., finish_reason: _Optional[_Union[_request_pb2.FinishReason, str]] = ..., choice: _Optional[int] = ...) -> None: ...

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
    reading: _request_pb2.Reading
    def __init__(self, attempt: _Optional[int] = ..., reading: _Optional[_Union[_request_pb2.Reading, _Mapping]] = ...) -> None: ...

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
    pool: _containers.RepeatedCompositeFieldContainer[_state_pb2.PoolHandle]
    def __init__(self, pool: _Optional[_Iterable[_Union[_state_pb2.PoolHandle, _Mapping]]] = ...) -> None: ...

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
    fingerprint: _state_pb2.Fingerprint
    request: _request_pb2.Request
    blocks: _containers.RepeatedScalarFieldContainer[int]
    first_block: int
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., prefill_incarnation: _Optional[str] = ..., pool_epoch: _Optional[int] = ..., fingerprint: _Optional[_Union[_state_pb2.Fingerprint, _Mapping]] = ..., request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., blocks: _Optional[_Iterable[int]] = ..., first_block: _Optional[int] = ...) -> None: ...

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
    reading: _request_pb2.Reading
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., reading: _Optional[_Union[_request_pb2.Reading, _Mapping]] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("id", "first_tokens", "transfer", "cached_tokens")
    ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: GrantId
    first_tokens: _containers.RepeatedCompositeFieldContainer[_request_pb2.Token]
    transfer: _state_pb2.TransferReport
    cached_tokens: int
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., first_tokens: _Optional[_Iterable[_Union[_request_pb2.Token, _Mapping]]] = ..., transfer: _Optional[_Union[_state_pb2.TransferReport, _Mapping]] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class Drained(_message.Message):
    __slots__ = ("id", "reason", "blame")
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    BLAME_FIELD_NUMBER: _ClassVar[int]
    id: GrantId
    reason: str
    blame: Blame
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., reason: _Optional[str] = ..., blame: _Optional[_Union[Blame, str]] = ...) -> None: ...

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
    pool: _state_pb2.PoolHandle
    spare_crc32: int
    def __init__(self, pool: _Optional[_Union[_state_pb2.PoolHandle, _Mapping]] = ..., spare_crc32: _Optional[int] = ...) -> None: ...
