"""`baton bench roofline`: how close a cluster comes to what its device allows."""

import asyncio
import json
import logging
import time
from collections.abc import Iterator
from dataclasses import asdict, replace

from rich.console import Console
from rich.table import Table

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton.core.settings import Device, TopologySettings
from baton.telemetry import logs
from baton_cli.bench import generate, streaming
from baton_cli.bench.floors import Figure, Finding, Row, Skipped, decode_floor_ms, prefill_floor_ms
from baton_cli.bench.timer import Sampling, Steady, Timer, UnfitError, timing
from baton_cli.launch import launcher
from baton_cli.launch.child_process import query_child
from baton_cli.launch.device_assignment import assign_topology
from baton_cli.launch.specs import ProbeSpec
from baton_cli.planner.specs import Costs, Hardware

log = logging.getLogger(__name__)

LONG_PROMPT = {Device.CUDA: 8192, Device.CPU: 1024}
SHORT_PROMPT = 128
RUNS, SHORT_RUNS = 5, 21


class _Bench:
    def __init__(self, plan: launcher.LaunchPlan, costs: Costs) -> None:
        self._plan = plan
        self._costs = costs
        self._on_gpu = plan.device_info.device is Device.CUDA
        self._steady: list[Steady] = []
        self.findings: list[Finding] = []

    async def run(self) -> None:
        """The mixed node goes first, so the other start finds the kernel caches warm."""
        plan = self._plan
        slots = assign_topology(TopologySettings(mixed=1), plan.device_info, plan.engine)
        async with timing(replace(plan, assignments=slots)) as watch:
            length = min(LONG_PROMPT[plan.device_info.device], watch.max_model_len - 1)
            alone_s = await watch.first_tokens_s(1, length, RUNS)
            if self._on_gpu:
                await self._decode(watch, 256, 1024, Sampling(0.8, 0.95), ", sampled, mixed node")

        started_s = time.perf_counter()
        plan = await asyncio.to_thread(launcher.prepare, plan.serve_config)
        async with timing(plan) as watch:
            start_s = time.perf_counter() - started_s
            single = await self._decode(watch, 1, 1024, Sampling())
            long_s = await self._prefill(watch, 1, length)
            if self._on_gpu:
                await self._decode(watch, 64, 2048, Sampling())
                await self._prefill(watch, 16, min(512, length))
            short_s = await watch.first_tokens_s(1, min(SHORT_PROMPT, length), SHORT_RUNS)

        if any(slot.role is NodeRole.PREFILL for slot in plan.assignments):
            shown = f"{long_s / alone_s:.3f} of a mixed node's {1e3 * alone_s:,.1f} ms"
            self._add("hand_off", f"Prefill, {length:,} tokens", long_s / alone_s, shown)
        if single:
            steps, work = (
                short_s / single.step_s,
                f"First token, {min(SHORT_PROMPT, length)} tokens",
            )
            self._add(
                "first_token_steps", work, steps, f"{1e3 * short_s:,.1f} ms: {steps:.2f} steps"
            )
        if self._steady:
            idle = max(steady.idle_share for steady in self._steady)
            self._add("idle_share", "Idle between decode steps", idle, f"{idle:.1%} at most")
        self._add("start_s", "Start to ready", start_s, f"{start_s:.1f} s")

    def _add(self, key: str, work: str, value: float, shown: str) -> None:
        self.findings.append(Figure(key, work, value, shown))

    async def _decode(
        self, watch: Timer, batch: int, context: int, sampling: Sampling, note: str = ""
    ) -> Steady | None:
        work = f"Decode, batch {batch}, after {context:,} tokens{note}"
        try:
            steady = await watch.decode(batch, context, sampling)
        except UnfitError as error:
            self.findings.append(Skipped(work, str(error)))
            return None
        self._steady.append(steady)
        floor_ms = decode_floor_ms(self._costs, batch, steady.context)
        self.findings.append(Row(work, 1e3 * steady.step_s, floor_ms))
        return steady

    async def _prefill(self, watch: Timer, prompts: int, length: int) -> float:
        time_s = await watch.first_tokens_s(prompts, length, RUNS)
        work = f"Prefill, {prompts} of {length:,} tokens"
        self.findings.append(
            Row(work, 1e3 * time_s, prefill_floor_ms(self._costs, prompts, length))
        )
        return time_s


def _comparisons(plan: launcher.LaunchPlan) -> Iterator[Finding]:
    router = streaming.compare(plan)
    shown = f"{router.tokens_per_cpu_s:,.0f}: {router.share:.2f} of a bare ASGI app"
    yield Figure("router_share", "Router, tokens per CPU-second", router.share, shown)
    if plan.device_info.device is not Device.CPU:
        return
    if reason := generate.obstacle(plan):
        yield Skipped("Against transformers", reason)
        return
    for each in generate.compare(plan):
        work = f"Batch {each.batch}, {generate.PROMPT_TOKENS} in and {generate.OUTPUT_TOKENS} out"
        theirs = f"transformers in {each.transformers_dtype}, {each.transformers_s:.2f} s"
        shown = f"{each.baton_s:.2f} s: {each.ratio:.2f} times as fast as {theirs}"
        yield Figure(f"speed_up_{each.batch}", work, each.ratio, shown)


def measure(plan: launcher.LaunchPlan) -> tuple[Hardware, Costs]:
    if any(slot.size > 1 for slot in plan.assignments):
        raise BatonError("this measures one device against its ceilings; give each node one rank")
    spec, survey = ProbeSpec(plan.config, plan.engine, plan.serve_config.transfer), plan.device_info
    costs = asyncio.run(query_child("baton_cli.children.costs", spec, Costs))
    memory_bytes = min(memory.total_bytes for memory in survey.memories)
    ceilings = costs.read_bytes_per_s, costs.flops_per_s
    return Hardware(survey.device, survey.device_name, survey.dtype, memory_bytes, *ceilings), costs


def report(order: launcher.ServeConfig, with_comparisons: bool, as_json: bool) -> None:
    logs.configure("bench")
    plan = launcher.prepare(order)
    hardware, costs = measure(plan)
    bench = _Bench(plan, costs)
    asyncio.run(bench.run())
    if with_comparisons:
        log.info("timing the comparisons; Ctrl-C skips them")
        try:
            for finding in _comparisons(plan):
                bench.findings.append(finding)
        except (BatonError, KeyboardInterrupt) as error:  # the rows so far took minutes
            bench.findings.append(Skipped("Further comparisons", str(error) or "interrupted"))
    if as_json:
        _print_json(launcher.describe(plan), hardware, costs, bench.findings)
    else:
        _print_table(launcher.describe(plan), costs, bench.findings)


def _print_json(cluster: str, hardware: Hardware, costs: Costs, findings: list[Finding]) -> None:
    results = {
        "rows": [asdict(f) | {"share": f.share} for f in findings if isinstance(f, Row)],
        **{f.key: f.value for f in findings if isinstance(f, Figure)},
        "skipped": [asdict(f) for f in findings if isinstance(f, Skipped)],
    }
    print(json.dumps({"cluster": cluster, **asdict(hardware), **asdict(costs), **results}))


def _print_table(cluster: str, costs: Costs, findings: list[Finding]) -> None:
    table = Table("Work", "Measured", "Floor", "Floor / measured", title=cluster)
    table.caption = (
        f"Ceilings: {costs.read_bytes_per_s / 1e9:,.0f} GB/s; {costs.flops_per_s / 1e12:,.3g} "
        f"TFLOP/s sustained, {costs.burst_flops_per_s / 1e12:,.3g} in a burst"
    )
    for finding in findings:
        match finding:
            case Row(work, measured_ms, floor_ms):
                times = f"{measured_ms:,.2f} ms", f"{floor_ms:,.2f} ms"
                table.add_row(work, *times, f"{finding.share:.2f}")
            case Figure(work=work, shown=shown):
                table.add_row(work, shown)
            case Skipped(work, reason):
                table.add_row(work, f"Skipped: {reason}")
    Console().print(table)
