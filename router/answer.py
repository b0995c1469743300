"""A request's answer: text made from its tokens as they arrive, and kept until it is taken."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from baton.core.request import FinishReason, Request, Token
from router.job import Job, JobState, Record
from router.text import Detokenizer, StopStrings


@dataclass(slots=True)
class Piece:
    text: str
    tokens: list[Token]
    finish_reason: FinishReason | None


class Answer:
    """Await `news`, then `take`, until a piece has a finish reason. A slow reader gets fewer.

    A step's tokens all become text in the dispatcher's one loop. Between writes to sockets, which
    leave the processor's caches cold, the same work would cost more.
    """

    def __init__(
        self,
        request: Request,
        record: Record,
        detokenizer: Detokenizer,
        stops: StopStrings,
        on_start: Callable[[], None],
        on_end: Callable[[Job, JobState, int], None],
    ) -> None:
        """`on_start` hears of the first token. `on_end` is told how many there were in all."""
        self.job = Job(request, record, self._catch_up)
        self._detokenizer = detokenizer
        self._stops = stops
        self._stop_token_ids = request.params.stop_token_ids
        self._on_start = on_start
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self.news: asyncio.Future[None] = self._loop.create_future()
        self._piece = Piece("", [], None)
        self._converted = 0
        self._error: Exception | None = None
        self._has_ended = False

    def take(self) -> Piece:
        if error := self._error or self.job.error:
            self._end(JobState.FAILED)
            raise error
        piece, self._piece = self._piece, Piece("", [], None)
        self.news = self._loop.create_future()
        if piece.finish_reason:
            self._end(JobState.FINISHED)
        return piece

    def close(self) -> None:
        """Aborts the request, unless it has ended."""
        self._end(JobState.ABORTED)

    def _end(self, state: JobState) -> None:
        if not self._has_ended:
            self._has_ended = True
            self.job.notify = lambda: None  # a cycle would keep the prompt until a full collection
            self._on_end(self.job, state, self._converted)

    def _catch_up(self) -> None:
        job, piece, stops = self.job, self._piece, self._stops
        if not self._converted and job.tokens:
            self._on_start()
        try:
            while self._converted < len(job.tokens) and not stops.found:
                token = job.tokens[self._converted]
                self._converted += 1
                piece.tokens.append(token)
                if token.id not in self._stop_token_ids:
                    piece.text += stops.push(self._detokenizer.push(token.id))
            if job.finish_reason and not stops.found:
                piece.text += stops.push(self._detokenizer.flush()) + stops.flush()
            piece.finish_reason = FinishReason.STOP if stops.found else job.finish_reason
        except Exception as error:  # the caller serves every stream, and only this one may fail
            self._error = error
        if not self.news.done():
            self.news.set_result(None)
