"""What a router asks of a node to get weights into it. Each is answered by a `Done`."""

from dataclasses import dataclass
from enum import StrEnum

from baton.core.desired_state import WeightsInfo


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str


class WeightTransportKind(StrEnum):
    SHM = "shm"
    IPC = "ipc"
    GLOO = "gloo"
    NCCL = "nccl"


@dataclass(frozen=True, slots=True)
class WeightTransportSpec:
    """How a rank reaches the bucket that a trainer fills again and again."""

    kind: WeightTransportKind
    address: str
    size_bytes: int
    rank: int = 0  # in a broadcast, where the trainer has 0
    world_size: int = 0


@dataclass(frozen=True, slots=True)
class TensorSlice:
    """Whole rows of a tensor, somewhere in the bucket."""

    name: str
    first_row: int
    rows: int
    offset: int


@dataclass(frozen=True, slots=True)
class ValidateCheckpoint:
    number: int
    folder: str


@dataclass(frozen=True, slots=True)
class LoadWeights:
    number: int
    weights: WeightsInfo
    lender: str | None = None


@dataclass(frozen=True, slots=True)
class ServeWeights:
    number: int
    weights_id: str


@dataclass(frozen=True, slots=True)
class BeginUpdate:
    number: int
    tensors: tuple[TensorSpec, ...]
    conduit: WeightTransportSpec


@dataclass(frozen=True, slots=True)
class UpdateBucket:
    number: int
    weights: WeightsInfo
    slices: tuple[TensorSlice, ...]
    size_bytes: int


@dataclass(frozen=True, slots=True)
class EndUpdate:
    number: int


WeightUpdateRequest = (
    ValidateCheckpoint | LoadWeights | ServeWeights | BeginUpdate | UpdateBucket | EndUpdate
)
