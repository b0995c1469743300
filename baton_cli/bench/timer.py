"""Times set pieces of work at the HTTP endpoint of a cluster that does nothing else."""

import asyncio
import json
import random
import statistics
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import aiohttp

from baton.core.errors import BatonError
from baton_cli.launch import launcher

WINDOWS, WINDOW_STEPS = 5, 32
_SETTLING_STEPS = 8
_MAX_TOKENS = 1024  # the first stream of a batch runs for as long as the others take to start


class UnfitError(Exception):
    """The cluster has no room for this work."""


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0


class Steady(NamedTuple):
    step_s: float
    context: float  # the mean, in tokens
    idle_share: float  # of the decoding device's time


class Hits(NamedTuple):
    """Of all nodes: the tokens found on the device, and in host memory."""

    hit_tokens: int
    host_hit_tokens: int


class FirstToken(NamedTuple):
    time_s: float
    cached_tokens: int
    hits: Hits


class _Counters(NamedTuple):
    """Of the nodes that decode."""

    busy_s: float
    idle_s: float
    preemptions: int


@dataclass
class _Stream:
    """It is parsed afterwards, so that the client keeps up with any batch."""

    arrivals: list[tuple[float, bytes]] = field(default_factory=list)
    events: int = 0
    is_over: bool = False
    news: asyncio.Event = field(default_factory=asyncio.Event)

    async def until(self, events: int) -> None:
        while self.events < events and not self.is_over:
            self.news.clear()
            await self.news.wait()

    def token_times_s(self) -> list[float]:
        return [at_s for at_s, event in self.parsed() for _ in event["choices"][0]["token_ids"]]

    def parsed(self) -> Iterator[tuple[float, Any]]:
        rest = b""
        for time_s, data in self.arrivals:
            *lines, rest = (rest + data).split(b"\n")
            for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
                if "error" in event:
                    raise BatonError(f"a request failed: {event['error']['message']}")
                yield time_s, event


class Timer:
    def __init__(self, http: aiohttp.ClientSession, vocab_size: int, max_model_len: int) -> None:
        self.max_model_len = max_model_len
        self._http = http
        self._vocab = range(vocab_size)
        self._random = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(self._vocab, k=length)

    async def first_token(self, prompt: list[int]) -> FirstToken:
        """It asks for no token ids, since the first chunk would then repeat the prompt's."""
        options = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps({"prompt": prompt, "max_tokens": 1, "temperature": 0, **options}).encode()
        stream, before = _Stream(), await self._hits()
        started_s = time.perf_counter()
        await self._read(body, stream)
        hits = Hits(*(now - then for now, then in zip(await self._hits(), before, strict=True)))
        (first_s, _), *_, (_, last) = stream.parsed()
        cached_tokens = last["usage"]["prompt_tokens_details"]["cached_tokens"]
        return FirstToken(first_s - started_s, cached_tokens, hits)

    async def first_tokens_s(self, prompts: int, length: int, runs: int) -> float:
        """From sending new prompts at once until all are answered: the median, after a warm-up."""
        batches = [[self._body(length, 1) for _ in range(prompts)] for _ in range(runs + 1)]
        times_s = []
        for bodies in batches:
            streams, started_s = [_Stream() for _ in bodies], time.perf_counter()
            await asyncio.gather(*map(self._read, bodies, streams))
            times_s.append(max(stream.token_times_s()[0] for stream in streams) - started_s)
        return statistics.median(times_s[1:])

    async def chat_s(self, question: str, tokens: int, sampling: Sampling) -> float:
        """Until the last token of an answer."""
        body = {"messages": [{"role": "user", "content": question}], "max_tokens": tokens}
        body |= sampling._asdict() | {"ignore_eos": True, "stream": True}
        started_s = time.perf_counter()
        async with self._http.post("/v1/chat/completions", json=body) as response:
            if not (text := await response.text()).endswith("data: [DONE]\n\n"):
                raise BatonError(f"a request failed: {text[-300:]}")
        return time.perf_counter() - started_s

    async def decode(self, batch: int, context: int, sampling: Sampling) -> Steady:
        """Starts the streams, and times their steps once all are running."""
        steps = WINDOWS * WINDOW_STEPS
        if context + _MAX_TOKENS > self.max_model_len:
            raise UnfitError(f"it needs a --max-model-len of {context + _MAX_TOKENS:,}")
        bodies = [self._body(context, _MAX_TOKENS, sampling) for _ in range(batch)]
        streams = [_Stream() for _ in bodies]
        readers = asyncio.gather(*map(self._read, bodies, streams))
        for stream in streams:
            await stream.until(_SETTLING_STEPS)
        before, begun_s = await self._counters(), time.perf_counter()
        for stream, events in [(stream, stream.events + steps + 1) for stream in streams]:
            await stream.until(events)
        after, is_whole = await self._counters(), not any(stream.is_over for stream in streams)
        readers.cancel()
        [outcome] = await asyncio.gather(readers, return_exceptions=True)
        if isinstance(outcome, Exception):
            raise outcome

        answers = [stream.token_times_s() for stream in streams]
        if not is_whole or after.preemptions > before.preemptions:
            raise UnfitError("the KV pool or --max-num-seqs does not hold all streams at once")
        firsts = [bisect_left(times_s, begun_s) for times_s in answers]
        windows_s = [
            end_s - start_s
            for times_s, first in zip(answers, firsts, strict=True)
            for start_s, end_s in pairwise(times_s[first : first + steps + 1 : WINDOW_STEPS])
        ]
        busy_s, idle_s = after.busy_s - before.busy_s, after.idle_s - before.idle_s
        return Steady(
            step_s=statistics.median(windows_s) / WINDOW_STEPS,
            context=context + statistics.mean(firsts) + steps / 2,
            idle_share=idle_s / (busy_s + idle_s),
        )

    def _body(self, length: int, max_tokens: int, sampling: Sampling | None = None) -> bytes:
        request = {
            "prompt": self.prompt(length),
            "max_tokens": max_tokens,
            **(sampling or Sampling())._asdict(),
            **dict.fromkeys(("ignore_eos", "return_token_ids", "stream"), True),
        }
        return json.dumps(request).encode()

    async def _read(self, body: bytes, stream: _Stream) -> None:
        try:
            async with self._http.post("/v1/completions", data=body) as response:
                if not response.ok:
                    raise BatonError(f"a request failed: {await response.text()}")
                async for data in response.content.iter_any():
                    stream.arrivals.append((time.perf_counter(), data))
                    stream.events += data.count(b"\n\n")
                    stream.news.set()
        finally:
            stream.is_over = True
            stream.news.set()

    async def _nodes(self) -> Any:
        async with self._http.get("/cluster", raise_for_status=True) as response:
            return (await response.json())["nodes"]

    async def _hits(self) -> Hits:
        nodes = await self._nodes()
        return Hits(*(sum(node[name] for node in nodes) for name in Hits._fields))

    async def _counters(self) -> _Counters:
        nodes = [node for node in await self._nodes() if node["role"] != "prefill"]
        return _Counters(*(sum(node[name] for node in nodes) for name in _Counters._fields))


@asynccontextmanager
async def timing(plan: launcher.LaunchPlan) -> AsyncIterator[Timer]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=900)
    with launcher.listen(plan.serve_config.router.host, plan.serve_config.router.port) as listener:
        url = launcher.url_of(listener)
        async with (
            launcher.launch(plan, listener) as cluster,
            aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http,
        ):
            yield Timer(http, plan.config.vocab_size, cluster.max_model_len)
