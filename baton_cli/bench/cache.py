"""`baton bench cache`: what each tier of the prefix cache saves, and what fp8 KV gains."""

import asyncio
import json
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

from rich.console import Console
from rich.table import Table

from baton.core.errors import BatonError
from baton.core.settings import Device, EngineSettings, KVCacheDType, TopologySettings
from baton.core.units import GIB, ceil_div
from baton.telemetry import logs
from baton_cli.bench.roofline import LONG_PROMPT
from baton_cli.bench.timer import Hits, Sampling, Timer, UnfitError, timing
from baton_cli.launch import launcher
from baton_cli.launch.device_assignment import assign_topology

Kind = TypeVar("Kind", bound=StrEnum)

RUNS = 9
DECODE = {Device.CUDA: (64, 4096), Device.CPU: (8, 512)}  # the batch, and its prompts' tokens
_WARM_RUNS = 2  # after which both tiers are full
PROMPTS_IN_TIER = 4  # that a pool has room for, and a host tier


class Tier(StrEnum):
    COLD = "cold"
    DEVICE = "device"
    HOST = "host"


async def first_tokens_s(
    watch: Timer, length: int, block_size: int, runs: int
) -> dict[Tier, float]:
    """The medians, from a cluster whose pools have room for `PROMPTS_IN_TIER` such prompts."""
    reusable = (length - 1) // block_size * block_size

    async def time_s(prompt: list[int], tier: Tier) -> float:
        wanted = Hits(reusable * (tier is Tier.DEVICE), reusable * (tier is Tier.HOST))
        first = await watch.first_token(prompt)
        if first.hits != wanted or first.cached_tokens != sum(wanted):
            raise BatonError(
                f"a prompt that was meant for the {tier} figure had {first.cached_tokens:,} cached "
                f"tokens: {first.hits.hit_tokens:,} from the device and "
                f"{first.hits.host_hit_tokens:,} from the host"
            )
        return first.time_s

    times_s: dict[Tier, list[float]] = {tier: [] for tier in Tier}
    for _ in range(_WARM_RUNS + runs):
        prompt = watch.prompt(length)
        times_s[Tier.COLD].append(await time_s(prompt, Tier.COLD))
        times_s[Tier.DEVICE].append(await time_s(prompt, Tier.DEVICE))
        for _ in range(PROMPTS_IN_TIER + 1):  # these evict it, and fill the pool with unsaved KV
            await time_s(watch.prompt(length), Tier.COLD)
        times_s[Tier.HOST].append(await time_s(prompt, Tier.HOST))
    return {tier: statistics.median(each[_WARM_RUNS:]) for tier, each in times_s.items()}


def _with_engine(plan: launcher.LaunchPlan, engine: EngineSettings) -> launcher.LaunchPlan:
    return replace(plan, serve_config=replace(plan.serve_config, engine=engine))


async def _time_tiers(plan: launcher.LaunchPlan, length: int) -> dict[Tier, float]:
    blocks = PROMPTS_IN_TIER * ceil_div(length + 1, plan.engine.block_size)
    engine = replace(
        plan.engine,
        max_model_len=length + 1,
        num_gpu_blocks_override=blocks,
        swap_space=blocks * plan.device_info.block_bytes / GIB,
    )
    async with timing(_with_engine(plan, engine)) as watch:
        return await first_tokens_s(watch, length, engine.block_size, RUNS)


async def _time_decode(plan: launcher.LaunchPlan, dtype: KVCacheDType) -> float:
    async with timing(_with_engine(plan, replace(plan.engine, kv_cache_dtype=dtype))) as watch:
        return (await watch.decode(*DECODE[plan.device_info.device], Sampling())).step_s


@dataclass(frozen=True)
class _Figures:
    plan: launcher.LaunchPlan
    length: int
    tiers_s: dict[Tier, float]
    mixed_tiers_s: dict[Tier, float]
    steps_s: dict[KVCacheDType, float]
    skipped: str | None  # why there are no steps


def report(order: launcher.ServeConfig, as_json: bool) -> None:
    logs.configure("bench")
    plan = launcher.prepare(order)
    mixed = replace(
        plan, assignments=assign_topology(TopologySettings(mixed=1), plan.device_info, plan.engine)
    )
    longest = (plan.engine.max_model_len or plan.config.max_positions) - 1
    length = min(LONG_PROMPT[plan.device_info.device], longest)
    tiers_s, mixed_tiers_s = (asyncio.run(_time_tiers(each, length)) for each in (plan, mixed))
    steps_s, skipped = dict[KVCacheDType, float](), None
    try:
        if not plan.device_info.has_fp8:
            raise UnfitError(f"{plan.device_info.device_name} has no FP8")
        steps_s = {dtype: asyncio.run(_time_decode(mixed, dtype)) for dtype in KVCacheDType}
    except UnfitError as error:
        skipped = str(error)
    figures = _Figures(plan, length, tiers_s, mixed_tiers_s, steps_s, skipped)
    (_print_json if as_json else _print_table)(figures)


def _in_ms(times_s: Mapping[Kind, float]) -> dict[str, float]:
    return {f"{kind}_ms": 1e3 * time_s for kind, time_s in times_s.items()}


def _print_json(figures: _Figures) -> None:
    batch, context = DECODE[figures.plan.device_info.device]
    decode = {"batch": batch, "prompt_tokens": context, "skipped": figures.skipped}
    results = {
        "cluster": launcher.describe(figures.plan),
        "first_token": {"prompt_tokens": figures.length, **_in_ms(figures.tiers_s)},
        "mixed_first_token": {"prompt_tokens": figures.length, **_in_ms(figures.mixed_tiers_s)},
        "decode": decode | _in_ms(figures.steps_s),
    }
    print(json.dumps(results))


def _print_table(figures: _Figures) -> None:
    batch, context = DECODE[figures.plan.device_info.device]
    table = Table("Work", "KV", "Measured", "Speed-up", title=launcher.describe(figures.plan))
    first = f"First token, {figures.length:,} tokens"
    decode = f"Decode, batch {batch}, after {context:,} tokens, mixed node"
    for work, times_s in (
        (first, figures.tiers_s),
        (f"{first}, mixed node", figures.mixed_tiers_s),
        (decode, figures.steps_s),
    ):
        for kind, time_s in times_s.items():
            base_s, *_ = times_s.values()
            table.add_row(work, kind, f"{1e3 * time_s:,.2f} ms", f"{base_s / time_s:.2f}")
    if figures.skipped:
        table.add_row(decode, "", f"Skipped: {figures.skipped}")
    Console().print(table)
