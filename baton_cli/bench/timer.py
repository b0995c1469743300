"""Times prefills and decode steps at the HTTP endpoint of an otherwise idle cluster."""

import asyncio
import json
import random
import time
from bisect import bisect_left
from collections.abc import Sequence
from itertools import cycle, islice, pairwise
from statistics import mean, median
from typing import NamedTuple

from pydantic import BaseModel, JsonValue

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton_cli.api_client import COMPLETIONS, ApiClient, RecordedStream

_WINDOWS, _WINDOW_STEPS = 5, 32
_SETTLING_STEPS = 8  # that every stream takes before the timing begins
_DECODE_MAX_TOKENS = 1024  # the first stream of a batch must last until the others have started


class DoesNotFitError(BatonError):
    """The cluster's limits leave no room for a workload."""


class Decode(NamedTuple):
    """A workload: `batch` streams that decode together, after prompts of `prompt_tokens`."""

    batch: int
    prompt_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0

    def __str__(self) -> str:
        return f"Decode, batch {self.batch}, after {self.prompt_tokens:,} tokens"


class Prefill(NamedTuple):
    """A workload: `prompts` new prompts sent at once, each for a single output token."""

    prompts: int
    prompt_tokens: int
    runs: int = 5  # after one to warm up

    def __str__(self) -> str:
        return f"Prefill, {self.prompts} of {self.prompt_tokens:,} tokens"


class DecodeTiming(NamedTuple):
    """The steady state of a decode workload."""

    step_s: float
    kv_tokens: int  # that a step reads, at the streams' mean length


class NodeCounters(BaseModel):
    """The fields of a node's entry in `/cluster` that benchmarks read."""

    id: str
    role: NodeRole
    pids: list[int]
    blocks: dict[str, int]
    busy_s: float
    idle_s: float
    preemptions: int
    hit_tokens: int
    host_hit_tokens: int
    store: dict[str, JsonValue] | None = None


class _ClusterCounters(BaseModel):
    nodes: list[NodeCounters]


class ClusterTimer:
    """Sends workloads of random token ids to one cluster, and times the streamed answers."""

    def __init__(self, client: ApiClient, vocab_size: int, max_model_len: int) -> None:
        self.client = client
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self.idle_shares: list[float] = []  # of the decoding device's time, in each decode workload
        self._random = random.Random(0)

    def random_prompt(self, length: int) -> list[int]:
        return self._random.choices(range(self.vocab_size), k=length)

    async def nodes(self) -> list[NodeCounters]:
        return (await self.client.get("/cluster", _ClusterCounters)).nodes

    async def time_prefill(self, work: Prefill) -> float:
        """Returns the median seconds from sending the prompts to the last of their first tokens."""
        batches = [self._bodies(work.prompts, work.prompt_tokens, 1) for _ in range(work.runs + 1)]
        times_s = []
        for bodies in batches:
            started_s = time.perf_counter()
            streams = await asyncio.gather(*(self.client.record(COMPLETIONS, b) for b in bodies))
            times_s.append(max(_token_times_s(stream)[0] for stream in streams) - started_s)
        return median(times_s[1:])

    async def time_decode(self, work: Decode, models: Sequence[str] = ()) -> DecodeTiming:
        """Starts the streams, and times windows of steps in each of them once all are running.

        The streams take turns at naming the `models`, if there are any.
        """
        batch, prompt_tokens, temperature, top_p = work
        steps = _WINDOWS * _WINDOW_STEPS
        if (needed := prompt_tokens + _DECODE_MAX_TOKENS) > self.max_model_len:
            raise DoesNotFitError(f"it needs a --max-model-len of {needed:,}")
        bodies = self._bodies(batch, prompt_tokens, _DECODE_MAX_TOKENS, temperature, top_p, models)
        streams = [RecordedStream() for _ in bodies]
        readers = asyncio.gather(*map(self.client.record, [COMPLETIONS] * batch, bodies, streams))
        for stream in streams:
            await stream.wait_for(_SETTLING_STEPS)
        before, started_s = await self.nodes(), time.perf_counter()
        for stream, num_events in [(each, each.num_events + steps + 1) for each in streams]:
            await stream.wait_for(num_events)
        after, any_finished = await self.nodes(), any(stream.is_finished for stream in streams)
        readers.cancel()
        [outcome] = await asyncio.gather(readers, return_exceptions=True)
        if isinstance(outcome, Exception):
            raise outcome

        token_times_s = [_token_times_s(stream) for stream in streams]
        busy_s, idle_s, preemptions = (
            _decoders_total(after, name) - _decoders_total(before, name)
            for name in ("busy_s", "idle_s", "preemptions")
        )
        if any_finished or preemptions:
            raise DoesNotFitError("the KV pool or --max-num-seqs does not hold all streams at once")
        first_timed = [bisect_left(times_s, started_s) for times_s in token_times_s]
        windows_s = [
            end_s - start_s
            for times_s, first in zip(token_times_s, first_timed, strict=True)
            for start_s, end_s in pairwise(times_s[first : first + steps + 1 : _WINDOW_STEPS])
        ]
        context = prompt_tokens + mean(first_timed) + steps / 2
        self.idle_shares.append(idle_s / (busy_s + idle_s))
        return DecodeTiming(median(windows_s) / _WINDOW_STEPS, round(batch * context))

    def _bodies(
        self,
        count: int,
        length: int,
        max_tokens: int,
        temperature: float = 0.0,
        top_p: float = 1.0,
        models: Sequence[str] = (),
    ) -> list[bytes]:
        fields = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
        fields |= {"ignore_eos": True, "return_token_ids": True, "stream": True}
        names = islice(cycle([{"model": model} for model in models] or [{}]), count)
        bodies = ({"prompt": self.random_prompt(length), **name, **fields} for name in names)
        return [json.dumps(body).encode() for body in bodies]


def _token_times_s(stream: RecordedStream) -> list[float]:
    choices = ((time_s, each) for time_s, chunk in stream.chunks() for each in chunk.choices or ())
    return [time_s for time_s, choice in choices for _ in choice.token_ids or ()]


def _decoders_total(nodes: Sequence[NodeCounters], counter: str) -> float:
    return float(sum(getattr(node, counter) for node in nodes if node.role is not NodeRole.PREFILL))
