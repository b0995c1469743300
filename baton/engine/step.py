"""A step as plain data, and what a scheduler expects of whatever runs it."""

from collections.abc import Callable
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


@dataclass(frozen=True, slots=True)
class Step:
    joins: tuple[Join, ...]
    spans: tuple[Span, ...]  # those of one token first


StepResult = list[tuple[Token, ...]]
"""Zero or more tokens for each span."""


class LayerHook(Protocol):
    """Watches one step go through the model. Called on the thread that launches it."""

    def started(self) -> None: ...

    def written(self, layer: int) -> None:
        """The work that writes this layer's KV has been done, or queued on the device."""


class Runner(Protocol):
    def launch(self, step: Step, hook: LayerHook | None = None) -> Callable[[], StepResult]:
        """Starts a step after those launched before it. The callable waits for its result."""
