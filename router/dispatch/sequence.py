"""A request inside the router, and the record of it that outlives it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from baton.core.checkpoint import Checkpoint
from baton.core.desired_state import DesiredState
from baton.core.errors import RequestError
from baton.core.kv_transfer import TransferReport
from baton.core.packed_ids import pack
from baton.core.request import FinishReason, Logprobs, PromptOutput, Request, Token
from router.placement.decisions import PlacementRequest
from router.placement.nodes import NodeView

DEATHS_BEFORE_ISOLATION = 2


class RequestState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    ABORTED = "aborted"  # the client left, or an operator ended it
    FAILED = "failed"


@dataclass(eq=False)
class AttemptRecord:
    decode_node: str
    prefill_node: str | None
    placed_s: float  # on its `RequestRecord`'s clock, like the next two
    first_token_s: float | None = None
    ended_s: float | None = None
    # Of a replay: when an earlier attempt left it unfinished, and the answer's length by then.
    requeued_s: float | None = None
    resumed_tokens: int = 0
    transfer: TransferReport | None = None
    # These three are known once the decode node has ended the attempt.
    decode_computed_prompt_tokens: int | None = None
    preemptions: int | None = None
    error: str | None = None
    checkpoint: Checkpoint | None = None


@dataclass
class RequestRecord:
    """What operators may look up. It holds no text and no tokens. Its times are monotonic."""

    id: str
    prompt_tokens: int
    arrived_s: float = 0.0  # when it joined the queue
    first_token_s: float | None = None
    ended_s: float | None = None
    # These three are behind while it runs, until `Answer.counted` is called.
    completion_tokens: int = 0
    longest_choice_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None
    trace_id: str | None = None
    state: RequestState = RequestState.QUEUED
    attempts: list[AttemptRecord] = field(default_factory=list)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that all choices must come from, once one has tokens or is running."""
        for attempt in self.attempts:
            if attempt.ended_s is None or attempt.first_token_s is not None:
                return attempt.checkpoint
        return None

    @property
    def replays(self) -> int:
        return sum(attempt.requeued_s is not None for attempt in self.attempts)

    @property
    def per_token_s(self) -> float | None:
        """The mean time between tokens, once it has ended."""
        if self.first_token_s is None or self.ended_s is None or self.longest_choice_tokens < 2:
            return None
        return (self.ended_s - self.first_token_s) / (self.longest_choice_tokens - 1)


class WeightVersionSpan(NamedTuple):
    """Tokens in a row that came from the same weights."""

    first_token: int
    desired_state: DesiredState
    checkpoint_id: str


@dataclass(eq=False)
class RouterSequence:
    """One choice of one prompt."""

    request: Request
    record: RequestRecord  # shared by all sequences of a client's request
    on_update: Callable[[], None]  # called when there are new tokens, or an error
    tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: RequestError | None = None
    failed_prefills: set[NodeView] = field(default_factory=set)  # not to be tried again
    failures: int = 0  # that can be laid on no other node than the one that reported them
    node_crashes: int = 0  # of nodes that were working on it
    presumed_dead: NodeView | None = None  # the last of those, if only its peer has said so
    # Other choices of the same prompt. They wait and are placed with this one, to share its KV.
    siblings: list["RouterSequence"] = field(default_factory=list)
    # What was read off the prompt: whole by the first token. Followers get none of it.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # from the second token on
    embedding: tuple[float, ...] = ()
    cached_tokens: int = 0  # of the prompt: cache hits, never tokens that were handed off
    priority: int = 0  # lower leaves the queue first
    weight_spans: list[WeightVersionSpan] = field(
        default_factory=list
    )  # the last may have no token yet
    last_token_s: float | None = None
    deadline_s: float | None = None  # on the queue's clock. It outlasts refusals, not attempts
    requeued_s: float | None = None  # on its record's clock: when an attempt last left it
    stranded_s: float = 0.0  # for which no node has had the checkpoint that its request began on

    @property
    def choice(self) -> int:
        return self.request.choices[0]

    def take(self, reading: PromptOutput) -> None:
        if (known := len(self.prompt_logprobs) + 1 - reading.start) >= 0:
            self.prompt_logprobs += reading.logprobs[known:]
        self.embedding = reading.embedding or self.embedding

    def go_on_under(self, desired_state: DesiredState, checkpoint_id: str) -> None:
        last = self.weight_spans[-1] if self.weight_spans else None
        if last and (last.desired_state.weights, last.checkpoint_id) == (
            desired_state.weights,
            checkpoint_id,
        ):
            return
        if not self.tokens:
            self.prompt_logprobs = []
        self.weight_spans = [
            *self.nonempty_weight_spans(),
            WeightVersionSpan(len(self.tokens), desired_state, checkpoint_id),
        ]

    def nonempty_weight_spans(self) -> list[WeightVersionSpan]:
        return [each for each in self.weight_spans if each.first_token < len(self.tokens)]

    def fail(self, error: RequestError) -> None:
        self.error = error
        self.on_update()

    def split(self) -> list["RouterSequence"]:
        """It and its followers, each to go its own way."""
        sequences, self.siblings = [self, *self.siblings], []
        for sequence in sequences:
            sequence.deadline_s = self.deadline_s
        return sequences

    def ask(self) -> PlacementRequest:
        alone = self.node_crashes >= DEATHS_BEFORE_ISOLATION
        return PlacementRequest(self._resumed(), self.failed_prefills, alone)

    def _resumed(self) -> Request:
        """The request as a node that takes over now must see it."""
        request = self.request
        if not self.tokens:
            return replace(
                request, choices=(self.choice, *(sequence.choice for sequence in self.siblings))
            )
        emitted = pack(token.id for token in self.tokens)
        params = replace(request.params, prompt_logprobs=None)
        return replace(request, token_ids=request.token_ids + emitted, params=params)
