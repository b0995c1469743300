"""Sends a workload to an OpenAI-compatible server at its arrival times, and times every chunk."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from baton.core.errors import BatonError
from baton_cli.api_client import (
    CHAT_COMPLETIONS,
    COMPLETIONS,
    ApiClient,
    ApiError,
    RecordedStream,
    StreamChunk,
)
from baton_cli.bench.image_chat import image_chat
from baton_cli.bench.timer import ClusterTimer
from baton_cli.flags import ServerSettings
from baton_cli.planner.settings import LoadSettings
from baton_cli.planner.simulation.outcome import SimulatedOutcome
from baton_cli.planner.traces import TracedRequest
from baton_cli.planner.workload import Workload


@dataclass
class RequestTiming:
    """What the client saw of one request. Times count from the start of the run."""

    sent_s: float
    prompt_tokens: int
    output_tokens: int = 0
    chunks_s: list[float] = field(default_factory=list)
    error: str | None = None
    failed_s: float | None = None
    due_s: float = 0.0  # its arrival time in the workload
    max_tokens: int = 0
    has_usage: bool = True  # if not, its chunks were counted as tokens

    @property
    def ended_s(self) -> float:
        return self.chunks_s[-1] if self.failed_s is None else self.failed_s

    @property
    def ttft_s(self) -> float:
        return self.chunks_s[0] - self.sent_s

    @property
    def tpot_s(self) -> float:
        return (self.chunks_s[-1] - self.chunks_s[0]) / max(self.output_tokens - 1, 1)


@dataclass
class CountedTiming(RequestTiming):
    """The timing of a whole answer, with the tokens that had arrived by each of its chunks."""

    token_counts: list[float] = field(default_factory=list)
    cached_tokens: int = 0


AnyTimings = Sequence[RequestTiming | SimulatedOutcome]  # measured or simulated
_Timings = TypeVar("_Timings", bound=AnyTimings)


def require_success(timings: _Timings) -> _Timings:
    if error := next((each.error for each in timings if each.error), None):
        raise BatonError(f"a request failed: {error}")
    return timings


async def send_trace(cluster: ClusterTimer, trace: list[TracedRequest]) -> list[RequestTiming]:
    """Sends a trace, with new random prompts, to a benchmark's cluster. Raises if one fails."""
    workload = Workload(LoadSettings(vocab_size=cluster.vocab_size), trace)
    return require_success(await send_workload(cluster.client.server, workload))


async def send_workload(
    server: ServerSettings,
    workload: Workload,
    concurrency: int | None = None,
    on_end: Callable[[RequestTiming], None] = lambda _: None,
) -> list[RequestTiming]:
    """Sends every request over new connections. A failure is recorded, and not raised."""
    async with ApiClient(server) as client:
        fields = {"model": await client.model_name(), "temperature": 0, "ignore_eos": True}
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        slots = asyncio.Semaphore(concurrency or len(workload.requests))
        started_s = time.perf_counter()

        def clock() -> float:
            return time.perf_counter() - started_s

        async def send(index: int, request: TracedRequest) -> RequestTiming:
            # msgspec, since `json` would block the other streams' readers for longer.
            own_fields = {"prompt": workload.prompt(index), "max_tokens": request.output_tokens}
            body = msgspec.json.encode(fields | own_fields)
            timing = RequestTiming(clock(), request.prompt_tokens)
            timing.due_s, timing.max_tokens = request.arrival_s, request.output_tokens
            try:
                async with client.stream(COMPLETIONS, body) as chunks:
                    await _time_chunks(chunks, timing, clock)
            except ApiError as error:
                timing.error, timing.failed_s = str(error), clock()
            slots.release()
            on_end(timing)
            return timing

        tasks = []
        async with asyncio.TaskGroup() as group:  # Ctrl-C cancels requests, and fails none
            for index, request in enumerate(workload.requests):
                await asyncio.sleep(request.arrival_s - clock())
                await slots.acquire()
                tasks.append(group.create_task(send(index, request)))
        return [task.result() for task in tasks]


async def send_closed_loop(
    client: ApiClient,
    workload: Workload,
    clients: int,
    sampling: Mapping[str, float],
    image_side: int = 0,
) -> list[CountedTiming]:
    """Keeps `clients` requests in flight. Raises unless every answer has its full length.

    Bodies are encoded before the clock starts and answers are parsed after it stops, so that the
    client's own work delays no stream. With `image_side`, each request is a chat about an image.
    """
    fields = {"model": await client.model_name(), "ignore_eos": True, "stream": True, **sampling}
    fields["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    route = CHAT_COMPLETIONS if image_side else COMPLETIONS

    def prompt_fields(index: int) -> Mapping[str, object]:
        prompt = workload.prompt(index)
        return {"messages": image_chat(prompt, image_side)} if image_side else {"prompt": prompt}

    bodies = [
        msgspec.json.encode({**fields, **prompt_fields(n), "max_tokens": r.output_tokens})
        for n, r in enumerate(workload.requests)
    ]
    unsent = zip(workload.requests, bodies, strict=True)
    answers = list[tuple[TracedRequest, float, RecordedStream]]()

    async def send_in_turn() -> None:
        for request, body in unsent:
            answers.append((request, time.perf_counter(), await client.record(route, body)))

    started_s = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(send_in_turn())
    except* ApiError as errors:
        raise errors.exceptions[0] from None
    return [_count_tokens(*answer, started_s) for answer in answers]


def _count_tokens(
    request: TracedRequest, sent_s: float, stream: RecordedStream, started_s: float
) -> CountedTiming:
    timing, has_text = CountedTiming(sent_s - started_s, request.prompt_tokens), list[bool]()
    for time_s, chunk in stream.chunks():
        count = chunk.usage.completion_tokens if chunk.usage else None
        if chunk.choices and (count is None or count > timing.output_tokens):
            timing.chunks_s.append(time_s - started_s)
            timing.token_counts += [count] if count else []
            has_text.append(bool(chunk.choices[0].text))
        timing.output_tokens = count or timing.output_tokens
        if chunk.usage and chunk.usage.prompt_tokens_details:
            timing.cached_tokens = chunk.usage.prompt_tokens_details.cached_tokens or 0
    if timing.output_tokens != request.output_tokens or not has_text:
        raise ApiError(
            f"an answer's usage has {timing.output_tokens:,} of {request.output_tokens:,} tokens; "
            "the stream was cut, or the server lacks ignore_eos or include_usage"
        )
    if len(timing.token_counts) < len(has_text):  # no usage in each chunk: take them to be equal
        _drop_empty_ends(timing, has_text)
        chunks = len(timing.chunks_s)
        timing.token_counts = [timing.output_tokens * (n + 1) / chunks for n in range(chunks)]
    return timing


async def _time_chunks(
    chunks: AsyncIterator[StreamChunk], timing: RequestTiming, clock: Callable[[], float]
) -> None:
    is_finished, usage, has_text = False, None, list[bool]()
    async for chunk in chunks:
        if chunk.choices:
            timing.chunks_s.append(clock())
            has_text.append(bool(chunk.choices[0].text))
            is_finished = is_finished or bool(chunk.choices[0].finish_reason)
        usage = chunk.usage or usage
    if not is_finished:
        raise ApiError("the stream ended without a finish_reason")
    reported_tokens = usage.completion_tokens if usage else None
    timing.has_usage = bool(reported_tokens)
    timing.output_tokens = reported_tokens or min(len(has_text), timing.max_tokens)
    _drop_empty_ends(timing, has_text)


def _drop_empty_ends(timing: RequestTiming, has_text: list[bool]) -> None:
    """Drops the empty chunks with which some servers open or close a stream.

    A token may have no text either, so they are dropped only while chunks outnumber tokens.
    """
    for end in (-1, 0):
        while len(has_text) > timing.output_tokens and not has_text[end]:
            del timing.chunks_s[end], has_text[end]
