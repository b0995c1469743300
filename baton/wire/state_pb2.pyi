from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class NodeRole(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NODE_ROLE_UNSPECIFIED: _ClassVar[NodeRole]
    NODE_ROLE_PREFILL: _ClassVar[NodeRole]
    NODE_ROLE_DECODE: _ClassVar[NodeRole]
    NODE_ROLE_MIXED: _ClassVar[NodeRole]

class RoleChangeState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLE_CHANGE_STATE_UNSPECIFIED: _ClassVar[RoleChangeState]
    ROLE_CHANGE_STATE_DRAINING: _ClassVar[RoleChangeState]
    ROLE_CHANGE_STATE_DONE: _ClassVar[RoleChangeState]
    ROLE_CHANGE_STATE_FAILED: _ClassVar[RoleChangeState]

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
NODE_ROLE_UNSPECIFIED: NodeRole
NODE_ROLE_PREFILL: NodeRole
NODE_ROLE_DECODE: NodeRole
NODE_ROLE_MIXED: NodeRole
ROLE_CHANGE_STATE_UNSPECIFIED: RoleChangeState
ROLE_CHANGE_STATE_DRAINING: RoleChangeState
ROLE_CHANGE_STATE_DONE: RoleChangeState
ROLE_CHANGE_STATE_FAILED: RoleChangeState
NODE_STATE_UNSPECIFIED: NodeState
NODE_STATE_READY: NodeState
NODE_STATE_STALLED: NodeState
NODE_STATE_DRAINING: NodeState
NODE_STATE_ISOLATED: NodeState
NODE_STATE_PAUSED: NodeState
NODE_STATE_ASLEEP: NodeState
NODE_STATE_STALE: NodeState

class NodeInfo(_message.Message):
    __slots__ = ("id", "incarnation", "role", "host", "address", "front_pid", "ranks", "fingerprint", "limits", "tokenizer", "caches_prefixes", "transports", "checkpoint", "started_unix_s")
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
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    STARTED_UNIX_S_FIELD_NUMBER: _ClassVar[int]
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
    transports: _containers.RepeatedScalarFieldContainer[str]
    checkpoint: Checkpoint
    started_unix_s: float
    def __init__(self, id: _Optional[str] = ..., incarnation: _Optional[str] = ..., role: _Optional[_Union[NodeRole, str]] = ..., host: _Optional[str] = ..., address: _Optional[str] = ..., front_pid: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[ProcessId, _Mapping]]] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., tokenizer: _Optional[str] = ..., caches_prefixes: _Optional[bool] = ..., transports: _Optional[_Iterable[str]] = ..., checkpoint: _Optional[_Union[Checkpoint, _Mapping]] = ..., started_unix_s: _Optional[float] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("weights_digest", "settings")
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    weights_digest: str
    settings: str
    def __init__(self, weights_digest: _Optional[str] = ..., settings: _Optional[str] = ...) -> None: ...

class RoleChange(_message.Message):
    __slots__ = ("nonce", "node_id", "source", "target", "reason", "ordered_unix_s", "state")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ORDERED_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    nonce: str
    node_id: str
    source: NodeRole
    target: NodeRole
    reason: str
    ordered_unix_s: float
    state: RoleChangeState
    def __init__(self, nonce: _Optional[str] = ..., node_id: _Optional[str] = ..., source: _Optional[_Union[NodeRole, str]] = ..., target: _Optional[_Union[NodeRole, str]] = ..., reason: _Optional[str] = ..., ordered_unix_s: _Optional[float] = ..., state: _Optional[_Union[RoleChangeState, str]] = ...) -> None: ...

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
    __slots__ = ("state", "running", "waiting", "blocks", "free_capacity", "computed_tokens", "preemptions", "busy_s", "idle_s", "hit_tokens", "host_hit_tokens", "host_blocks", "backlog_tokens", "drafted_tokens", "accepted_tokens", "applied_state_number", "steps", "working_s", "single_token_step_s", "started_sequences", "queued_in_routers", "prefill_headroom", "spare_blocks", "non_finite_sequences")
    STATE_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FREE_CAPACITY_FIELD_NUMBER: _ClassVar[int]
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
    APPLIED_STATE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    WORKING_S_FIELD_NUMBER: _ClassVar[int]
    SINGLE_TOKEN_STEP_S_FIELD_NUMBER: _ClassVar[int]
    STARTED_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    QUEUED_IN_ROUTERS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_HEADROOM_FIELD_NUMBER: _ClassVar[int]
    SPARE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    state: NodeState
    running: int
    waiting: int
    blocks: BlockCounts
    free_capacity: FreeCapacity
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
    applied_state_number: int
    steps: int
    working_s: float
    single_token_step_s: float
    started_sequences: int
    queued_in_routers: int
    prefill_headroom: PrefillHeadroom
    spare_blocks: int
    non_finite_sequences: int
    def __init__(self, state: _Optional[_Union[NodeState, str]] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., blocks: _Optional[_Union[BlockCounts, _Mapping]] = ..., free_capacity: _Optional[_Union[FreeCapacity, _Mapping]] = ..., computed_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., busy_s: _Optional[float] = ..., idle_s: _Optional[float] = ..., hit_tokens: _Optional[int] = ..., host_hit_tokens: _Optional[int] = ..., host_blocks: _Optional[_Union[BlockCounts, _Mapping]] = ..., backlog_tokens: _Optional[int] = ..., drafted_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ..., applied_state_number: _Optional[int] = ..., steps: _Optional[int] = ..., working_s: _Optional[float] = ..., single_token_step_s: _Optional[float] = ..., started_sequences: _Optional[int] = ..., queued_in_routers: _Optional[int] = ..., prefill_headroom: _Optional[_Union[PrefillHeadroom, _Mapping]] = ..., spare_blocks: _Optional[int] = ..., non_finite_sequences: _Optional[int] = ...) -> None: ...

class PrefillHeadroom(_message.Message):
    __slots__ = ("tokens", "pairs")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAIRS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    pairs: int
    def __init__(self, tokens: _Optional[int] = ..., pairs: _Optional[int] = ...) -> None: ...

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

class FreeCapacity(_message.Message):
    __slots__ = ("sequences", "blocks")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    sequences: int
    blocks: int
    def __init__(self, sequences: _Optional[int] = ..., blocks: _Optional[int] = ...) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("checkpoint", "layout", "protocol", "weights", "drafter")
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    checkpoint: str
    layout: KVLayout
    protocol: int
    weights: str
    drafter: str
    def __init__(self, checkpoint: _Optional[str] = ..., layout: _Optional[_Union[KVLayout, _Mapping]] = ..., protocol: _Optional[int] = ..., weights: _Optional[str] = ..., drafter: _Optional[str] = ...) -> None: ...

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
    __slots__ = ("num_blocks", "regions")
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    num_blocks: int
    regions: _containers.RepeatedCompositeFieldContainer[LayerRegion]
    def __init__(self, num_blocks: _Optional[int] = ..., regions: _Optional[_Iterable[_Union[LayerRegion, _Mapping]]] = ...) -> None: ...

class LayerRegion(_message.Message):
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
