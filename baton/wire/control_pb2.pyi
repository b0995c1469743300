from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WeightTransportKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WEIGHT_TRANSPORT_KIND_UNSPECIFIED: _ClassVar[WeightTransportKind]
    WEIGHT_TRANSPORT_KIND_SHM: _ClassVar[WeightTransportKind]
    WEIGHT_TRANSPORT_KIND_IPC: _ClassVar[WeightTransportKind]
    WEIGHT_TRANSPORT_KIND_GLOO: _ClassVar[WeightTransportKind]
    WEIGHT_TRANSPORT_KIND_NCCL: _ClassVar[WeightTransportKind]
WEIGHT_TRANSPORT_KIND_UNSPECIFIED: WeightTransportKind
WEIGHT_TRANSPORT_KIND_SHM: WeightTransportKind
WEIGHT_TRANSPORT_KIND_IPC: WeightTransportKind
WEIGHT_TRANSPORT_KIND_GLOO: WeightTransportKind
WEIGHT_TRANSPORT_KIND_NCCL: WeightTransportKind

class DesiredState(_message.Message):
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
    weights: WeightsInfo
    def __init__(self, number: _Optional[int] = ..., paused: _Optional[bool] = ..., grace_s: _Optional[float] = ..., weights_asleep: _Optional[bool] = ..., pool_asleep: _Optional[bool] = ..., weights: _Optional[_Union[WeightsInfo, _Mapping]] = ...) -> None: ...

class WeightsInfo(_message.Message):
    __slots__ = ("id", "version", "folder", "digest")
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    id: str
    version: str
    folder: str
    digest: str
    def __init__(self, id: _Optional[str] = ..., version: _Optional[str] = ..., folder: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class AbortRequests(_message.Message):
    __slots__ = ("nonce", "request_ids", "only_started")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    ONLY_STARTED_FIELD_NUMBER: _ClassVar[int]
    nonce: str
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    only_started: bool
    def __init__(self, nonce: _Optional[str] = ..., request_ids: _Optional[_Iterable[str]] = ..., only_started: _Optional[bool] = ...) -> None: ...

class ValidateCheckpoint(_message.Message):
    __slots__ = ("number", "folder")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    number: int
    folder: str
    def __init__(self, number: _Optional[int] = ..., folder: _Optional[str] = ...) -> None: ...

class LoadWeights(_message.Message):
    __slots__ = ("number", "weights", "sources")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    number: int
    weights: WeightsInfo
    sources: _containers.RepeatedCompositeFieldContainer[WeightSource]
    def __init__(self, number: _Optional[int] = ..., weights: _Optional[_Union[WeightsInfo, _Mapping]] = ..., sources: _Optional[_Iterable[_Union[WeightSource, _Mapping]]] = ...) -> None: ...

class ServeWeights(_message.Message):
    __slots__ = ("number", "weights_id")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    number: int
    weights_id: str
    def __init__(self, number: _Optional[int] = ..., weights_id: _Optional[str] = ...) -> None: ...

class BeginUpdate(_message.Message):
    __slots__ = ("number", "tensors", "conduit")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    CONDUIT_FIELD_NUMBER: _ClassVar[int]
    number: int
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    conduit: WeightTransportSpec
    def __init__(self, number: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., conduit: _Optional[_Union[WeightTransportSpec, _Mapping]] = ...) -> None: ...

class UpdateBucket(_message.Message):
    __slots__ = ("number", "weights", "slices", "size_bytes")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    number: int
    weights: WeightsInfo
    slices: _containers.RepeatedCompositeFieldContainer[TensorSlice]
    size_bytes: int
    def __init__(self, number: _Optional[int] = ..., weights: _Optional[_Union[WeightsInfo, _Mapping]] = ..., slices: _Optional[_Iterable[_Union[TensorSlice, _Mapping]]] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class EndUpdate(_message.Message):
    __slots__ = ("number",)
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    number: int
    def __init__(self, number: _Optional[int] = ...) -> None: ...

class TaskResult(_message.Message):
    __slots__ = ("checkpoint_digest", "sources")
    CHECKPOINT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    checkpoint_digest: str
    sources: _containers.RepeatedCompositeFieldContainer[WeightSource]
    def __init__(self, checkpoint_digest: _Optional[str] = ..., sources: _Optional[_Iterable[_Union[WeightSource, _Mapping]]] = ...) -> None: ...

class WeightSource(_message.Message):
    __slots__ = ("host", "port", "nonce", "has_shared_head")
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    HAS_SHARED_HEAD_FIELD_NUMBER: _ClassVar[int]
    host: str
    port: int
    nonce: str
    has_shared_head: bool
    def __init__(self, host: _Optional[str] = ..., port: _Optional[int] = ..., nonce: _Optional[str] = ..., has_shared_head: _Optional[bool] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "shape", "dtype")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ...) -> None: ...

class WeightTransportSpec(_message.Message):
    __slots__ = ("kind", "address", "size_bytes", "rank", "world_size")
    KIND_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    kind: WeightTransportKind
    address: str
    size_bytes: int
    rank: int
    world_size: int
    def __init__(self, kind: _Optional[_Union[WeightTransportKind, str]] = ..., address: _Optional[str] = ..., size_bytes: _Optional[int] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ...) -> None: ...

class TensorSlice(_message.Message):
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
