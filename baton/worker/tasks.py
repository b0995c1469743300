"""What a worker is asked to do between steps, and what it replies."""

from typing import NamedTuple

from baton.core.adapters import AdapterTask
from baton.core.desired_state import DesiredState, WorkerState
from baton.core.weight_updates import NO_RESULT, TaskResult, WeightUpdateRequest

WorkerRequest = DesiredState | WeightUpdateRequest | AdapterTask


class WorkerReply(NamedTuple):
    """The outcome of a task, on one rank or on a whole node."""

    state: WorkerState  # after the task, even if it failed
    result: TaskResult = NO_RESULT
    error: str | None = None
