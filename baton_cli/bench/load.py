"""Sends a workload to an OpenAI-compatible server, and notes when each token comes."""

import asyncio
import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, JsonValue, ValidationError

from baton.core.errors import BatonError
from baton_cli.flags import ServerSettings
from baton_cli.planner.workload import Workload

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=900)
_ROUTE = re.compile(r"(/v1(/chat)?(/completions)?)?/*$")


class _Choice(BaseModel):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    completion_tokens: int | None = None


class _Event(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: JsonValue = None


@dataclass
class Outcome:
    """Times count from the start of the run."""

    sent_s: float
    prompt_tokens: int
    output_tokens: int = 0
    chunks_s: list[float] = field(default_factory=list)
    error: str | None = None
    failed_s: float | None = None
    due_s: float = 0.0  # when the workload wanted it sent
    max_tokens: int = 0
    has_usage: bool = True  # or else its chunks were counted as tokens

    @property
    def ended_s(self) -> float:
        return self.chunks_s[-1] if self.failed_s is None else self.failed_s

    @property
    def ttft_s(self) -> float:
        return self.chunks_s[0] - self.sent_s

    @property
    def tpot_s(self) -> float:
        return (self.chunks_s[-1] - self.chunks_s[0]) / max(self.output_tokens - 1, 1)


async def run(
    server: ServerSettings,
    workload: Workload,
    concurrency: int | None = None,
    done: Callable[[Outcome], None] = lambda _: None,
) -> list[Outcome]:
    url = server.url if "://" in server.url else f"http://{server.url}"
    api = _ROUTE.sub("", url) + "/v1"
    headers = {"authorization": f"Bearer {server.api_key}"} if server.api_key else None
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=_TIMEOUT
    ) as http:
        model = server.served_model_name or await _first_model(http, api)
        places = asyncio.Semaphore(concurrency or len(workload.requests))
        started_s = time.perf_counter()

        def clock() -> float:
            return time.perf_counter() - started_s

        async def send(index: int) -> Outcome:
            request = workload.requests[index]
            body = _body(model, workload.prompt(index), request.output_tokens)
            outcome = Outcome(
                clock(),
                request.prompt_tokens,
                due_s=request.arrival_s,
                max_tokens=request.output_tokens,
            )
            try:
                async with http.post(f"{api}/completions", data=body) as response:
                    outcome.error = await _read(response, outcome, clock)
            except (aiohttp.ClientError, HttpProcessingError, TimeoutError, ValueError) as error:
                outcome.error = f"{type(error).__name__}: {error}"
            if outcome.error:
                outcome.failed_s = clock()
            places.release()
            done(outcome)
            return outcome

        tasks = []
        async with asyncio.TaskGroup() as group:  # so that an interruption fails no request
            for index, request in enumerate(workload.requests):
                await asyncio.sleep(request.arrival_s - clock())
                await places.acquire()
                tasks.append(group.create_task(send(index)))
        return [task.result() for task in tasks]


async def _first_model(http: aiohttp.ClientSession, api: str) -> str:
    try:
        async with http.get(f"{api}/models", raise_for_status=True) as response:
            return str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
        raise BatonError(
            f"cannot list {api}/models ({error}); check --url and --api-key"
        ) from error


def _body(model: str, prompt: list[int], output_tokens: int) -> aiohttp.BytesPayload:
    options = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
    fields = {"model": model, "prompt": prompt, "max_tokens": output_tokens, "stream": True}
    data = msgspec.json.encode(fields | options)  # `json` would hold up the streams for a while
    return aiohttp.BytesPayload(data, content_type="application/json")


async def _read(
    response: aiohttp.ClientResponse, outcome: Outcome, clock: Callable[[], float]
) -> str | None:
    """Fills in the outcome, and returns what went wrong if anything did."""
    if response.status != 200:
        return f"HTTP {response.status}: {(await response.text(errors='replace'))[:300]}"
    if response.content_type == "application/json":
        return f"the answer is not a stream: {(await response.text(errors='replace'))[:300]}"
    is_finished, usage, has_text = False, None, list[bool]()
    async for line in response.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
            continue
        try:
            event = _Event.model_validate_json(data)
        except ValidationError:
            return f"this is no chunk of a completion: {data[:300].decode(errors='replace')}"
        if event.error:
            return json.dumps(event.error)[:300]
        if event.choices:
            outcome.chunks_s.append(clock())
            has_text.append(bool(event.choices[0].text))
            is_finished = is_finished or bool(event.choices[0].finish_reason)
        usage = event.usage or usage
    if not is_finished:
        return "the stream ended without a finish_reason"
    _count(outcome, has_text, usage.completion_tokens if usage else None)
    return None


def _count(outcome: Outcome, has_text: list[bool], reported_tokens: int | None) -> None:
    """Leaves out the empty chunks with which some servers open and close a stream.

    A token may have no text either, so they go only while the chunks outnumber the tokens.
    """
    chunks_s = outcome.chunks_s
    tokens = reported_tokens or min(len(chunks_s), outcome.max_tokens)
    for end in (-1, 0):
        while len(chunks_s) > tokens and not has_text[end]:
            del chunks_s[end], has_text[end]
    outcome.output_tokens, outcome.has_usage = tokens, bool(reported_tokens)
