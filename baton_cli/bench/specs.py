"""What the benchmarks exchange with the processes in `entrypoints/`."""

from dataclasses import dataclass
from pathlib import Path

from baton.checkpoint.config import ModelConfig
from baton.core.pool_spec import PoolSpec
from baton.core.settings import Device, DType, EngineSettings, TransferSettings
from baton.wire.credentials import Credentials

FAKE_MODEL_NAME = "fake-not-a-model"


@dataclass(frozen=True)
class FakeNodeSpec:
    """Starts a node without a model, which streams random tokens to a real router."""

    tokenizer_digest: str
    vocab_size: int
    step_s: float
    credentials: Credentials


@dataclass(frozen=True)
class BareAppSpec:
    """Starts an ASGI app that answers every request with the same events, one for each step."""

    events: list[str]
    step_s: float
    socket_descriptor: int


@dataclass(frozen=True)
class GenerateBatch:
    """Asks for the time of one call to transformers' `generate`."""

    dtype: DType
    prompts: list[list[int]]  # of equal length
    output_tokens: int


@dataclass(frozen=True)
class TrainerSpec:
    """Starts the mock trainer of `baton bench sleep`."""

    config: ModelConfig
    engine: EngineSettings
    rounds: int


@dataclass(frozen=True)
class SleepRound:
    """What the trainer measured in one round of sleep, wake and weight update."""

    awake_bytes: int  # this and the next include the nodes' CUDA contexts
    asleep_bytes: int
    sleep_s: float
    wake_s: float
    pause_s: float

    @property
    def returned_share(self) -> float | None:
        """The share of memory that sleep freed. None if other programs freed more meanwhile."""
        if min(self.awake_bytes, self.asleep_bytes) <= 0:
            return None
        return 1 - self.asleep_bytes / self.awake_bytes


@dataclass(frozen=True)
class TransferSenderSpec:
    """Starts the process that times the transfers of `baton bench transfer`."""

    device: Device
    transfer: TransferSettings
    size_mib: int | None


@dataclass(frozen=True)
class TransferReceiverSpec:
    """Starts the process whose pool those transfers write to."""

    sender: TransferSenderSpec
    pool: PoolSpec
    size_bytes: int  # of one transfer
    token: str
    folder: Path


@dataclass(frozen=True)
class TransferRate:
    """One transport's rate on scattered blocks, and that of a bare copy over the same link."""

    transport: str
    block_bytes: int
    size_bytes: int
    gb_per_s: float
    bare_gb_per_s: float
    share: float
