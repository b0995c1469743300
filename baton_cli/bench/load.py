"""Sends a workload to an OpenAI-compatible server, and notes when each token comes."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp

from baton.core.errors import BatonError
from baton_cli.bench.settings import ServerSettings
from baton_cli.bench.workload import Workload

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=900)


@dataclass
class Outcome:
    """Times count from the start of the run."""

    sent_s: float
    prompt_tokens: int
    output_tokens: int = 0
    chunks_s: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def ended_s(self) -> float:
        return (self.chunks_s or [self.sent_s])[-1]

    @property
    def ttft_s(self) -> float:
        return self.chunks_s[0] - self.sent_s

    @property
    def tpot_s(self) -> float:
        return (self.chunks_s[-1] - self.chunks_s[0]) / max(self.output_tokens - 1, 1)


async def run(
    server: ServerSettings, workload: Workload, concurrency: int | None, done: Callable[[], None]
) -> list[Outcome]:
    url = server.url if "://" in server.url else f"http://{server.url}"
    api = url.rstrip("/").removesuffix("/v1") + "/v1"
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
            outcome = Outcome(clock(), request.prompt_tokens)
            try:
                async with http.post(f"{api}/completions", data=body) as response:
                    outcome.error = await _read(response, outcome, clock)
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                outcome.error = f"{type(error).__name__}: {error}"
            places.release()
            done()
            return outcome

        tasks = []
        for index, request in enumerate(workload.requests):
            await asyncio.sleep(request.arrival_s - clock())
            await places.acquire()
            tasks.append(asyncio.create_task(send(index)))
        return await asyncio.gather(*tasks)


async def _first_model(http: aiohttp.ClientSession, api: str) -> str:
    try:
        async with http.get(f"{api}/models", raise_for_status=True) as response:
            return str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
        raise BatonError(
            f"cannot list {api}/models ({error}); check --url and --api-key"
        ) from error


def _body(model: str, prompt: list[int], output_tokens: int) -> aiohttp.JsonPayload:
    options = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
    fields = {"model": model, "prompt": prompt, "max_tokens": output_tokens, "stream": True}
    return aiohttp.JsonPayload(fields | options)


async def _read(
    response: aiohttp.ClientResponse, outcome: Outcome, clock: Callable[[], float]
) -> str | None:
    """Fills in the outcome, and returns what went wrong if anything did."""
    if response.status != 200:
        return f"HTTP {response.status}: {(await response.text())[:300]}"
    is_finished = False
    async for line in response.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        event = json.loads(line[5:])
        if event.get("error"):
            return json.dumps(event["error"])[:300]
        if event.get("choices"):
            outcome.chunks_s.append(clock())
            is_finished = is_finished or bool(event["choices"][0].get("finish_reason"))
        usage = event.get("usage") or {}
        outcome.output_tokens = usage.get("completion_tokens") or max(
            outcome.output_tokens, len(outcome.chunks_s)
        )
    return None if is_finished else "the stream ended without a finish_reason"
