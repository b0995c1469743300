"""A request's answer: pieces of its choices, made as tokens arrive and kept until taken."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from http import HTTPStatus
from typing import Protocol

from baton.core.desired_state import DesiredState
from baton.core.errors import RequestError
from baton.core.request import Request
from router.dispatch.sequence import RequestRecord, RequestState, RouterSequence, WeightVersionSpan
from router.outputs.choice import ChoiceState, DecoderFactory, OutputDelta, TextOptions

MAX_HELD_BYTES = 256 << 20  # of one answer, by the estimates in `router.inputs.output_limit`


@dataclass(frozen=True)
class BufferLimit:
    """How many tokens an answer may hold that its reader has not taken."""

    tokens: int = 1 << 20
    field: str | None = None  # to blame when it has more


@dataclass(frozen=True)
class PreparedRequest:
    """A client's request, checked and ready for the queue."""

    id: str
    requests: list[Request]  # one for each prompt
    text: TextOptions | None  # None only reads the prompts
    decoding: DecoderFactory | None  # None only on its way from a worker process
    n: int = 1  # choices of each prompt
    priority: int = 0
    suspect_field: str | None = None  # to blame when a node cannot meet a grammar or read a file
    files: Mapping[bytes, bytes] = field(default_factory=dict)  # of its media, by digest
    allowance: BufferLimit = BufferLimit()


class Owner(Protocol):
    def started(self, answer: "RequestStream") -> None:
        """The first token has come."""

    def withdraw(self, sequence: RouterSequence) -> None:
        """No more of this sequence's tokens are wanted."""

    def ended(self, answer: "RequestStream") -> None:
        """Its record has its last state."""


class RequestStream:
    """Await `news`, then `take`, until it `is_over`. A slow reader gets fewer, longer pieces.

    Waking a reader for each token is dear, so one that keeps up may set `pass_on`. That gets the
    pieces that end nothing while no news is waiting, and returns False to have the reader woken.
    """

    def __init__(
        self,
        submission: PreparedRequest,
        owner: Owner,
        desired_state: DesiredState,
        checkpoint_id: str = "",
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.news: asyncio.Future[None] = self._loop.create_future()
        self.pass_on: Callable[[OutputDelta], bool] | None = None
        self.is_over = False
        self.record = RequestRecord(submission.id, sum(r.prompt_len for r in submission.requests))
        self.choices: list[ChoiceState] = []
        self.leaders = [self._add_prompt(request, submission) for request in submission.requests]
        self.files = submission.files
        self._suspect_field = submission.suspect_field
        self._allowance = submission.allowance
        self._held_tokens = 0
        self._owner = owner
        self._served = WeightVersionSpan(0, desired_state, checkpoint_id)
        self._has_started = False
        self._ending = RequestState.FINISHED
        self._unfinished = len(self.choices)
        self._pieces: dict[ChoiceState, OutputDelta] = {}
        self.error: Exception | None = None

    @property
    def completion_tokens(self) -> int:
        return sum(choice.completion_tokens for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        return sum(sequence.cached_tokens for sequence in self.leaders)

    def counted(self) -> RequestRecord:
        """Its record, with the tokens so far. Counting each as it came would cost every stream."""
        record, lengths = self.record, [choice.completion_tokens for choice in self.choices]
        record.completion_tokens, record.longest_choice_tokens = sum(lengths), max(lengths)
        record.cached_tokens = self.cached_tokens
        return record

    def provenance(self, choices: Iterable[ChoiceState]) -> dict[str, str]:
        """Names the weights of their newest token, or those served when the request came."""
        weight_spans = [
            each for choice in choices for each in choice.sequence.nonempty_weight_spans()
        ]
        _, desired_state, checkpoint = max(
            weight_spans, key=lambda s: s.desired_state.number, default=self._served
        )
        return {"system_fingerprint": checkpoint, "weight_version": desired_state.weights.version}

    def take(self) -> Collection[OutputDelta]:
        """At most one for each choice."""
        if self.error:
            is_told = isinstance(self.error, RequestError)
            self.record.error = str(self.error) if is_told else "internal error"
            self._end(RequestState.FAILED)
            raise self.error
        pieces, self._pieces, self._held_tokens = self._pieces, {}, 0
        if self._unfinished:
            self.news = self._loop.create_future()
        else:
            self._end(self._ending)
        return pieces.values()

    async def whole(self) -> Collection[OutputDelta]:
        """In place of `take`: waits for the end, and gives each choice in one piece."""
        while self._unfinished and not self.error:
            await self.news
            self.news = self._loop.create_future()
        return self.take()

    def abort(self) -> None:
        """Ends each unfinished choice with what it has."""
        for choice in self.choices:
            if not choice.has_ended:
                self._ending = RequestState.ABORTED
                if choice.only_reads:
                    reason = "the request was aborted before its prompt had been read"
                    choice.sequence.fail(
                        RequestError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE)
                    )
                else:
                    choice.cut_short(self._pieces.setdefault(choice, OutputDelta(choice, [], [])))
                    self._unfinished -= 1
                self._release(choice)
        if not self.news.done():
            self.news.set_result(None)

    def close(self) -> None:
        """Aborts the request, unless it has ended."""
        self._end(RequestState.ABORTED)

    def _add_prompt(self, request: Request, submission: PreparedRequest) -> RouterSequence:
        requests = [request, *(replace(request, choices=(i,)) for i in range(1, submission.n))]
        sequences = [
            RouterSequence(each, self.record, _ignore, priority=submission.priority)
            for each in requests
        ]
        leader, *leader.siblings = sequences
        assert submission.decoding
        for sequence in sequences:
            choice = ChoiceState(
                len(self.choices), sequence, leader, submission.text, submission.decoding
            )
            sequence.on_update = partial(self._hear, choice)
            self.choices.append(choice)
        return leader

    def _hear(self, choice: ChoiceState) -> None:
        try:
            if error := choice.sequence.error:
                raise self._with_field(error)
            if not self._has_started:
                self._has_started = True
                self._owner.started(self)
            piece = self._pieces.get(choice) or OutputDelta(choice, [], [])
            choice.catch_up(piece)
            if piece.finish_reason or not self.pass_on or self.news.done():
                self._keep(piece)
            elif self.pass_on(piece):
                return
        except Exception as error:  # the caller serves every stream, and only this one may fail
            self.error = self.error or error
        if not self.news.done():
            self.news.set_result(None)

    def _keep(self, piece: OutputDelta) -> None:
        self._held_tokens += 1
        if self._held_tokens > self._allowance.tokens:
            self._pieces = {}
            for choice in self.choices:
                self._release(choice)
            raise RequestError(
                f"the answer has over {self._allowance.tokens:,} tokens that are not yet sent, "
                f"which take the limit of {MAX_HELD_BYTES >> 20} MiB; stream it and keep reading, "
                "or ask for fewer tokens, choices or log-probabilities",
                param=self._allowance.field,
            )
        self._pieces[piece.choice] = piece
        if piece.finish_reason:
            self._unfinished -= 1
            self._release(piece.choice)

    def _with_field(self, error: RequestError) -> RequestError:
        if error.status is HTTPStatus.BAD_REQUEST:
            error.param = error.param or self._suspect_field
        return error

    def _release(self, choice: ChoiceState) -> None:
        if not choice.has_ended:
            choice.has_ended = True
            choice.sequence.on_update = (
                _ignore  # a cycle would keep the prompt until a full collection
            )
            self._owner.withdraw(choice.sequence)

    def _end(self, state: RequestState) -> None:
        if not self.is_over:
            self.is_over = True
            for choice in self.choices:
                self._release(choice)
            self.counted().state = state
            self._owner.ended(self)


def _ignore() -> None:
    pass
