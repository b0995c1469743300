"""What the benchmarks exchange with their child processes."""

from dataclasses import dataclass
from pathlib import Path

from baton.checkpoint.config import ModelConfig
from baton.core.pool_spec import PoolSpec
from baton.core.settings import (
    Device,
    DType,
    EngineSettings,
    LoadFormat,
    TransferSettings,
)
from baton.wire.credentials import Credentials

STAND_IN = "stand-in-not-a-model"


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
class LatentRate:
    """One layer's decode attention."""

    heads: int
    spans: int
    length: int
    time_s: float
    floor_s: float  # to read its cache once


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
