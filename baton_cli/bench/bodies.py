"""`baton bench bodies`: what a costly request takes, and what it does to another stream."""

import asyncio
import base64
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from itertools import pairwise
from threading import Event

import psutil
from PIL import Image

from baton_cli.api_client import CHAT_COMPLETIONS, COMPLETIONS, ApiClient, ApiError
from baton_cli.bench.harness import Report, column, running_cluster
from baton_cli.launch import launcher
from baton_cli.launch.launcher import LaunchPlan, ServeConfig

_Request = tuple[str, dict[str, object]]  # a path and a body
_MIB = 1 << 20
_MEMORY_SAMPLE_S = 0.01


def _completion(**fields: object) -> _Request:
    return COMPLETIONS, {"prompt": "a", "max_tokens": 8, **fields}


def _chat_with_png(mode: str, width: int, height: int) -> _Request:
    Image.new(mode, (width, height)).save(file := BytesIO(), "PNG")
    url = "data:;base64," + base64.b64encode(file.getvalue()).decode()
    part = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    return CHAT_COMPLETIONS, {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}


def _large_schema() -> dict[str, object]:
    field = {"type": "string", "description": "What this field means, in a few words."}
    group = {"type": "object", "properties": {f"field_{n}": field for n in range(32)}}
    return {"type": "object", "properties": {f"group_{n}": group for n in range(40)}}


# Each is built only when its turn comes, since some take many megabytes.
WORKLOADS: dict[str, Callable[[], _Request]] = {
    "An ordinary request": _completion,
    "`n: 128`, 500 tokens": lambda: _completion(prompt=[4] * 500, n=128),
    "A small schema": lambda: _completion(guided_json={"type": "object"}),
    "A schema of 100 KiB": lambda: _completion(guided_json=_large_schema()),
    "40,000 names in `required`": lambda: _completion(
        guided_json={"required": [f"k{n}" for n in range(40_000)]}
    ),
    "A pattern of `a?` 40,000 times": lambda: _completion(guided_regex="a?" * 40_000),
    "A pattern with 2^30 states, `n: 128`": lambda: _completion(guided_regex=".*[a-m].{30}", n=128),
    "`/tokenize` of 1 MiB": lambda: ("/tokenize", {"prompt": "Some words here " * (_MIB // 16)}),
    "`/tokenize` of 15 MiB": lambda: ("/tokenize", {"prompt": "a b " * (15 * _MIB // 4)}),
    "`n: 128`, `prompt_logprobs: 20`, 4,000 tokens": lambda: _completion(
        prompt=[5] * 4000, n=128, prompt_logprobs=20
    ),
    "`n: 128`, `prompt_logprobs: 20`, 500 tokens": lambda: _completion(
        prompt=[5] * 500, n=128, prompt_logprobs=20
    ),
    "16 MiB of `[[]]` in an unknown field": lambda: _completion(x=[[[]]] * (3 * _MIB)),
    "The same in an operator's body": lambda: ("/v1/resume", {"x": [[[]]] * (3 * _MIB)}),
    "A million bad keys in `logit_bias`": lambda: _completion(
        logit_bias={f"k{n}": "x" for n in range(1_000_000)}
    ),
    "A PNG of 1 x 60,000,000": lambda: _chat_with_png("1", 1, 60_000_000),
    "A transparent PNG of 8,192 x 8,192": lambda: _chat_with_png("RGBA", 8192, 8192),
}


@dataclass(frozen=True)
class BodyCost:
    """What one request cost the cluster."""

    body: str = column("Body")
    status: int = column("Status")
    answer_s: float = column("Answer", "{:.2f} s")
    longest_gap_s: float = column("Gap", "{:.2f} s")  # in another stream that ran meanwhile
    growth_bytes: int = column("Growth", lambda size: f"{size // _MIB} MiB")  # of all processes


def run(config: ServeConfig) -> Report:
    plan = launcher.prepare(config)
    return Report.of_rows(launcher.describe(plan), asyncio.run(_measure_all(plan)))


async def _measure_all(plan: LaunchPlan) -> list[BodyCost]:
    async with running_cluster(plan) as cluster:
        return [await _measure(cluster.client, name) for name in WORKLOADS]


async def _measure(client: ApiClient, name: str) -> BodyCost:
    path, fields = WORKLOADS[name]()
    body = BytesIO(json.dumps(fields, separators=(",", ":")).encode())
    del fields  # or the garbage collector's walks over it would show as gaps
    chunks_s, got_chunk, is_answered = list[float](), asyncio.Event(), Event()

    async def stream_forever() -> None:
        _, fields = _completion(max_tokens=1000, ignore_eos=True, stream=True)
        while True:
            async with client.stream(COMPLETIONS, json.dumps(fields).encode()) as chunks:
                async for _chunk in chunks:
                    chunks_s.append(time.monotonic())
                    got_chunk.set()

    async with asyncio.TaskGroup() as tasks:
        streaming = tasks.create_task(stream_forever())
        await got_chunk.wait()
        rss_before = {each: each.memory_info().rss for each in _cluster_processes()}
        growth = tasks.create_task(asyncio.to_thread(_peak_growth_bytes, rss_before, is_answered))
        started_s, status = time.monotonic(), 200
        try:
            await client.record(path, body)
        except ApiError as error:
            if error.status is None:
                raise
            status = error.status
        finally:
            is_answered.set()
        answer_s = time.monotonic() - started_s
        got_chunk.clear()
        await got_chunk.wait()
        streaming.cancel()
    gap_s = max(later - earlier for earlier, later in pairwise(chunks_s))
    return BodyCost(name, status, answer_s, gap_s, growth.result())


def _cluster_processes() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _peak_growth_bytes(rss_before: dict[psutil.Process, int], stop: Event) -> int:
    """Samples memory until `stop`. A newly forked process counts only its private memory."""
    peak_bytes = 0
    while not stop.wait(_MEMORY_SAMPLE_S):
        total_bytes = 0
        for process in _cluster_processes():
            with suppress(psutil.NoSuchProcess):
                if process in rss_before:
                    total_bytes += max(process.memory_info().rss - rss_before[process], 0)
                else:
                    total_bytes += process.memory_full_info().uss
        peak_bytes = max(peak_bytes, total_bytes)
    return peak_bytes
