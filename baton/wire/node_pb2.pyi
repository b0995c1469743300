from baton.wire import control_pb2 as _control_pb2
from baton.wire import request_pb2 as _request_pb2
from baton.wire import state_pb2 as _state_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CommandType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COMMAND_TYPE_UNSPECIFIED: _ClassVar[CommandType]
    COMMAND_TYPE_RESET_CACHE: _ClassVar[CommandType]
    COMMAND_TYPE_DRAIN: _ClassVar[CommandType]
    COMMAND_TYPE_UNDRAIN: _ClassVar[CommandType]
    COMMAND_TYPE_LEAVE: _ClassVar[CommandType]
    COMMAND_TYPE_PING: _ClassVar[CommandType]
    COMMAND_TYPE_WAIT_CONVERGED: _ClassVar[CommandType]

class FailureCause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FAILURE_CAUSE_UNSPECIFIED: _ClassVar[FailureCause]
    FAILURE_CAUSE_REQUEST: _ClassVar[FailureCause]
    FAILURE_CAUSE_LOST_PREFILL: _ClassVar[FailureCause]
    FAILURE_CAUSE_DRAIN: _ClassVar[FailureCause]
    FAILURE_CAUSE_MODEL: _ClassVar[FailureCause]
COMMAND_TYPE_UNSPECIFIED: CommandType
COMMAND_TYPE_RESET_CACHE: CommandType
COMMAND_TYPE_DRAIN: CommandType
COMMAND_TYPE_UNDRAIN: CommandType
COMMAND_TYPE_LEAVE: CommandType
COMMAND_TYPE_PING: CommandType
COMMAND_TYPE_WAIT_CONVERGED: CommandType
FAILURE_CAUSE_UNSPECIFIED: FailureCause
FAILURE_CAUSE_REQUEST: FailureCause
FAILURE_CAUSE_LOST_PREFILL: FailureCause
FAILURE_CAUSE_DRAIN: FailureCause
FAILURE_CAUSE_MODEL: FailureCause

class Envelope(_message.Message):
    __slots__ = ("messages",)
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    def __init__(self, messages: _Optional[_Iterable[_Union[Message, _Mapping]]] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("subscribe", "add_peer", "submit", "abort", "command", "media_upload", "set_role", "queue_length", "node_info", "node_status", "accepted", "refused", "handed_off", "token_output", "ended", "token_batch", "attempt_prompt_output", "prefix_cache_hit", "call_reply", "kv_events", "media_request", "role_change", "register_pool", "grant", "revoke", "commit", "grant_drained", "transport_selected", "grant_abandoned", "grant_prompt_output", "probe_transfer", "probe_transfer_reply", "look_up_request", "look_up_reply", "desired_state", "abort_requests", "validate_checkpoint", "load_weights", "serve_weights", "begin_update", "update_bucket", "end_update")
    SUBSCRIBE_FIELD_NUMBER: _ClassVar[int]
    ADD_PEER_FIELD_NUMBER: _ClassVar[int]
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    MEDIA_UPLOAD_FIELD_NUMBER: _ClassVar[int]
    SET_ROLE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    NODE_INFO_FIELD_NUMBER: _ClassVar[int]
    NODE_STATUS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    HANDED_OFF_FIELD_NUMBER: _ClassVar[int]
    TOKEN_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BATCH_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_PROMPT_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_HIT_FIELD_NUMBER: _ClassVar[int]
    CALL_REPLY_FIELD_NUMBER: _ClassVar[int]
    KV_EVENTS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_REQUEST_FIELD_NUMBER: _ClassVar[int]
    ROLE_CHANGE_FIELD_NUMBER: _ClassVar[int]
    REGISTER_POOL_FIELD_NUMBER: _ClassVar[int]
    GRANT_FIELD_NUMBER: _ClassVar[int]
    REVOKE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    GRANT_DRAINED_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_SELECTED_FIELD_NUMBER: _ClassVar[int]
    GRANT_ABANDONED_FIELD_NUMBER: _ClassVar[int]
    GRANT_PROMPT_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    PROBE_TRANSFER_FIELD_NUMBER: _ClassVar[int]
    PROBE_TRANSFER_REPLY_FIELD_NUMBER: _ClassVar[int]
    LOOK_UP_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOOK_UP_REPLY_FIELD_NUMBER: _ClassVar[int]
    DESIRED_STATE_FIELD_NUMBER: _ClassVar[int]
    ABORT_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    VALIDATE_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    LOAD_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SERVE_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    BEGIN_UPDATE_FIELD_NUMBER: _ClassVar[int]
    UPDATE_BUCKET_FIELD_NUMBER: _ClassVar[int]
    END_UPDATE_FIELD_NUMBER: _ClassVar[int]
    subscribe: Subscribe
    add_peer: AddPeer
    submit: Submit
    abort: Abort
    command: Command
    media_upload: MediaUpload
    set_role: SetRole
    queue_length: QueueLength
    node_info: _state_pb2.NodeInfo
    node_status: _state_pb2.NodeStatus
    accepted: Accepted
    refused: Refused
    handed_off: HandedOff
    token_output: TokenOutput
    ended: Ended
    token_batch: TokenBatch
    attempt_prompt_output: AttemptPromptOutput
    prefix_cache_hit: PrefixCacheHit
    call_reply: CallReply
    kv_events: KVEvents
    media_request: MediaRequest
    role_change: _state_pb2.RoleChange
    register_pool: RegisterPool
    grant: Grant
    revoke: Revoke
    commit: Commit
    grant_drained: GrantDrained
    transport_selected: TransportSelected
    grant_abandoned: GrantAbandoned
    grant_prompt_output: GrantPromptOutput
    probe_transfer: ProbeTransfer
    probe_transfer_reply: ProbeTransferReply
    look_up_request: LookUpRequest
    look_up_reply: LookUpReply
    desired_state: _control_pb2.DesiredState
    abort_requests: _control_pb2.AbortRequests
    validate_checkpoint: _control_pb2.ValidateCheckpoint
    load_weights: _control_pb2.LoadWeights
    serve_weights: _control_pb2.ServeWeights
    begin_update: _control_pb2.BeginUpdate
    update_bucket: _control_pb2.UpdateBucket
    end_update: _control_pb2.EndUpdate
    def __init__(self, subscribe: _Optional[_Union[Subscribe, _Mapping]] = ..., add_peer: _Optional[_Union[AddPeer, _Mapping]] = ..., submit: _Optional[_Union[Submit, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ..., command: _Optional[_Union[Command, _Mapping]] = ..., media_upload: _Optional[_Union[MediaUpload, _Mapping]] = ..., set_role: _Optional[_Union[SetRole, _Mapping]] = ..., queue_length: _Optional[_Union[QueueLength, _Mapping]] = ..., node_info: _Optional[_Union[_state_pb2.NodeInfo, _Mapping]] = ..., node_status: _Optional[_Union[_state_pb2.NodeStatus, _Mapping]] = ..., accepted: _Optional[_Union[Accepted, _Mapping]] = ..., refused: _Optional[_Union[Refused, _Mapping]] = ..., handed_off: _Optional[_Union[HandedOff, _Mapping]] = ..., token_output: _Optional[_Union[TokenOutput, _Mapping]] = ..., ended: _Optional[_Union[Ended, _Mapping]] = ..., token_batch: _Optional[_Union[TokenBatch, _Mapping]] = ..., attempt_prompt_output: _Optional[_Union[AttemptPromptOutput, _Mapping]] = ..., prefix_cache_hit: _Optional[_Union[PrefixCacheHit, _Mapping]] = ..., call_reply: _Optional[_Union[CallReply, _Mapping]] = ..., kv_events: _Optional[_Union[KVEvents, _Mapping]] = ..., media_request: _Optional[_Union[MediaRequest, _Mapping]] = ..., role_change: _Optional[_Union[_state_pb2.RoleChange, _Mapping]] = ..., register_pool: _Optional[_Union[RegisterPool, _Mapping]] = ..., grant: _Optional[_Union[Grant, _Mapping]] = ..., revoke: _Optional[_Union[Revoke, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., grant_drained: _Optional[_Union[GrantDrained, _Mapping]] = ..., transport_selected: _Optional[_Union[TransportSelected, _Mapping]] = ..., grant_abandoned: _Optional[_Union[GrantAbandoned, _Mapping]] = ..., grant_prompt_output: _Optional[_Union[GrantPromptOutput, _Mapping]] = ..., probe_transfer: _Optional[_Union[ProbeTransfer, _Mapping]] = ..., probe_transfer_reply: _Optional[_Union[ProbeTransferReply, _Mapping]] = ..., look_up_request: _Optional[_Union[LookUpRequest, _Mapping]] = ..., look_up_reply: _Optional[_Union[LookUpReply, _Mapping]] = ..., desired_state: _Optional[_Union[_control_pb2.DesiredState, _Mapping]] = ..., abort_requests: _Optional[_Union[_control_pb2.AbortRequests, _Mapping]] = ..., validate_checkpoint: _Optional[_Union[_control_pb2.ValidateCheckpoint, _Mapping]] = ..., load_weights: _Optional[_Union[_control_pb2.LoadWeights, _Mapping]] = ..., serve_weights: _Optional[_Union[_control_pb2.ServeWeights, _Mapping]] = ..., begin_update: _Optional[_Union[_control_pb2.BeginUpdate, _Mapping]] = ..., update_bucket: _Optional[_Union[_control_pb2.UpdateBucket, _Mapping]] = ..., end_update: _Optional[_Union[_control_pb2.EndUpdate, _Mapping]] = ...) -> None: ...

class LookUpRequest(_message.Message):
    __slots__ = ("request_id",)
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    def __init__(self, request_id: _Optional[str] = ...) -> None: ...

class LookUpReply(_message.Message):
    __slots__ = ("record",)
    RECORD_FIELD_NUMBER: _ClassVar[int]
    record: str
    def __init__(self, record: _Optional[str] = ...) -> None: ...

class Subscribe(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AddPeer(_message.Message):
    __slots__ = ("node",)
    NODE_FIELD_NUMBER: _ClassVar[int]
    node: _state_pb2.NodeInfo
    def __init__(self, node: _Optional[_Union[_state_pb2.NodeInfo, _Mapping]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("attempt", "request", "prefill_incarnation", "isolate", "weights_id")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    PREFILL_INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ISOLATE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    request: _request_pb2.Request
    prefill_incarnation: str
    isolate: bool
    weights_id: str
    def __init__(self, attempt: _Optional[int] = ..., request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., prefill_incarnation: _Optional[str] = ..., isolate: _Optional[bool] = ..., weights_id: _Optional[str] = ...) -> None: ...

class Abort(_message.Message):
    __slots__ = ("attempt", "choice")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    choice: int
    def __init__(self, attempt: _Optional[int] = ..., choice: _Optional[int] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("number", "command_type", "timeout_s")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    COMMAND_TYPE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    number: int
    command_type: CommandType
    timeout_s: float
    def __init__(self, number: _Optional[int] = ..., command_type: _Optional[_Union[CommandType, str]] = ..., timeout_s: _Optional[float] = ...) -> None: ...

class SetRole(_message.Message):
    __slots__ = ("number", "change", "grace_s")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    GRACE_S_FIELD_NUMBER: _ClassVar[int]
    number: int
    change: _state_pb2.RoleChange
    grace_s: float
    def __init__(self, number: _Optional[int] = ..., change: _Optional[_Union[_state_pb2.RoleChange, _Mapping]] = ..., grace_s: _Optional[float] = ...) -> None: ...

class QueueLength(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: int
    def __init__(self, requests: _Optional[int] = ...) -> None: ...

class CallReply(_message.Message):
    __slots__ = ("number", "error", "result")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    number: int
    error: str
    result: _control_pb2.TaskResult
    def __init__(self, number: _Optional[int] = ..., error: _Optional[str] = ..., result: _Optional[_Union[_control_pb2.TaskResult, _Mapping]] = ...) -> None: ...

class KVEvents(_message.Message):
    __slots__ = ("added", "removed")
    ADDED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    added: _containers.RepeatedScalarFieldContainer[int]
    removed: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, added: _Optional[_Iterable[int]] = ..., removed: _Optional[_Iterable[int]] = ...) -> None: ...

class MediaRequest(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    def __init__(self, digest: _Optional[bytes] = ...) -> None: ...

class MediaUpload(_message.Message):
    __slots__ = ("digest", "data")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    data: bytes
    def __init__(self, digest: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class PrefixCacheHit(_message.Message):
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

class TokenOutput(_message.Message):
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

class TokenBatch(_message.Message):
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

class AttemptPromptOutput(_message.Message):
    __slots__ = ("attempt", "output")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    output: _request_pb2.PromptOutput
    def __init__(self, attempt: _Optional[int] = ..., output: _Optional[_Union[_request_pb2.PromptOutput, _Mapping]] = ...) -> None: ...

class Ended(_message.Message):
    __slots__ = ("attempt", "computed_prompt_tokens", "preemptions", "error", "cause")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    computed_prompt_tokens: int
    preemptions: int
    error: str
    cause: FailureCause
    def __init__(self, attempt: _Optional[int] = ..., computed_prompt_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., error: _Optional[str] = ..., cause: _Optional[_Union[FailureCause, str]] = ...) -> None: ...

class RegisterPool(_message.Message):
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

class GrantPromptOutput(_message.Message):
    __slots__ = ("id", "output")
    ID_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    id: GrantId
    output: _request_pb2.PromptOutput
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., output: _Optional[_Union[_request_pb2.PromptOutput, _Mapping]] = ...) -> None: ...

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

class GrantDrained(_message.Message):
    __slots__ = ("id", "reason", "cause")
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    id: GrantId
    reason: str
    cause: FailureCause
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., reason: _Optional[str] = ..., cause: _Optional[_Union[FailureCause, str]] = ...) -> None: ...

class TransportSelected(_message.Message):
    __slots__ = ("transport",)
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    transport: str
    def __init__(self, transport: _Optional[str] = ...) -> None: ...

class GrantAbandoned(_message.Message):
    __slots__ = ("id", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: GrantId
    reason: str
    def __init__(self, id: _Optional[_Union[GrantId, _Mapping]] = ..., reason: _Optional[str] = ...) -> None: ...

class ProbeTransfer(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ProbeTransferReply(_message.Message):
    __slots__ = ("pool", "probe_crc32")
    POOL_FIELD_NUMBER: _ClassVar[int]
    PROBE_CRC32_FIELD_NUMBER: _ClassVar[int]
    pool: _state_pb2.PoolHandle
    probe_crc32: int
    def __init__(self, pool: _Optional[_Union[_state_pb2.PoolHandle, _Mapping]] = ..., probe_crc32: _Optional[int] = ...) -> None: ...
