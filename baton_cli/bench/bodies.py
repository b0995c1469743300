"""`baton bench bodies`: what a costly request takes, and what it does to another stream."""

import asyncio
import base64
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from io import BytesIO
from itertools import pairwise
from threading import Event

import aiohttp
import psutil
from PIL import Image
from rich.console import Console
from rich.table import Table

from baton_cli.launch import launcher

_Fields = dict[str, object]
_TEXT, _CHAT, _MIB = "/v1/completions", "/v1/chat/completions", 1 << 20
_SAMPLE_S = 0.01


def _shaped(**fields: object) -> _Fields:
    return {"prompt": "a", "max_tokens": 8, **fields}


def _picture(mode: str, width: int, height: int) -> _Fields:
    Image.new(mode, (width, height)).save(file := BytesIO(), "PNG")
    url = "data:;base64," + base64.b64encode(file.getvalue()).decode()
    part = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    return {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}


def _large_schema() -> _Fields:
    field = {"type": "string", "description": "What this field means, in a few words."}
    group = {"type": "object", "properties": {f"field_{n}": field for n in range(32)}}
    return {"type": "object", "properties": {f"group_{n}": group for n in range(40)}}


BODIES: dict[str, tuple[str, Callable[[], _Fields]]] = {
    "An ordinary request": (_TEXT, _shaped),
    "`n: 128`, 500 tokens": (_TEXT, lambda: _shaped(prompt=[4] * 500, n=128)),
    "A small schema": (_TEXT, lambda: _shaped(guided_json={"type": "object"})),
    "A schema of 100 KiB": (_TEXT, lambda: _shaped(guided_json=_large_schema())),
    "40,000 names in `required`": (
        _TEXT,
        lambda: _shaped(guided_json={"required": [f"k{n}" for n in range(40_000)]}),
    ),
    "A pattern of `a?` 40,000 times": (_TEXT, lambda: _shaped(guided_regex="a?" * 40_000)),
    "A pattern with 2^30 states, `n: 128`": (
        _TEXT,
        lambda: _shaped(guided_regex=".*[a-m].{30}", n=128),
    ),
    "`/tokenize` of 1 MiB": ("/tokenize", lambda: {"prompt": "Some words here " * (_MIB // 16)}),
    "`/tokenize` of 15 MiB": ("/tokenize", lambda: {"prompt": "a b " * (15 * _MIB // 4)}),
    "`n: 128`, `prompt_logprobs: 20`, 4,000 tokens": (
        _TEXT,
        lambda: _shaped(prompt=[5] * 4000, n=128, prompt_logprobs=20),
    ),
    "`n: 128`, `prompt_logprobs: 20`, 500 tokens": (
        _TEXT,
        lambda: _shaped(prompt=[5] * 500, n=128, prompt_logprobs=20),
    ),
    "16 MiB of `[[]]` in an unknown field": (_TEXT, lambda: _shaped(x=[[[]]] * (3 * _MIB))),
    "The same in an operator's body": ("/v1/resume", lambda: {"x": [[[]]] * (3 * _MIB)}),
    "A million bad keys in `logit_bias`": (
        _TEXT,
        lambda: _shaped(logit_bias={f"k{n}": "x" for n in range(1_000_000)}),
    ),
    "A PNG of 1 x 60,000,000": (_CHAT, lambda: _picture("1", 1, 60_000_000)),
    "A transparent PNG of 8,192 x 8,192": (_CHAT, lambda: _picture("RGBA", 8192, 8192)),
}


@dataclass(frozen=True)
class Cost:
    body: str
    status: int
    answer_s: float
    longest_gap_s: float  # in another stream, meanwhile
    growth_bytes: int  # at the peak, in all the cluster's processes together


def report(order: launcher.ServeConfig, as_json: bool) -> None:
    plan = launcher.prepare(order)
    costs = asyncio.run(_measure_all(plan))
    if as_json:
        print(json.dumps({"cluster": launcher.describe(plan), "costs": list(map(asdict, costs))}))
        return
    table = Table("Body", "Status", "Answer", "Gap", "Growth", caption=launcher.describe(plan))
    for each in costs:
        times = f"{each.answer_s:.2f} s", f"{each.longest_gap_s:.2f} s"
        table.add_row(each.body, str(each.status), *times, f"{each.growth_bytes >> 20} MiB")
    Console().print(table)


async def _measure_all(plan: launcher.LaunchPlan) -> list[Cost]:
    with launcher.listen(plan.serve_config.router.host, 0) as listener:
        url = launcher.url_of(listener)
        async with launcher.launch(plan, listener), aiohttp.ClientSession(url) as http:
            return [await _measure(http, name) for name in BODIES]


async def _measure(http: aiohttp.ClientSession, name: str) -> Cost:
    path, fields = BODIES[name]
    data = BytesIO(json.dumps(fields(), separators=(",", ":")).encode())
    chunks_s, has_chunk, has_ended = list[float](), asyncio.Event(), Event()

    async def stream() -> None:
        body = _shaped(max_tokens=1000, ignore_eos=True, stream=True)
        while True:
            async with http.post(_TEXT, json=body, raise_for_status=True) as response:
                async for _ in response.content.iter_any():
                    chunks_s.append(time.monotonic())
                    has_chunk.set()

    async with asyncio.TaskGroup() as tasks:
        streaming = tasks.create_task(stream())
        await has_chunk.wait()
        before = {each: each.memory_info().rss for each in _cluster()}
        growth = tasks.create_task(asyncio.to_thread(_peak_growth, before, has_ended))
        start_s = time.monotonic()
        try:
            async with http.post(path, data=data) as response:
                async for _ in response.content.iter_any():
                    pass
        finally:
            has_ended.set()
        answer_s = time.monotonic() - start_s
        has_chunk.clear()
        await has_chunk.wait()
        streaming.cancel()
    gap_s = max(later - earlier for earlier, later in pairwise(chunks_s))
    return Cost(name, response.status, answer_s, gap_s, growth.result())


def _cluster() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _peak_growth(before: dict[psutil.Process, int], has_ended: Event) -> int:
    """Of a new process it counts the private memory, since a worker shares the rest."""
    peak_bytes = 0
    while not has_ended.wait(_SAMPLE_S):
        total_bytes = 0
        for process in _cluster():
            with suppress(psutil.NoSuchProcess):
                if process in before:
                    total_bytes += max(process.memory_info().rss - before[process], 0)
                else:
                    total_bytes += process.memory_full_info().uss
        peak_bytes = max(peak_bytes, total_bytes)
    return peak_bytes
