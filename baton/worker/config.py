"""The settings that a worker is built from."""

from dataclasses import dataclass
from pathlib import Path

from baton.checkpoint.config import ModelConfig
from baton.core.addresses import Endpoint
from baton.core.settings import EngineSettings, LoadFormat, TransferSettings


@dataclass(frozen=True)
class WorkerConfig:
    """What one rank needs in order to load its model, size its pool and start its transports."""

    model: ModelConfig
    load_format: LoadFormat
    engine: EngineSettings  # with no `auto` left in it
    transfer: TransferSettings
    budget_bytes: int  # the memory that this rank may use
    endpoint: Endpoint  # the host to listen on, and the one that peers connect to
    token: str  # of the cluster
    folder: Path  # private to the node; it holds a host pool's file where there is no memfd
