"""`baton bench cache`: what each tier of the prefix cache saves, and what fp8 KV gains."""

import asyncio
import json
import statistics
from dataclasses import replace
from enum import StrEnum

from rich.console import Console
from rich.table import Table

from baton.core.errors import BatonError
from baton.core.settings import Device, EngineSettings, KVCacheDType, TopologySettings
from baton.core.units import GIB, ceil_div
from baton.telemetry import logs
from baton_cli import launcher
from baton_cli.bench.roofline import LONG_PROMPT
from baton_cli.bench.stopwatch import Hits, Sampling, Stopwatch, UnfitError, timing
from baton_cli.layout import lay_out

RUNS = 9
DECODE = {Device.CUDA: (64, 4096), Device.CPU: (8, 512)}  # the batch, and its prompts' tokens
_WARM_RUNS = 2  # after which both tiers are full
PROMPTS_IN_TIER = 4  # that a pool has room for, and a host tier


class Tier(StrEnum):
    COLD = "cold"
    DEVICE = "device"
    HOST = "host"


async def first_tokens_s(
    watch: Stopwatch, length: int, block_size: int, runs: int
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


def _with_engine(plan: launcher.Plan, engine: EngineSettings) -> launcher.Plan:
    return replace(plan, order=replace(plan.order, engine=engine))


async def _time_tiers(plan: launcher.Plan, length: int) -> dict[Tier, float]:
    blocks = PROMPTS_IN_TIER * ceil_div(length + 1, plan.engine.block_size)
    engine = replace(
        plan.engine,
        max_model_len=length + 1,
        num_gpu_blocks_override=blocks,
        swap_space=blocks * plan.survey.block_bytes / GIB,
    )
    async with timing(_with_engine(plan, engine)) as watch:
        return await first_tokens_s(watch, length, engine.block_size, RUNS)


async def _time_decode(plan: launcher.Plan, dtype: KVCacheDType) -> float:
    slots = lay_out(TopologySettings(mixed=1), plan.survey, plan.engine)
    plan = _with_engine(replace(plan, slots=slots), replace(plan.engine, kv_cache_dtype=dtype))
    async with timing(plan) as watch:
        return (await watch.decode(*DECODE[plan.survey.device], Sampling())).step_s


def report(order: launcher.Order, as_json: bool) -> None:
    logs.configure("bench")
    plan = launcher.prepare(order)
    longest = (plan.engine.max_model_len or plan.config.max_positions) - 1
    length = min(LONG_PROMPT[plan.survey.device], longest)
    tiers_s = asyncio.run(_time_tiers(plan, length))
    steps_s, skipped = dict[KVCacheDType, float](), None
    try:
        if not plan.survey.has_fp8:
            raise UnfitError(f"{plan.survey.device_name} has no FP8")
        steps_s = {dtype: asyncio.run(_time_decode(plan, dtype)) for dtype in KVCacheDType}
    except UnfitError as error:
        skipped = str(error)
    (_print_json if as_json else _print_table)(plan, length, tiers_s, steps_s, skipped)


def _print_json(
    plan: launcher.Plan,
    length: int,
    tiers_s: dict[Tier, float],
    steps_s: dict[KVCacheDType, float],
    skipped: str | None,
) -> None:
    batch, context = DECODE[plan.survey.device]
    first_token = {f"{tier}_ms": 1e3 * time_s for tier, time_s in tiers_s.items()}
    decode = {f"{dtype}_ms": 1e3 * step_s for dtype, step_s in steps_s.items()}
    results = {
        "cluster": launcher.describe(plan),
        "first_token": {"prompt_tokens": length, **first_token},
        "decode": {"batch": batch, "prompt_tokens": context, "skipped": skipped, **decode},
    }
    print(json.dumps(results))


def _print_table(
    plan: launcher.Plan,
    length: int,
    tiers_s: dict[Tier, float],
    steps_s: dict[KVCacheDType, float],
    skipped: str | None,
) -> None:
    batch, context = DECODE[plan.survey.device]
    table = Table("Work", "KV", "Measured", "Speed-up", title=launcher.describe(plan))
    decode = f"Decode, batch {batch}, after {context:,} tokens, mixed node"
    for work, times_s in ((f"First token, {length:,} tokens", tiers_s), (decode, steps_s)):
        for kind, time_s in times_s.items():
            base_s, *_ = times_s.values()
            table.add_row(work, kind, f"{1e3 * time_s:,.2f} ms", f"{base_s / time_s:.2f}")
    if skipped:
        table.add_row(decode, "", f"Skipped: {skipped}")
    Console().print(table)
