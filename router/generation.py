"""Runs one request on the cluster, and yields its answer piece by piece."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from baton.core.request import FinishReason, Request, Token
from router.cluster import Cluster
from router.job import Job, JobState, Record
from router.metrics import Metrics
from router.text import Detokenizer, StopStrings

RECENT_RECORDS = 4096


@dataclass(slots=True)
class Piece:
    text: str
    tokens: list[Token]
    finish_reason: FinishReason | None


class _Answer:
    """Turns a job's tokens into text as they arrive, and gathers it until the reader comes.

    So a step's tokens are all converted in one loop. Between writes to sockets, which leave the
    processor's caches cold, the same work costs more.
    """

    def __init__(
        self, request: Request, record: Record, detokenizer: Detokenizer, stops: StopStrings
    ) -> None:
        self.job = Job(request, record, self._catch_up)
        self._detokenizer = detokenizer
        self._stops = stops
        self._stop_token_ids = request.params.stop_token_ids
        self._loop = asyncio.get_running_loop()
        self.news: asyncio.Future[None] = self._loop.create_future()  # done when `take` has some
        self._piece = Piece("", [], None)
        self._converted = 0
        self._error: Exception | None = None

    def take(self) -> Piece:
        if error := self._error or self.job.error:
            raise error
        piece, self._piece = self._piece, Piece("", [], None)
        self.news = self._loop.create_future()
        return piece

    def _catch_up(self) -> None:
        job, piece, stops = self.job, self._piece, self._stops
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


class Generator:
    def __init__(self, cluster: Cluster, metrics: Metrics) -> None:
        self._cluster = cluster
        self._metrics = metrics
        self._live: dict[str, Record] = {}
        self._recent: OrderedDict[str, Record] = OrderedDict()

    def record(self, request_id: str) -> Record | None:
        return self._live.get(request_id) or self._recent.get(request_id)

    async def generate(
        self, request_id: str, request: Request, detokenizer: Detokenizer, stops: StopStrings
    ) -> AsyncGenerator[Piece]:
        """A slow reader gets fewer, larger pieces. Closing the generator aborts the request."""
        answer = _Answer(request, Record(request_id, request.prompt_len), detokenizer, stops)
        job = answer.job
        self._live[request_id] = job.record
        self._cluster.submit(job)
        started_s = time.monotonic()
        taken = 0
        try:
            while True:
                await answer.news
                piece = answer.take()
                if not taken:
                    self._metrics.time_to_first_token.observe(time.monotonic() - started_s)
                taken += len(piece.tokens)
                if piece.finish_reason:
                    break
                yield piece
        except (asyncio.CancelledError, GeneratorExit):
            self._end(job, JobState.ABORTED, taken)
            raise
        except Exception:
            self._end(job, JobState.FAILED, taken)
            raise
        self._end(job, JobState.FINISHED, taken)
        yield piece

    def _end(self, job: Job, state: JobState, completion_tokens: int) -> None:
        self._cluster.withdraw(job, state)
        job.notify = lambda: None  # a cycle would keep the prompt until a full collection
        self._metrics.count(job.record, completion_tokens)
        self._recent[job.record.id] = self._live.pop(job.record.id)
        if len(self._recent) > RECENT_RECORDS:
            self._recent.popitem(last=False)
