"""The interface through which the scheduler asks how large a chunk of a prompt may be."""

from collections.abc import Iterable

from baton.core.engine_stats import EngineStats
from baton.engine.sequence import Sequence
from baton.engine.step import Span, Step, StepTiming

ScheduledSpans = list[tuple[Sequence, Span]]


class ChunkPolicy:
    """Sizes the chunks of chunked prefill. This base class lets them fill the token budget."""

    def chunk_size(
        self, start: int, max_size: int, scheduled: ScheduledSpans, running: Iterable[Sequence]
    ) -> int:
        """Returns how many of `max_size` tokens from `start` to add to a step. 0 closes the step.

        `scheduled` is what the step has so far, decodes first. Each step has a new list.
        """
        return max_size

    def observe(self, step: Step, timing: StepTiming) -> None:
        """Learns from a finished step."""

    def add_stats(self, stats: EngineStats) -> None:
        """Fills in its fields. The scheduler has filled in its own."""
