from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ConduitKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CONDUIT_KIND_UNSPECIFIED: _ClassVar[ConduitKind]
    CONDUIT_KIND_SHM: _ClassVar[ConduitKind]
    CONDUIT_KIND_IPC: _ClassVar[ConduitKind]
    CONDUIT_KIND_GLOO: _ClassVar[ConduitKind]
    CONDUIT_KIND_NCCL: _ClassVar[ConduitKind]
CONDUIT_KIND_UNSPECIFIED: ConduitKind
CONDUIT_KIND_SHM: ConduitKind
CONDUIT_KIND_IPC: ConduitKind
CONDUIT_KIND_GLOO: ConduitKind
CONDUIT_KIND_NCCL: ConduitKind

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
