"""What the router spends on a streamed token, beside an ASGI app that only sends chunks."""

import asyncio
import json
import random
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
import psutil

from baton.core.errors import BatonError
from baton.core.settings import RouterSettings
from baton_cli import launcher
from baton_cli.children.pipes import Child
from baton_cli.children.specs import STAND_IN, BareAppSpec, RouterSpec, StandInSpec

STREAMS = 256
PROMPT_TOKENS = 128
ANSWER_TOKENS = 200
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


def compare(plan: launcher.Plan) -> Comparison:
    """The real router with the plan's tokenizer, on a stand-in for a node. No model runs."""
    return asyncio.run(_compare(plan))


async def _compare(plan: launcher.Plan) -> Comparison:
    prompt = random.Random(0).choices(range(plan.config.vocab_size), k=PROMPT_TOKENS)
    fields = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
    body = json.dumps(fields).encode()
    async with router_on_stand_in(plan) as router:
        answers, cpu_s = await _load(router, body)
    async with _bare_app(max(answers, key=len)) as bare:
        bare_answers, bare_cpu_s = await _load(bare, body)
    chunks, bare_chunks = sum(map(len, answers)), sum(map(len, bare_answers))
    return Comparison(chunks / cpu_s, bare_chunks / bare_cpu_s, STREAMS * ANSWER_TOKENS / chunks)


async def _load(server: Server, body: bytes) -> tuple[list[list[str]], float]:
    """Each stream's chunks, and the server's CPU time from the first request to the last byte."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:

        async def stream() -> str:
            async with http.post(f"{server.url}/v1/completions", data=body) as response:
                return await response.text()

        before_s = server.cpu_s()
        texts = await asyncio.gather(*(stream() for _ in range(STREAMS)))
        cpu_s = server.cpu_s() - before_s
    return list(map(_chunks, texts)), cpu_s


def _chunks(text: str) -> list[str]:
    *events, last = text.removesuffix("\n\n").split("\n\n")
    if last != "data: [DONE]":
        raise BatonError(f"a stream of the benchmark failed: {last[:300]}")
    return [f"{event}\n\n" for event in events]


@asynccontextmanager
async def router_on_stand_in(plan: launcher.Plan) -> AsyncIterator[Server]:
    async with AsyncExitStack() as stack:
        node_spec = StandInSpec(plan.config.vocab_size, STEP_S, plan.credentials)
        node = await Child.start("stand_in", STAND_IN, node_spec)
        stack.push_async_callback(node.stop)
        listener = stack.enter_context(launcher.listen(_SETTINGS))
        spec = RouterSpec(STAND_IN, plan.config, _SETTINGS, listener.fileno(), plan.credentials)
        router = await Child.start("router", "router", spec, descriptors=[listener.fileno()])
        stack.push_async_callback(router.stop)
        router.tell([await node.report(str)])
        await router.report(int)
        yield Server(launcher.url_of(listener), psutil.Process(router.pid))


@asynccontextmanager
async def _bare_app(chunks: list[str]) -> AsyncIterator[Server]:
    with launcher.listen(_SETTINGS) as listener:
        spec = BareAppSpec(tuple(chunks), STEP_S, listener.fileno())
        app = await Child.start("bare_app", "bare app", spec, descriptors=[listener.fileno()])
        try:
            await app.report(bool)
            yield Server(launcher.url_of(listener), psutil.Process(app.pid))
        finally:
            await app.stop()
