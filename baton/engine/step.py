"""A step as plain data, and what a scheduler expects of whatever runs it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from baton.core.request import SamplingParams, Token


class Span(NamedTuple):
    """One sequence's share of a step."""

    row: int
    start: int  # position of its first token
    size: int
    token_ids: list[int]  # empty if its one token is the one last sampled for this row
    first_new_block: int  # where `new_blocks` go in the row's block table
    new_blocks: list[int]
    samples: bool  # whether it reaches the end of what is known


class Join(NamedTuple):
    """A sequence takes over a row."""

    row: int
    params: SamplingParams


class StepShape(NamedTuple):
    """All that a step's kernel launches depend on. A CUDA graph has one that many steps fit."""

    tokens: int
    spans: int
    most_singles: int  # spans of one token
    chunks: tuple[tuple[int, int], ...] | None  # (size, length) of the other spans; None for any


@dataclass(frozen=True, slots=True)
class Step:
    joins: tuple[Join, ...]
    spans: tuple[Span, ...]  # those of one token first

    def shape(self) -> StepShape:
        spans = self.spans
        chunks = tuple((span.size, span.start + span.size) for span in spans if span.size > 1)
        singles = len(spans) - len(chunks)
        return StepShape(singles + sum(size for size, _ in chunks), len(spans), singles, chunks)


StepResult = list[tuple[Token, ...]]
"""Zero or more tokens for each span."""


class StepTiming(NamedTuple):
    """On the device's clock."""

    idle_s: float = 0.0  # since the step before it ended
    busy_s: float = 0.0


class Launched(Protocol):
    """A step that the device may still be working on. Both methods wait for it."""

    def result(self) -> StepResult: ...

    def timing(self) -> StepTiming: ...


class LayerHook(Protocol):
    """Watches one step go through the model. Called on the thread that launches it."""

    def started(self) -> None: ...

    def written(self, layer: int) -> None:
        """The work that writes this layer's KV has been done, or queued on the device."""


class Runner(Protocol):
    def launch(self, step: Step, hook: LayerHook | None = None) -> Launched:
        """Starts a step after those launched before it."""
