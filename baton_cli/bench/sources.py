"""`baton bench sources`: what KV from a peer or from the store saves, for a prompt and a move."""

import asyncio
import json
import os
import signal
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from pydantic import BaseModel

from baton.core.cache_sources import CacheSource
from baton.core.errors import BatonError
from baton.core.kv_store import mooncake_master
from baton.core.units import GIB
from baton_cli.api_client import COMPLETIONS, RecordedStream
from baton_cli.bench.harness import Report, Skipped, column, running_cluster, with_mixed_nodes
from baton_cli.bench.settings import SourceSettings
from baton_cli.bench.timer import ClusterTimer, NodeCounters
from baton_cli.launch import launcher
from baton_cli.launch.launcher import LaunchPlan, ServeConfig

_POOL_PROMPTS = 2  # that a node's pool holds
_STORED_PROMPTS = 4  # they take turns, so each has left the pool when it comes again
_SETTLING_TOKENS = 16  # that a stream gets before its node is drained or killed
_MIN_SHARE = 0.95  # of a prompt's tokens, from the source that is timed
_STORE_POLL_S = 0.1  # a node announces the end of its writes only in /cluster


@dataclass(frozen=True)
class _Row:
    """One workload's time with one source of KV."""

    work: str = column("Work")
    kv: str = column("KV")
    measured_ms: float = column("Measured", "{:,.1f} ms")
    share: float = column("Of computing", "{:.3f}")
    speed_up: float = column("Speed-up", "{:.2f}")


class _Attempt(BaseModel):
    decode_node: str
    moved_from: str | None


class _Cache(BaseModel):
    tokens: dict[CacheSource, int]


class _Record(BaseModel):
    """The fields of `/requests/{id}` that show whether a request went as it was meant to."""

    attempts: list[_Attempt]
    cache: _Cache


def run(config: ServeConfig, settings: SourceSettings) -> Report:
    plan = with_mixed_nodes(launcher.prepare(config), 2)
    first_tokens_ms, gaps_ms = asyncio.run(_time_two_nodes(plan, settings))
    skipped = []
    with _own_store(config.engine.kv_store) as store:
        timing = _time_store(with_mixed_nodes(plan), settings, store)
        try:
            first_tokens_ms["store"] = asyncio.run(timing)
        except BatonError as error:
            skipped.append(Skipped("First token from the store", str(error)))
    length = f"{settings.input_len:,} tokens"
    works = {f"First token, {length}": first_tokens_ms, f"Longest gap, after {length}": gaps_ms}
    rows = [
        _Row(work, kv, ms, ms / times_ms["computed"], times_ms["computed"] / ms)
        for work, times_ms in works.items()
        for kv, ms in times_ms.items()
    ]
    return Report.of_rows(launcher.describe(plan), rows, skipped=skipped)


async def _time_two_nodes(
    plan: LaunchPlan, settings: SourceSettings
) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the times to a first token, and a stream's gaps, by where the KV came from."""
    sizes = _sizes(plan, settings.input_len + settings.output_len)
    async with running_cluster(plan, kv_store=None, kv_store_size=None, **sizes) as timer:

        async def drain(node: NodeCounters) -> None:
            await timer.client.record(f"/cluster/nodes/{node.id}/drain?grace_s=0", b"")

        async def undrain(node: NodeCounters) -> None:
            await timer.client.record(f"/cluster/nodes/{node.id}/undrain", b"")

        async def kill(node: NodeCounters) -> None:
            for pid in node.pids:  # the front first, so that the router knows at once
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

        computed_ms, peer_ms, moved_ms = [], [], []
        for _ in range(1 + settings.runs):
            prompt = timer.random_prompt(settings.input_len)
            time_ms, node = await _first_token_ms(timer, prompt, CacheSource.COMPUTED)
            computed_ms.append(time_ms)
            await drain(node)  # so that the other node gets the prompt, and reads it from this one
            peer_ms.append((await _first_token_ms(timer, prompt, CacheSource.PEER))[0])
            await undrain(node)
            time_ms, node = await _gap_ms(timer, settings, drain, moves=True)
            moved_ms.append(time_ms)
            await undrain(node)
        replayed_ms, _ = await _gap_ms(timer, settings, kill, moves=False)
    first_tokens_ms = {"computed": median(computed_ms[1:]), "peer": median(peer_ms[1:])}
    return first_tokens_ms, {"computed": replayed_ms, "moved": median(moved_ms[1:])}


def _own_store(location: str | None) -> AbstractContextManager[str]:
    """Uses a new folder inside a given one, whose entries the benchmark's size would evict."""
    if location and mooncake_master(location):
        return nullcontext(location)
    parent = os.path.expanduser(location) if location else None
    return tempfile.TemporaryDirectory(prefix="baton-bench-", dir=parent)


async def _time_store(plan: LaunchPlan, settings: SourceSettings, store: str) -> float:
    sizes = _sizes(plan, settings.input_len + 1)
    pool_gib = sizes["num_gpu_blocks_override"] * plan.device_info.block_bytes / GIB
    size_gib = plan.engine.kv_store_size if mooncake_master(store) else _STORED_PROMPTS * pool_gib
    async with running_cluster(plan, kv_store=store, kv_store_size=size_gib, **sizes) as timer:
        prompts = [timer.random_prompt(settings.input_len) for _ in range(_STORED_PROMPTS)]
        for prompt in prompts:
            await _first_token_ms(timer, prompt, CacheSource.COMPUTED)
            while any(node.store and node.store["pending_blocks"] for node in await timer.nodes()):  # noqa: ASYNC110
                await asyncio.sleep(_STORE_POLL_S)
        times_ms = [
            (await _first_token_ms(timer, prompts[turn % len(prompts)], CacheSource.STORE))[0]
            for turn in range(1 + settings.runs)
        ]
    return median(times_ms[1:])


def _sizes(plan: LaunchPlan, length: int) -> dict[str, int]:
    layout = plan.device_info.kv_layout
    assert layout
    plan.config.check_max_model_len(length)
    blocks = len(layout.token_groups) * layout.blocks_for(length) + 2 * layout.sequence_state_blocks
    return {"max_model_len": length, "num_gpu_blocks_override": _POOL_PROMPTS * blocks}


async def _first_token_ms(
    timer: ClusterTimer, prompt: list[int], source: CacheSource
) -> tuple[float, NodeCounters]:
    """Returns the time and the node. Raises unless nearly all tokens came from `source`."""
    body, started_s = _body(prompt, max_tokens=1), time.perf_counter()
    stream = await timer.client.record(COMPLETIONS, body)
    record, node = await _look_up(timer, stream)
    tokens = record.cache.tokens
    if tokens[source] < _MIN_SHARE * len(prompt):
        found = ", ".join(f"{name} {count:,}" for name, count in tokens.items())
        raise BatonError(f"a prompt that was meant for the {source} figure had the tokens: {found}")
    return 1e3 * (stream.reads[0][0] - started_s), node


async def _gap_ms(
    timer: ClusterTimer,
    settings: SourceSettings,
    disturb: Callable[[NodeCounters], Awaitable[None]],
    moves: bool,
) -> tuple[float, NodeCounters]:
    """Disturbs the node of a running stream. Returns the stream's longest gap, and that node."""
    stream = RecordedStream()
    body = _body(timer.random_prompt(settings.input_len), settings.output_len)
    reader = asyncio.create_task(timer.client.record(COMPLETIONS, body, stream))
    await stream.wait_for(_SETTLING_TOKENS)
    if stream.is_finished:
        await reader  # raises what went wrong
    _, node = await _look_up(timer, stream)
    await disturb(node)
    record, _ = await _look_up(timer, await reader)
    if [bool(each.moved_from) for each in record.attempts] != [False, moves]:
        raise BatonError(
            f"the answer was not {'moved' if moves else 'replayed'} exactly once; if it had "
            f"already ended, raise --output-len, which is {settings.output_len:,}"
        )
    return 1e3 * max(end - start for (start, _), (end, _) in pairwise(stream.reads)), node


async def _look_up(timer: ClusterTimer, stream: RecordedStream) -> tuple[_Record, NodeCounters]:
    """Returns the record of a stream's request, and the node of its last attempt."""
    _, chunk = next(stream.chunks())
    record = await timer.client.get(f"/requests/{chunk.id}", _Record)
    return record, {node.id: node for node in await timer.nodes()}[record.attempts[-1].decode_node]


def _body(prompt: list[int], max_tokens: int) -> bytes:
    fields = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    # With ids, a token that has no text still has a chunk. But they would slow a first token down,
    # since its chunk would repeat the prompt.
    return json.dumps({"prompt": prompt, "return_token_ids": max_tokens > 1, **fields}).encode()
