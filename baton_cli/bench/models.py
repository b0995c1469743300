"""`baton bench models`: FP8 against plain weights, and experts and latent attention by floors."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from dataclasses import asdict, replace

from rich.console import Console
from rich.markup import escape
from rich.table import Table

from baton.checkpoint import hub
from baton.checkpoint.config import ModelConfig
from baton.checkpoint.quantization import Fp8Scheme
from baton.core.errors import BatonError
from baton.telemetry import logs
from baton_cli.bench.floors import Row, Skipped, decode_floor_ms, prefill_floor_ms
from baton_cli.bench.roofline import LONG_PROMPT, RUNS
from baton_cli.bench.specs import LatentRate
from baton_cli.bench.timer import Sampling, UnfitError, timing
from baton_cli.launch import launcher
from baton_cli.launch.child_process import query_child
from baton_cli.launch.specs import ProbeSpec
from baton_cli.planner.specs import Costs

log = logging.getLogger(__name__)

CONTEXT = 1024
EXPERTS_BATCH = 32

_Result = tuple[Row | Skipped, float | None]  # and its speed-up over plain weights


async def _serve(plan: launcher.LaunchPlan, name: str, batch: int, prefills: bool) -> list[Row]:
    costs = await query_child(
        "baton_cli.children.costs",
        ProbeSpec(plan.config, plan.engine, plan.serve_config.transfer),
        Costs,
    )
    async with timing(plan) as watch:
        steady = await watch.decode(batch, CONTEXT, Sampling())
        floor_ms = decode_floor_ms(costs, batch, steady.context)
        rows = [Row(f"{name}: decode, batch {batch}", 1e3 * steady.step_s, floor_ms)]
        if prefills:
            length = min(LONG_PROMPT[plan.device_info.device], watch.max_model_len - 1)
            time_ms = 1e3 * await watch.first_tokens_s(1, length, RUNS)
            work = f"{name}: prefill, {length:,} tokens"
            rows.append(Row(work, time_ms, prefill_floor_ms(costs, 1, length)))
    return rows


async def _compare(
    plan: launcher.LaunchPlan, kind: str, batch: int, prefills: bool
) -> AsyncIterator[_Result]:
    plain: list[Row] = []
    for fp8 in (None, plan.config.quant_scheme or Fp8Scheme()):
        name = f"{kind}, {'fp8' if fp8 else plan.engine.dtype}"
        each = replace(plan, config=replace(plan.config, quant_scheme=fp8))
        try:
            rows = await _serve(each, name, batch, prefills)
        except (BatonError, UnfitError) as error:
            yield Skipped(name, str(error)), None
            continue
        for index, row in enumerate(rows):
            yield row, plain[index].measured_ms / row.measured_ms if plain else None
        plain = rows


async def _measure(
    dense: launcher.LaunchPlan, experts: launcher.LaunchPlan, latent: ModelConfig
) -> AsyncIterator[_Result]:
    """A part that fails leaves the others to run."""
    spec = ProbeSpec(latent, dense.engine, dense.serve_config.transfer)
    try:
        for rate in await query_child(
            "baton_cli.bench.entrypoints.mla_decode", spec, list[LatentRate]
        ):
            work = f"Latent attention: {rate.heads} heads, batch {rate.spans} at {rate.length:,}"
            yield Row(work, 1e3 * rate.time_s, 1e3 * rate.floor_s), None
    except BatonError as error:
        yield Skipped("Latent attention", str(error)), None
    async for result in _compare(dense, "Dense", 1, prefills=True):
        yield result
    async for result in _compare(experts, "Experts", EXPERTS_BATCH, prefills=False):
        yield result


def report(order: launcher.ServeConfig, experts: str, latent: str, as_json: bool) -> bool:
    """Returns whether every part ran."""
    logs.configure("bench")
    config = ModelConfig.read(hub.fetch_metadata(latent, None))
    plans = launcher.prepare(order), launcher.prepare(replace(order, model=experts))
    results: list[_Result] = []

    async def collect() -> None:
        async for result in _measure(*plans, config):
            log.info("%s", result[0])  # a run that is cut short still shows what it found
            results.append(result)

    asyncio.run(collect())
    (_print_json if as_json else _print_table)(launcher.describe(plans[0]), results)
    return all(isinstance(row, Row) for row, _ in results)


def _print_json(cluster: str, results: list[_Result]) -> None:
    rows = [
        asdict(row) | {"share": row.share, "speed_up": speed_up}
        for row, speed_up in results
        if isinstance(row, Row)
    ]
    skipped = [asdict(row) for row, _ in results if isinstance(row, Skipped)]
    print(json.dumps({"cluster": cluster, "rows": rows, "skipped": skipped}))


def _print_table(cluster: str, results: list[_Result]) -> None:
    table = Table("Work", "Measured", "Floor / measured", "Speed-up", title=cluster)
    for row, speed_up in results:
        if isinstance(row, Skipped):
            table.add_row(row.work, f"Failed: {escape(row.reason)}")
        else:
            gain = f"{speed_up:.2f}" if speed_up else ""
            table.add_row(row.work, f"{row.measured_ms:,.3f} ms", f"{row.share:.2f}", gain)
    Console().print(table)
