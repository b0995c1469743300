"""What a rank is made of, as its loop sees it."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from baton.core.desired_state import DesiredState, WorkerState
from baton.core.errors import BatonError
from baton.core.kv_transfer import KVTransfer, PoolHandle, TransferEvent
from baton.core.weight_updates import NO_RESULT, TaskResult, WeightUpdateRequest
from baton.engine.step import LayerHook, Runner
from baton.multimodal.idefics3 import Idefics3Processor

log = logging.getLogger(__name__)

Tell = Callable[[TransferEvent], None]


class Messager(Protocol):
    def allow(self, grant: int, blocks: Sequence[int]) -> None: ...
    def forbid(self, grant: int) -> None: ...
    def open(self, peer: str, pool: PoolHandle, tell: Tell) -> None: ...
    def close(self, peer: str) -> None: ...
    def send_blocks(self, transfers: Sequence[KVTransfer]) -> LayerHook | None: ...


class OwnMessager(Messager, Protocol):
    handle: PoolHandle

    def probe_checksum(self) -> int: ...


class Worker(Protocol):
    """All that holds a rank's memory. Sleep takes its runner and its messager away."""

    processor: Idefics3Processor | None

    @property
    def runner(self) -> Runner: ...
    @property
    def messager(self) -> OwnMessager: ...
    @property
    def condition(self) -> WorkerState: ...
    def run_task(self, task: DesiredState | WeightUpdateRequest) -> TaskResult: ...


class WorkerReply(NamedTuple):
    condition: WorkerState
    result: TaskResult = NO_RESULT
    error: str | None = None


def attempt(worker: Worker, task: DesiredState | WeightUpdateRequest) -> WorkerReply:
    try:
        result = worker.run_task(task)
    except Exception as error:  # the node stays up, and takes no work if it is not whole
        is_foreseen = isinstance(error, BatonError)
        log.warning("%s failed: %s", type(task).__name__, error, exc_info=not is_foreseen)
        return WorkerReply(worker.condition, error=str(error) or type(error).__name__)
    return WorkerReply(worker.condition, result)
