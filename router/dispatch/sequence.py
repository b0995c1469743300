"""The router's side of a sequence: all that it needs to resume the sequence on another node."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from baton.core.cache_sources import NO_HITS, CacheHits
from baton.core.desired_state import DesiredState
from baton.core.errors import RequestError
from baton.core.node import NodeInfo
from baton.core.packed_ids import pack
from baton.core.request import FinishReason, Logprobs, PromptOutput, Request, Token
from router.dispatch.records import RequestRecord
from router.placement.decisions import PlacementRequest
from router.placement.nodes import NodeView

# After this many node crashes, a sequence runs alone, so that it cannot take others down again.
CRASHES_BEFORE_ISOLATION = 2


class WeightVersionSpan(NamedTuple):
    """A run of a sequence's tokens that came from the same weights."""

    first_token: int
    desired_state: DesiredState
    checkpoint_id: str


@dataclass(eq=False)
class RouterSequence:
    """One choice of one prompt, with the tokens that nodes have generated for it so far.

    The first choice of a prompt is its leader. The other choices are the leader's `siblings`: they
    are queued and placed with it, so that they share the prompt's KV.
    """

    request: Request
    record: RequestRecord  # shared by all sequences of the client's request
    on_update: Callable[[], None]  # called after each new token, and after an error
    priority: int = 0  # a lower one leaves the queue first
    siblings: list["RouterSequence"] = field(default_factory=list)

    tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: RequestError | None = None
    weight_spans: list[WeightVersionSpan] = field(default_factory=list)  # the last may be empty
    last_token_s: float | None = None

    # Only a leader gets these. They are complete when the first token arrives.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # from the second token on
    embedding: tuple[float, ...] = ()
    hits: CacheHits = NO_HITS  # tokens that were only handed off do not count
    prompt_node: NodeInfo | None = None  # the node that computed the prompt
    elsewhere_tokens: int = 0  # the longest prefix that another node had, when it was placed

    failed_prefills: set[NodeView] = field(default_factory=set)  # not to be tried again
    failures: int = 0  # attempts that failed with no other node to blame
    node_crashes: int = 0  # nodes that died while they ran it
    presumed_dead: NodeView | None = None  # the last of those, if only a peer reported it lost
    deadline_s: float | None = None  # on the queue's clock; an attempt resets it, a refusal not
    requeued_s: float | None = None  # on the record's clock: when its last attempt ended
    stranded_s: float = 0.0  # how long no node has had the checkpoint that the request began on

    @property
    def choice(self) -> int:
        return self.request.choices[0]

    @property
    def cached_tokens(self) -> int:
        return self.hits.total

    def add_prompt_output(self, output: PromptOutput) -> None:
        """Stores prompt log-probabilities or an embedding, and skips what a replay repeats."""
        if (known := len(self.prompt_logprobs) + 1 - output.start) >= 0:
            self.prompt_logprobs += output.logprobs[known:]
        self.embedding = output.embedding or self.embedding

    def start_weight_span(self, desired_state: DesiredState, checkpoint_id: str) -> None:
        """Notes which weights the next tokens come from, if those have changed."""
        if self.weight_spans:
            _, last_state, last_id = self.weight_spans[-1]
            if last_state.weights == desired_state.weights and last_id == checkpoint_id:
                return
        if not self.tokens:
            self.prompt_logprobs = []
        span = WeightVersionSpan(len(self.tokens), desired_state, checkpoint_id)
        self.weight_spans = [*self.nonempty_weight_spans(), span]

    def nonempty_weight_spans(self) -> list[WeightVersionSpan]:
        return [span for span in self.weight_spans if span.first_token < len(self.tokens)]

    def fail(self, error: RequestError) -> None:
        self.error = error
        self.on_update()

    def close(self) -> None:
        """Stops the updates.

        `on_update` usually refers back to this sequence, and that cycle would keep the prompt in
        memory until a full garbage collection.
        """
        self.on_update = _ignore_update

    def split(self) -> list["RouterSequence"]:
        """Detaches the siblings, and returns this sequence and them, to be placed separately."""
        sequences, self.siblings = [self, *self.siblings], []
        for sequence in sequences:
            sequence.deadline_s = self.deadline_s
        return sequences

    def placement_request(self) -> PlacementRequest:
        is_isolated = self.node_crashes >= CRASHES_BEFORE_ISOLATION
        return PlacementRequest(self._request_to_submit(), self.failed_prefills, is_isolated)

    def _request_to_submit(self) -> Request:
        """Returns the request with the siblings' choices, or for a replay, the tokens so far."""
        request = self.request
        if not self.tokens:
            choices = self.choice, *(sibling.choice for sibling in self.siblings)
            return request if choices == request.choices else replace(request, choices=choices)
        generated = pack(token.id for token in self.tokens)
        params = replace(request.params, prompt_logprobs=None)
        return replace(request, token_ids=request.token_ids + generated, params=params)


def _ignore_update() -> None:
    pass
