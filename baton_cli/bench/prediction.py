"""`baton bench prediction`: the simulators' figures for a workload, against a real cluster's."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import median

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton.core.settings import TopologySettings
from baton_cli.bench.harness import Report, column, running_cluster
from baton_cli.bench.load import AnyTimings, require_success, send_trace
from baton_cli.bench.roofline import measure_hardware
from baton_cli.bench.settings import PredictionSettings
from baton_cli.launch import launcher
from baton_cli.launch.device_assignment import node_counts
from baton_cli.launch.launcher import LaunchPlan, ServeConfig
from baton_cli.planner.quick.cluster import QuickCluster
from baton_cli.planner.simulation.cluster import SimulatedCluster
from baton_cli.planner.simulation.goodput import at_rate
from baton_cli.planner.simulation.shapes import NodeShape, shape_on
from baton_cli.planner.traces import TracedRequest

_PACED_SHARE = 0.6  # the paced run's rate, as a share of the simulated throughput
_LENGTH_SIGMA, _LENGTH_CAP = 0.6, 4  # lengths are log-normal, up to this many medians
_WARM_UP_REQUESTS = 8


@dataclass
class _Prediction:
    """One figure, as measured and as each simulator gives it."""

    figure: str = column("")
    measured: float = column("Measured", "{:,.1f}")
    simulated: float = column("Simulated", "{:,.1f}")
    simulated_error: float = column("Off by", "{:+.0%}", init=False)
    quick: float = column("Quick simulator", "{:,.1f}")
    quick_error: float = column("Off by", "{:+.0%}", init=False)

    def __post_init__(self) -> None:
        self.simulated_error = self.simulated / self.measured - 1
        self.quick_error = self.quick / self.measured - 1


def run(config: ServeConfig, settings: PredictionSettings) -> Report:
    if config.topology == TopologySettings():
        config = replace(config, topology=TopologySettings(mixed=1))
    if (counts := node_counts(config.topology))[NodeRole.MIXED] and counts[NodeRole.DECODE]:
        raise BatonError("--decode and --mixed are not simulated together; give one of them")
    plan = launcher.prepare(config)
    hardware, _ = measure_hardware(plan)  # it refuses nodes of several ranks
    shape = shape_on(hardware, plan.config, replace(plan.engine, tensor_parallel_size=1))
    rows = asyncio.run(_compare(plan, shape, _random_trace(settings)))
    caption = "Latencies are medians"
    if shares_device := len({node.devices for node in plan.assignments}) < len(plan.assignments):
        caption += ". These nodes take turns on one device, which is not simulated"
    return Report.of_rows(
        launcher.describe(plan), rows, caption, nodes_share_a_device=shares_device
    )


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
            node.role: replace(
                shape,
                pool_tokens=shape.tokens_in(node.blocks["total"]),
            )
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
