"""What the router spends on a streamed token, beside an ASGI app that only sends chunks."""

import asyncio
import json
import random
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import psutil

from baton.checkpoint.tokenizer import tokenizer_digest
from baton.core.errors import BatonError
from baton.core.settings import RouterSettings
from baton_cli.bench.specs import STAND_IN, BareAppSpec, StandInSpec
from baton_cli.launch import launcher
from baton_cli.launch.child_process import ChildProcess
from router.spec import RouterSpec

STREAMS = 256
PROMPT_TOKENS = 128
ANSWER_TOKENS = 200
ROUNDS = 3  # after one to warm up
STEP_S = 0.02  # about a GPU's, at this many streams

_SETTINGS = RouterSettings(port=0, served_model_name=STAND_IN)


@dataclass(frozen=True)
class Comparison:
    """Tokens that share a chunk count as one, so falling behind gains the router nothing."""

    tokens_per_cpu_s: float
    bare_tokens_per_cpu_s: float
    tokens_per_chunk: float  # the router's: 1 if it kept pace

    @property
    def share(self) -> float:
        return self.tokens_per_cpu_s / self.bare_tokens_per_cpu_s


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process

    def cpu_s(self) -> float:
        """Of all its threads, the kernel's work for them included."""
        times = self.process.cpu_times()
        return times.user + times.system


class _Run(NamedTuple):
    answers: list[list[str]]  # each stream's chunks
    cpu_s: float  # the server's, from the first request to the last byte


def compare(plan: launcher.LaunchPlan) -> Comparison:
    """The real router with the plan's tokenizer, on a stand-in for a node. No model runs."""
    return asyncio.run(_compare(plan))


async def _compare(plan: launcher.LaunchPlan) -> Comparison:
    prompt = random.Random(0).choices(range(plan.config.vocab_size), k=PROMPT_TOKENS)
    fields = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
    body = json.dumps(fields).encode()
    async with _router_on_stand_in(plan) as router:
        answers, _ = await _load(router, body)  # warms it up, and gives the bare app its chunks
        async with _bare_app(max(answers, key=len)) as bare:
            await _load(bare, body)
            # In turns, so that whatever else the host does weighs on both.
            runs = [await _load(server, body) for server in (router, bare) * ROUNDS]
    (chunks, cpu_s), (bare_chunks, bare_cpu_s) = _total(runs[::2]), _total(runs[1::2])
    tokens = ROUNDS * STREAMS * ANSWER_TOKENS
    return Comparison(chunks / cpu_s, bare_chunks / bare_cpu_s, tokens / chunks)


def _total(runs: list[_Run]) -> tuple[int, float]:
    chunks = sum(len(answer) for run in runs for answer in run.answers)
    return chunks, sum(run.cpu_s for run in runs)


async def _load(server: Server, body: bytes) -> _Run:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:

        async def stream() -> str:
            async with http.post(f"{server.url}/v1/completions", data=body) as response:
                return await response.text()

        before_s = server.cpu_s()
        texts = await asyncio.gather(*(stream() for _ in range(STREAMS)))
        cpu_s = server.cpu_s() - before_s
    return _Run(list(map(_chunks, texts)), cpu_s)


def _chunks(text: str) -> list[str]:
    *events, last = text.removesuffix("\n\n").split("\n\n")
    if last != "data: [DONE]":
        raise BatonError(f"a stream of the benchmark failed: {last[:300]}")
    return [f"{event}\n\n" for event in events]


@asynccontextmanager
async def _router_on_stand_in(plan: launcher.LaunchPlan) -> AsyncIterator[Server]:
    async with AsyncExitStack() as stack:
        tokenizer = tokenizer_digest(plan.config.folder)
        node_spec = StandInSpec(tokenizer, plan.config.vocab_size, STEP_S, plan.credentials)
        node = await ChildProcess.start(
            "baton_cli.bench.entrypoints.fake_node", STAND_IN, node_spec
        )
        stack.push_async_callback(node.stop)
        listener = stack.enter_context(launcher.listen(_SETTINGS.host, _SETTINGS.port))
        spec = RouterSpec(STAND_IN, plan.config, _SETTINGS, listener.fileno(), plan.credentials)
        router = await ChildProcess.start(
            "baton_cli.launch.entrypoints.router", "router", spec, descriptors=[listener.fileno()]
        )
        stack.push_async_callback(router.stop)
        router.send([await node.receive(str)])
        await router.receive(int)
        yield Server(launcher.url_of(listener), psutil.Process(router.pid))


@asynccontextmanager
async def _bare_app(chunks: list[str]) -> AsyncIterator[Server]:
    with launcher.listen(_SETTINGS.host, _SETTINGS.port) as listener:
        spec = BareAppSpec(tuple(chunks), STEP_S, listener.fileno())
        app = await ChildProcess.start(
            "baton_cli.bench.entrypoints.bare_app",
            "bare app",
            spec,
            descriptors=[listener.fileno()],
        )
        try:
            await app.receive(bool)
            yield Server(launcher.url_of(listener), psutil.Process(app.pid))
        finally:
            await app.stop()
