"""What a parent and its child processes tell each other."""

from dataclasses import dataclass
from pathlib import Path

from baton.checkpoint.config import ModelConfig
from baton.core.node import NodeRole
from baton.core.settings import (
    Device,
    DType,
    EngineSettings,
    LoadFormat,
    RouterSettings,
    TransferProtocol,
)


@dataclass(frozen=True)
class ProbeSpec:
    config: ModelConfig
    engine: EngineSettings


@dataclass(frozen=True)
class Memory:
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class Survey:
    """What `auto` came to, and what there is to fit into what."""

    device: Device
    device_name: str
    dtype: DType
    transport: TransferProtocol
    weights_bytes: int
    memories: tuple[Memory, ...]  # one for each GPU, or the host's


@dataclass(frozen=True)
class NodeSpec:
    id: str
    role: NodeRole
    config: ModelConfig
    load_format: LoadFormat
    engine: EngineSettings  # with no `auto` left
    budget_bytes: int
    folder: Path  # private, and removed by whichever of its users is the last to go


@dataclass(frozen=True)
class FrontSpec:
    node: NodeSpec
    token: str


@dataclass(frozen=True)
class RankSpec:
    node: NodeSpec
    incarnation: str
    address: str
    front_pid: int


@dataclass(frozen=True)
class RouterSpec:
    model: str
    config: ModelConfig
    settings: RouterSettings
    socket_descriptor: int
    token: str


@dataclass(frozen=True)
class Costs:
    """The ceilings of a device, and the work that a model gives it."""

    read_bytes_per_s: float
    flops_per_s: float
    step_weight_bytes: int
    kv_bytes_per_token: int
    layer_flops_per_token: int
    head_flops: int
    attention_flops_per_pair: int  # of a query token and a key token
