"""What a parent and its child processes tell each other."""

from dataclasses import dataclass, field
from pathlib import Path

from baton.checkpoint.config import ModelConfig
from baton.core.addresses import Endpoint
from baton.core.node import NodeRole, ProcessId
from baton.core.pool_spec import PoolSpec
from baton.core.settings import (
    Device,
    DType,
    EngineSettings,
    LoadFormat,
    RouterSettings,
    TransferProtocol,
    TransferSettings,
)
from baton.wire.credentials import Credentials

STAND_IN = "stand-in-not-a-model"


@dataclass(frozen=True)
class ProbeSpec:
    config: ModelConfig
    engine: EngineSettings
    transfer: TransferSettings
    sizes: tuple[int, ...] = ()  # of the nodes that have several ranks


@dataclass(frozen=True)
class DeviceMemory:
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class DeviceInfo:
    """What `auto` came to, and what there is to fit into what."""

    device: Device
    device_name: str
    dtype: DType
    transports: tuple[TransferProtocol, ...]  # the best first
    weights_bytes: int
    memories: tuple[DeviceMemory, ...]  # one for each GPU, or the host's
    block_bytes: int
    has_fp8: bool
    shard_bytes: dict[int, int] = field(default_factory=dict)  # by the size of a node
    without_peer_access: tuple[tuple[int, int], ...] = ()  # a card, and one it cannot write to

    def rank_weights_bytes(self, size: int) -> int:
        return self.shard_bytes[size] if size > 1 else self.weights_bytes


@dataclass(frozen=True)
class NodeSpec:
    id: str
    role: NodeRole
    config: ModelConfig
    load_format: LoadFormat
    engine: EngineSettings  # with the device and the dtype decided
    transfer: TransferSettings
    budget_bytes: int  # of each rank
    credentials: Credentials
    folder: Path  # private, and removed by whichever of its users is the last to go
    grace_s: float
    environments: tuple[dict[str, str], ...]  # one for each rank on this host
    endpoint: Endpoint = field(default_factory=Endpoint)
    master_addr: Endpoint | None = None  # where rank 0 waits for those on other hosts
    weights_digest: str | None = None  # of the files that it first started from, on a restart


@dataclass(frozen=True)
class NodeEvent:
    """From a front. With nothing in it, it says that the node is not frozen."""

    rank: ProcessId | None = None  # that it has started
    address: str | None = None  # at which it now serves
    weights_digest: str | None = None  # that its next start has to find


@dataclass(frozen=True)
class StandInSpec:
    tokenizer: str
    vocab_size: int
    step_s: float
    credentials: Credentials


@dataclass(frozen=True)
class BareAppSpec:
    chunks: tuple[str, ...]  # of every answer
    step_s: float
    socket_descriptor: int


@dataclass(frozen=True)
class RankSpec:
    node: NodeSpec
    rank: int
    # Only rank 0 has a front.
    incarnation: str = ""
    address: str = ""
    front_pid: int = 0


@dataclass(frozen=True)
class RouterSpec:
    model: str
    config: ModelConfig
    settings: RouterSettings
    socket_descriptor: int
    credentials: Credentials


@dataclass(frozen=True)
class Costs:
    """The ceilings of a device, and the work that a model gives it."""

    read_bytes_per_s: float
    flops_per_s: float  # sustained
    burst_flops_per_s: float  # before the chip meets its power limit
    layers: int
    step_weight_bytes: int  # that every step reads
    kv_bytes_per_token: int
    layer_flops_per_token: int
    head_flops: int
    attention_flops_per_pair: int  # of a query token and a key token
    expert_bytes: int = 0  # of all routed experts
    expert_share: float = 0.0  # of those, that one token reads
    fp8_flops_per_token: int = 0  # of `layer_flops_per_token`, those with e4m3 weights
    fp8_flops_per_s: float = 0.0  # sustained; 0 where they run at `flops_per_s`

    def weight_bytes(self, tokens: int) -> float:
        """What a step reads, if its tokens choose their experts evenly and independently."""
        return self.step_weight_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)


@dataclass(frozen=True)
class LatentRate:
    """One layer's decode attention."""

    heads: int
    spans: int
    length: int
    time_s: float
    floor_s: float  # to read its cache once


@dataclass(frozen=True)
class Hardware:
    device: Device
    device_name: str
    dtype: DType  # of the matrix products that were timed
    memory_bytes: int
    read_bytes_per_s: float
    flops_per_s: float


@dataclass(frozen=True)
class ShardsSpec:
    probe: ProbeSpec  # with the dtype and the token budget decided
    hardware: Hardware
    most_ranks: int


@dataclass(frozen=True)
class RankLoad:
    """What each rank of a node holds and does."""

    ranks: int
    costs: Costs
    weights_bytes: int
    blocks: int  # 0 if the node would not start
    state_bytes: int  # of one token's hidden state
    logits_bytes: int  # and of its logits


@dataclass(frozen=True)
class GenerateSpec:
    config: ModelConfig
    load_format: LoadFormat


@dataclass(frozen=True)
class GenerateTurn:
    dtype: DType
    prompts: list[list[int]]  # of one length
    output_tokens: int


@dataclass(frozen=True)
class TrainerSpec:
    url: str
    config: ModelConfig
    engine: EngineSettings
    rounds: int


@dataclass(frozen=True)
class SleepRound:
    awake_bytes: int  # both include the nodes' CUDA contexts
    asleep_bytes: int
    sleep_s: float
    wake_s: float
    pause_s: float

    @property
    def returned_share(self) -> float | None:
        """None if other programs freed more memory than the cluster holds."""
        if min(self.awake_bytes, self.asleep_bytes) <= 0:
            return None
        return 1 - self.asleep_bytes / self.awake_bytes


@dataclass(frozen=True)
class TransferBench:
    device: Device
    transfer: TransferSettings
    size_mib: int | None


@dataclass(frozen=True)
class SinkSpec:
    bench: TransferBench
    pool: PoolSpec
    bare_bytes: int
    token: str
    folder: Path


@dataclass(frozen=True)
class SinkAddress:
    offer: str  # an envelope, in hexadecimal
    bare_port: int


@dataclass(frozen=True)
class TransferRate:
    transport: str
    block_bytes: int
    size_bytes: int
    gb_per_s: float
    bare_gb_per_s: float

    @property
    def share(self) -> float:
        return self.gb_per_s / self.bare_gb_per_s
