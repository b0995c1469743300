"""The record of a request: its times, counts and attempts. It outlives the request."""

from dataclasses import dataclass, field
from enum import StrEnum

from baton.core.adapters import AdapterInfo
from baton.core.cache_report import CacheReport
from baton.core.cache_sources import NO_HITS, CacheHits
from baton.core.checkpoint import Checkpoint
from baton.core.kv_transfer import TransferReport


class RequestState(StrEnum):
    """Where a request is, as /requests shows it."""

    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    ABORTED = "aborted"  # the client left, or an operator ended it
    FAILED = "failed"


@dataclass(eq=False)
class AttemptRecord:
    """What happened in one submission of a request to a decode node. Times are monotonic."""

    decode_node: str
    prefill_node: str | None
    placed_s: float
    first_token_s: float | None = None
    ended_s: float | None = None
    # For a replay: when the previous attempt ended, and how many tokens had been generated.
    requeued_s: float | None = None
    resumed_tokens: int = 0
    num_tokens: int = 0  # that it was submitted with: the prompt, and the resumed tokens
    hits: CacheHits = NO_HITS  # among those. Known from the first token on
    transfer: TransferReport | None = None
    # These three are known once the decode node has ended the attempt.
    decode_computed_prompt_tokens: int | None = None
    preemptions: int | None = None
    error: str | None = None
    checkpoint: Checkpoint | None = None


@dataclass
class RequestRecord:
    """What operators can look up about a request. It holds no text. Times are monotonic."""

    id: str
    prompt_tokens: int
    arrived_s: float = 0.0  # when it joined the queue
    first_token_s: float | None = None
    ended_s: float | None = None
    # While the request runs, only `RequestStream.updated_record` refreshes these three.
    completion_tokens: int = 0
    longest_choice_tokens: int = 0
    cached_tokens: int = 0
    cache: CacheReport | None = None  # once its prompts have been computed
    error: str | None = None
    trace_id: str | None = None
    state: RequestState = RequestState.QUEUED
    attempts: list[AttemptRecord] = field(default_factory=list)
    adapter: AdapterInfo | None = None  # the version that it began with, and keeps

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
        """The mean time between tokens, once the request has ended."""
        if self.first_token_s is None or self.ended_s is None or self.longest_choice_tokens < 2:
            return None
        return (self.ended_s - self.first_token_s) / (self.longest_choice_tokens - 1)
