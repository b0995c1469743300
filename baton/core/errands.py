"""What a router asks of a node to get weights into it. Each is answered by a `Done`."""

from dataclasses import dataclass
from enum import StrEnum

from baton.core.regime import Weights


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str


class ConduitKind(StrEnum):
    SHM = "shm"
    IPC = "ipc"
    GLOO = "gloo"
    NCCL = "nccl"


@dataclass(frozen=True, slots=True)
class Conduit:
    """How a rank reaches the bucket that a trainer fills again and again."""

    kind: ConduitKind
    address: str
    size_bytes: int
    rank: int = 0  # in a broadcast, where the trainer has 0
    world_size: int = 0


@dataclass(frozen=True, slots=True)
class Slice:
    """Whole rows of a tensor, somewhere in the bucket."""

    name: str
    first_row: int
    rows: int
    offset: int


@dataclass(frozen=True, slots=True)
class Inspect:
    number: int
    folder: str


@dataclass(frozen=True, slots=True)
class Fetch:
    number: int
    weights: Weights
    lender: str | None = None


@dataclass(frozen=True, slots=True)
class Lend:
    number: int
    weights_id: str


@dataclass(frozen=True, slots=True)
class Plug:
    number: int
    tensors: tuple[TensorSpec, ...]
    conduit: Conduit


@dataclass(frozen=True, slots=True)
class Pour:
    number: int
    weights: Weights
    slices: tuple[Slice, ...]
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Unplug:
    number: int


Errand = Inspect | Fetch | Lend | Plug | Pour | Unplug
