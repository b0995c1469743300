"""The interface through which the scheduler asks which sequences may share a step."""

from collections.abc import Iterable

from baton.core.engine_stats import EngineStats
from baton.engine.sequence import Sequence
from baton.engine.step import Step

# The sequences that could run, oldest first, each with the number of tokens that it lacks.
ReadySequences = list[tuple[Sequence, int]]


class StepGate:
    """Shares out a resource that sequences need for one step at a time.

    A sequence holds nothing of it between steps, so it has nothing to give back when it ends or is
    preempted. This base class lets every sequence run.
    """

    def admit(self, ready: ReadySequences) -> ReadySequences:
        """Returns those of `ready` that may be in the next step, in order."""
        return ready

    def complete(self, step: Step, sequences: Iterable[Sequence]) -> Step:
        """Returns the step with what the runner must know. `sequences` are those of its spans."""
        return step

    def reset(self) -> None:
        """Forgets what it has told the runner, which may have been replaced."""

    def add_stats(self, stats: EngineStats) -> None:
        """Fills in its fields."""
