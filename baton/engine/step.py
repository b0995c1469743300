"""A step and its result as plain data, and the interface of the runner that executes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from baton.core.request import PromptOutput, Request, Token
from baton.kv_cache.tiers.base import Swap

# A span of up to this many tokens is bound by reading the KV, and takes the decode kernel.
SHORT_SPAN = 16


class Span(NamedTuple):
    """Consecutive tokens of one sequence that a step computes."""

    row: int  # the sequence's row in the runner's input batch
    start: int  # the position of its first token
    size: int
    # Empty if its one token is on the device: the row's last sampled token, or a proposer's draft.
    token_ids: list[int]
    first_new_block: int  # the index in the row's block table at which `new_blocks` go
    new_blocks: list[int]
    samples: bool  # it reaches the last known token, so the next token is sampled from it
    is_draft: bool = False  # its one token is a guess at what the span before it samples
    continues_row: bool = False  # this row computed the token before it, not a peer or a cache

    @property
    def needs_proposal(self) -> bool:
        """Whether it is a draft whose token the runner's proposer has to supply."""
        return self.is_draft and not self.token_ids


class NewSequence(NamedTuple):
    """Tells the runner that a row now belongs to this request."""

    row: int
    request: Request  # as it was added; spans bring the later tokens


class EncoderInput(NamedTuple):
    """An image tile whose embeddings replace those of a row's tokens from `start` to `end`."""

    row: int
    start: int
    end: int
    slot: int  # in the runner's encoder cache
    pixels: bytes | None  # to encode into the slot, or None if the slot has this tile already


class StepShape(NamedTuple):
    """All that a step's kernel launches depend on. A CUDA graph has one that many steps fit."""

    tokens: int
    spans: int
    max_short_spans: int  # spans of up to `short_span_len` tokens
    short_span_len: int  # 1 or SHORT_SPAN
    chunks: tuple[tuple[int, int], ...] | None  # (size, end) of each longer span; None for any
    shares_prefixes: bool = False  # attention reads the blocks that short spans share only once

    @property
    def is_decode_only(self) -> bool:
        """Whether every span has one token."""
        return self.short_span_len == 1 and self.chunks == ()


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass, as vLLM's `SchedulerOutput`. It holds only what the runner lacks."""

    new_sequences: tuple[NewSequence, ...]
    spans: tuple[Span, ...]  # the short ones first, in order of size
    copies: tuple[tuple[int, int], ...] = ()  # (source, target) blocks, before the model runs
    awaits_swap: bool = False  # it may touch the blocks of swaps that were started before it
    encoder_inputs: tuple[EncoderInput, ...] = ()

    @property
    def touches_layers_out_of_order(self) -> bool:
        """Whether it touches the KV of later layers before that of the first."""
        return bool(self.copies) or any(span.needs_proposal for span in self.spans)

    def shape(self) -> StepShape:
        sizes = [span.size for span in self.spans]
        short = [size for size in sizes if size <= SHORT_SPAN]
        chunks = tuple((span.size, span.start + span.size) for span in self.spans[len(short) :])
        short_span_len = 1 if sum(short) == len(short) else SHORT_SPAN
        return StepShape(sum(sizes), len(sizes), len(short), short_span_len, chunks)


EMPTY_STEP = Step((), ())


class StepResult(NamedTuple):
    """What a step produced. Every field is indexed by a span's place in `Step.spans`."""

    tokens: list[tuple[Token, ...]]  # none, one, or at the end of a prompt one for each choice
    prompt_outputs: Mapping[int, PromptOutput] = {}
    failures: Mapping[int, str] = {}  # why a span's grammar cannot be met
    draft_tokens: Mapping[int, int] = {}  # that the runner's proposer supplied
    # Spans with NaN or infinity in their logits or their prompt output. Their tokens mean nothing.
    non_finite: frozenset[int] = frozenset()
    # Spans that have no token because a grammar's mask was late, for them or for the span before.
    deferred: frozenset[int] = frozenset()


class StepTiming(NamedTuple):
    """How long a step took, on the device's clock."""

    idle_s: float = 0.0  # since the step before it ended
    busy_s: float = 0.0


class LaunchedStep(Protocol):
    """A step that the device may still be working on. Both methods wait for it."""

    def result(self) -> StepResult: ...

    def timing(self) -> StepTiming: ...


class LayerHook(Protocol):
    """Follows one step through the model's layers. It is called on the launching thread."""

    def started(self) -> None:
        """The step is about to be launched."""

    def written(self, layer: int) -> None:
        """The work that writes this layer's KV has been done, or queued on the device."""


class Runner(Protocol):
    """Executes the steps and swaps of one rank."""

    def prepare(self, request: Request) -> None:
        """Does slow set-up for a request, such as compiling its grammar. Any thread may call it."""

    def swap(self, swap: Swap) -> Callable[[], None]:
        """Starts a swap, on the launching thread. Returns a function that waits for it."""

    def launch(self, step: Step, hook: LayerHook | None = None) -> LaunchedStep:
        """Queues a step behind those that were launched before it."""
