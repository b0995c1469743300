"""A request inside the router, and the record of it that outlives it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum

from baton.core.errors import RequestError
from baton.core.request import FinishReason, Request, Token
from baton.core.shipping import TransferReport


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    ABORTED = "aborted"  # the client left
    FAILED = "failed"


@dataclass
class AttemptRecord:
    decode_node: str
    prefill_node: str | None
    transfer: TransferReport | None = None
    # These three are known once the decode node has ended the attempt.
    decode_computed_prompt_tokens: int | None = None
    preemptions: int | None = None
    error: str | None = None


@dataclass
class Record:
    """What operators may look up. It holds no text and no tokens."""

    id: str
    prompt_tokens: int
    state: JobState = JobState.QUEUED
    attempts: list[AttemptRecord] = field(default_factory=list)


@dataclass(eq=False)
class Job:
    request: Request
    record: Record
    notify: Callable[[], None]  # called when there are new tokens, or an error
    tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: RequestError | None = None
    failed_prefills: set[str] = field(default_factory=set)  # incarnations not to try again

    def resumed(self) -> Request:
        """The request as a node that takes over now must see it."""
        if not self.tokens:
            return self.request
        emitted = tuple(token.id for token in self.tokens)
        return replace(self.request, token_ids=self.request.token_ids + emitted)
