"""A step as plain data, and what a scheduler expects of whatever runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from baton.core.request import PromptOutput, Request, Token

SHORT_SPAN = 16  # up to this many tokens, attention is bound by reading the KV


class Span(NamedTuple):
    """One sequence's share of a step."""

    row: int
    start: int  # position of its first token
    size: int
    token_ids: list[int]  # empty if its one token is the row's last sampled, or the runner's guess
    first_new_block: int  # where `new_blocks` go in the row's block table
    new_blocks: list[int]
    samples: bool  # whether it reaches the end of what is known
    is_draft: bool = False  # its one token is a guess at what the span before it samples
    continues: bool = False  # the token before it was computed in this row, and not taken up

    @property
    def awaits_guess(self) -> bool:
        return self.is_draft and not self.token_ids


class NewSequence(NamedTuple):
    """A sequence takes over a row."""

    row: int
    request: Request  # as it was added; spans bring the tokens since


class Tile(NamedTuple):
    """A square of a picture, and the positions whose input embeddings it gives."""

    name: bytes  # the same for the same tile, in any request
    pixels: bytes
    start: int
    end: int


class EncoderInput(NamedTuple):
    """A tile of which the row's span holds some tokens."""

    row: int
    tile: Tile


class StepShape(NamedTuple):
    """All that a step's kernel launches depend on. A CUDA graph has one that many steps fit."""

    tokens: int
    spans: int
    max_short_spans: int  # spans of up to SHORT_SPAN tokens
    short_span_len: int  # 1 if all those have one token, or else SHORT_SPAN
    chunks: tuple[tuple[int, int], ...] | None  # (size, length) of the other spans; None for any

    @property
    def is_all_singles(self) -> bool:
        return self.short_span_len == 1 and self.chunks == ()


@dataclass(frozen=True, slots=True)
class Step:
    new_sequences: tuple[NewSequence, ...]
    spans: tuple[Span, ...]  # the short ones first
    copies: tuple[tuple[int, int], ...] = ()  # (source, target) blocks, before the model runs
    awaits_swap: bool = False  # it may touch blocks of the swaps that were started before it
    encoder_inputs: tuple[EncoderInput, ...] = ()

    @property
    def begins_out_of_order(self) -> bool:
        """Whether it touches the KV of later layers before that of the first."""
        return bool(self.copies) or any(span.awaits_guess for span in self.spans)

    def shape(self) -> StepShape:
        sizes = [span.size for span in self.spans]
        short = [size for size in sizes if size <= SHORT_SPAN]
        chunks = tuple((span.size, span.start + span.size) for span in self.spans[len(short) :])
        short_span_len = 1 if sum(short) == len(short) else SHORT_SPAN
        return StepShape(sum(sizes), len(sizes), len(short), short_span_len, chunks)


class Swap(NamedTuple):
    """Copies between the pool's blocks and the host tier's slots. The saves come first."""

    saves: list[tuple[int, int]]  # (block, slot)
    loads: list[tuple[int, int]]  # (slot, block)


class StepResult(NamedTuple):
    """All by the places of the step's spans."""

    tokens: list[tuple[Token, ...]]  # zero or more for each
    readings: Mapping[int, PromptOutput] = {}
    failures: Mapping[int, str] = {}
    guesses: Mapping[int, int] = {}  # the tokens of the drafts that came without one
    # Those with NaN or infinity in their logits or their reading. Their tokens mean nothing.
    non_finite: frozenset[int] = frozenset()
    # Those whose rules were not ready, or that follow such a span. They have no token.
    deferred: frozenset[int] = frozenset()


class StepTiming(NamedTuple):
    """On the device's clock."""

    idle_s: float = 0.0  # since the step before it ended
    busy_s: float = 0.0


class LaunchedStep(Protocol):
    """A step that the device may still be working on. Both methods wait for it."""

    def result(self) -> StepResult: ...

    def timing(self) -> StepTiming: ...


class LayerHook(Protocol):
    """Watches one step go through the model. Called on the thread that launches it."""

    def started(self) -> None: ...

    def written(self, layer: int) -> None:
        """The work that writes this layer's KV has been done, or queued on the device."""


class Runner(Protocol):
    def prepare(self, request: Request) -> None:
        """Does, on any thread, what would hold up the request's first step and its neighbours."""

    def swap(self, swap: Swap) -> Callable[[], None]:
        """Starts it, on the thread that launches steps. Returns what waits for it."""

    def launch(self, step: Step, hook: LayerHook | None = None) -> LaunchedStep:
        """Starts a step after those launched before it."""
