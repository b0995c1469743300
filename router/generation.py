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


@dataclass(slots=True)  # there is one for each token, and a frozen one takes twice as long to make
class Piece:
    text: str
    tokens: list[Token]
    finish_reason: FinishReason | None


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
        changed = asyncio.Event()
        job = Job(request, Record(request_id, request.prompt_len), changed.set)
        self._live[request_id] = job.record
        self._cluster.submit(job)
        started_s = time.monotonic()
        taken = 0
        try:
            while True:
                await changed.wait()
                changed.clear()
                if job.error:
                    raise job.error
                if not taken:
                    self._metrics.time_to_first_token.observe(time.monotonic() - started_s)
                piece = _next_piece(job, taken, detokenizer, stops)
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
        self._metrics.count(job.record, completion_tokens)
        self._recent[job.record.id] = self._live.pop(job.record.id)
        if len(self._recent) > RECENT_RECORDS:
            self._recent.popitem(last=False)


def _next_piece(job: Job, taken: int, detokenizer: Detokenizer, stops: StopStrings) -> Piece:
    tokens = job.tokens[taken:]
    text = ""
    for used, token in enumerate(tokens, 1):
        if token.id not in job.request.params.stop_token_ids:
            text += stops.push(detokenizer.push(token.id))
        if stops.found:
            return Piece(text, tokens[:used], FinishReason.STOP)
    if job.finish_reason:
        text += stops.push(detokenizer.flush()) + stops.flush()
    return Piece(text, tokens, FinishReason.STOP if stops.found else job.finish_reason)
