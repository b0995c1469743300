"""`baton bench prediction`: the simulators' figures for a workload, against a real cluster's."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import median

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton_cli.bench.harness import Report, make_table, running_cluster
from baton_cli.bench.load import AnyTimings, require_success, send_trace
from baton_cli.bench.roofline import measure_hardware
from baton_cli.bench.settings import PredictionSettings
from baton_cli.launch import launcher
from baton_cli.launch.device_assignment import node_counts
from baton_cli.launch.launcher import LaunchPlan, ServeConfig
from baton_cli.planner.quick.cluster import QuickCluster
from baton_cli.planner.simulation.cluster import SimulatedCluster
from baton_cli.planner.simulation.goodput import at_rate
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.simulation.shapes import shape_on
from baton_cli.planner.traces import TracedRequest

_TOLERANCE = 0.15
_PACED_SHARE = 0.6  # the paced run's rate, as a share of the simulated throughput
_LENGTH_SIGMA, _LENGTH_CAP = 0.6, 4  # lengths are log-normal, up to this many medians
_WARM_UP_REQUESTS = 8


@dataclass(frozen=True)
class _Prediction:
    """One figure, as measured and as each simulator gives it."""

    figure: str
    measured: float
    simulated: float
    quick: float

    def errors(self) -> tuple[float, float]:
        return self.simulated / self.measured - 1, self.quick / self.measured - 1

    def cells(self) -> tuple[str, ...]:
        pairs = zip((self.simulated, self.quick), self.errors(), strict=True)
        return self.figure, f"{self.measured:,.1f}", *(f"{v:,.1f} ({e:+.0%})" for v, e in pairs)


def run(config: ServeConfig, settings: PredictionSettings) -> Report:
    if (counts := node_counts(config.topology))[NodeRole.MIXED] and counts[NodeRole.DECODE]:
        raise BatonError("--decode and --mixed are not simulated together; give one of them")
    plan = launcher.prepare(config)
    hardware, _ = measure_hardware(plan)  # it refuses nodes of several ranks
    shape = shape_on(hardware, plan.config, replace(plan.engine, tensor_parallel_size=1))
    rows = asyncio.run(_compare(plan, shape, _random_trace(settings)))

    cluster = launcher.describe(plan)
    is_within = all(abs(error) <= _TOLERANCE for row in rows for error in row.errors())
    shares_device = len({node.devices for node in plan.assignments}) < len(plan.assignments)
    caption = (
        f"Latencies are medians. {'All' if is_within else 'Not all'} are within {_TOLERANCE:.0%}"
    )
    if shares_device:
        caption += ". These nodes take turns on one device, which is not simulated"
    headers = "", "Measured", "Simulated", "Quick simulator"
    table = make_table(headers, map(_Prediction.cells, rows), cluster, caption)
    verdicts = {"within_tolerance": is_within, "nodes_share_a_device": shares_device}
    return Report({"cluster": cluster, **verdicts, "rows": rows}, [table])


async def _compare(
    plan: LaunchPlan, shape: NodeShape, trace: list[TracedRequest]
) -> list[_Prediction]:
    """Plays the trace all at once and at a steady pace, on the cluster and in both simulators."""
    roles = Counter(node.role for node in plan.assignments)

    def simulate(requests: list[TracedRequest]) -> list[AnyTimings]:
        full = SimulatedCluster(roles, shapes, plan.serve_config.router)
        return [require_success(each.run(requests)) for each in (full, QuickCluster(roles, shapes))]

    async with running_cluster(plan) as cluster:
        shapes = {  # with the pools that the nodes really have
            node.role: replace(shape, pool_tokens=node.blocks["total"] * shape.block_size)
            for node in await cluster.nodes()
        }
        burst = [replace(request, arrival_s=0.0) for request in trace]
        simulated_bursts = await asyncio.to_thread(simulate, burst)
        rate_per_s = _PACED_SHARE * len(trace) / max(each.ended_s for each in simulated_bursts[0])
        paced = at_rate(trace, rate_per_s)
        await send_trace(cluster, burst[:_WARM_UP_REQUESTS])
        measured_paced = await send_trace(cluster, paced)
        burst_runs: list[AnyTimings] = [await send_trace(cluster, burst), *simulated_bursts]
    paced_runs: list[AnyTimings] = [measured_paced, *simulate(paced)]

    tokens, pace = sum(r.output_tokens for r in trace), f"At {rate_per_s:,.1f} requests/s"
    figures = {
        "All at once: output tokens/s": [tokens / max(t.ended_s for t in r) for r in burst_runs],
        f"{pace}: first token, ms": [1e3 * median(t.ttft_s for t in r) for r in paced_runs],
        f"{pace}: each later token, ms": [1e3 * median(t.tpot_s for t in r) for r in paced_runs],
    }
    return [_Prediction(name, *values) for name, values in figures.items()]


def _random_trace(settings: PredictionSettings) -> list[TracedRequest]:
    """Draws uneven requests, unlike the even batches that the simulators were fitted to."""
    rng = random.Random(0)

    def length(middle: int) -> int:
        return max(round(middle * min(rng.lognormvariate(0, _LENGTH_SIGMA), _LENGTH_CAP)), 2)

    arrivals_s = accumulate((rng.expovariate(1) for _ in range(settings.limit - 1)), initial=0.0)
    return [
        TracedRequest(s, length(settings.input_len), length(settings.output_len))
        for s in arrivals_s
    ]
