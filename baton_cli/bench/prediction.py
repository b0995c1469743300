"""`baton bench prediction`: what the simulators say of a workload, against a real cluster."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from statistics import median
from typing import NamedTuple, Self

import aiohttp
from rich.console import Console
from rich.table import Table

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton.telemetry import logs
from baton_cli.bench import load, roofline
from baton_cli.bench.settings import LoadSettings, PredictionSettings
from baton_cli.flags import ServerSettings
from baton_cli.launch import launcher
from baton_cli.launch.device_assignment import node_counts
from baton_cli.planner.simulation.cluster import SimulatedCluster
from baton_cli.planner.simulation.goodput import at_rate
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.simulation.outcome import Outcome
from baton_cli.planner.simulation.quick import QuickCluster
from baton_cli.planner.simulation.shapes import shape_on
from baton_cli.planner.traces import TracedRequest
from baton_cli.planner.workload import Workload

TOLERANCE = 0.15
_STEADY_SHARE = 0.6  # of the simulated throughput
_SPREAD, _LONGEST = (
    0.6,
    4,
)  # of the lengths: the deviation of their logarithms, and a cap in medians
_WARM_UP_REQUESTS = 8


class _Times(NamedTuple):
    duration_s: float
    ttft_ms: float  # medians
    tpot_ms: float

    @classmethod
    def of(cls, outcomes: Sequence[Outcome] | Sequence[load.Outcome]) -> Self:
        if error := next((outcome.error for outcome in outcomes if outcome.error), None):
            raise BatonError(f"a request failed: {error}")
        return cls(
            max(outcome.ended_s for outcome in outcomes),
            1e3 * median(outcome.ttft_s for outcome in outcomes),
            1e3 * median(outcome.tpot_s for outcome in outcomes),
        )


@dataclass(frozen=True)
class _Row:
    figure: str
    measured: float
    simulated: float
    quick: float

    @property
    def errors(self) -> tuple[float, float]:
        return self.simulated / self.measured - 1, self.quick / self.measured - 1


class _Bench:
    def __init__(
        self,
        plan: launcher.LaunchPlan,
        shapes: dict[NodeRole, NodeShape],
        wanted: PredictionSettings,
    ) -> None:
        self._plan = plan
        self._expected_shapes = shapes
        self._trace = _draw(wanted)

    async def run(self) -> list[_Row]:
        plan, trace = self._plan, self._trace
        with launcher.listen(
            plan.serve_config.router.host, plan.serve_config.router.port
        ) as listener:
            url = launcher.url_of(listener)
            async with launcher.launch(plan, listener):
                shapes = await self._shapes(url)
                burst = [replace(request, arrival_s=0.0) for request in trace]
                expected = await asyncio.to_thread(self._simulate, shapes, burst)
                steady = at_rate(trace, _STEADY_SHARE * len(trace) / expected[0].duration_s)
                await self._measure(url, burst[:_WARM_UP_REQUESTS])
                paced = [await self._measure(url, steady)]
                at_once = [await self._measure(url, burst), *expected]
        paced += self._simulate(shapes, steady)
        tokens, rate = sum(r.output_tokens for r in trace), (len(trace) - 1) / steady[-1].arrival_s
        return [
            _Row("All at once: output tokens/s", *(tokens / t.duration_s for t in at_once)),
            _Row(f"At {rate:,.1f} requests/s: first token, ms", *(t.ttft_ms for t in paced)),
            _Row(f"At {rate:,.1f} requests/s: each later token, ms", *(t.tpot_ms for t in paced)),
        ]

    async def _shapes(self, url: str) -> dict[NodeRole, NodeShape]:
        """With the pools that the nodes really have."""
        async with aiohttp.request("GET", f"{url}/cluster", raise_for_status=True) as response:
            blocks = {n["role"]: n["blocks"]["total"] for n in (await response.json())["nodes"]}
        return {
            role: replace(shape, pool_tokens=blocks[role] * shape.block_size)
            for role, shape in self._expected_shapes.items()
        }

    def _simulate(
        self, shapes: dict[NodeRole, NodeShape], trace: list[TracedRequest]
    ) -> list[_Times]:
        roles, router = (
            Counter(slot.role for slot in self._plan.assignments),
            self._plan.serve_config.router,
        )
        clusters = SimulatedCluster(roles, shapes, router), QuickCluster(roles, shapes)
        return [_Times.of(cluster.run(trace)) for cluster in clusters]

    async def _measure(self, url: str, trace: list[TracedRequest]) -> _Times:
        workload = Workload(LoadSettings(vocab_size=self._plan.config.vocab_size), trace)
        return _Times.of(await load.run(ServerSettings(url), workload))


def _draw(wanted: PredictionSettings) -> list[TracedRequest]:
    """The constants were fitted to even batches that only prefill or only decode. This has none."""
    draw = random.Random(0)

    def length(middle: int) -> int:
        return max(round(middle * min(draw.lognormvariate(0, _SPREAD), _LONGEST)), 2)

    arrivals_s = accumulate((draw.expovariate(1) for _ in range(wanted.limit - 1)), initial=0.0)
    return [
        TracedRequest(s, length(wanted.input_len), length(wanted.output_len)) for s in arrivals_s
    ]


def report(order: launcher.ServeConfig, wanted: PredictionSettings, as_json: bool) -> None:
    logs.configure("bench")
    if (nodes := node_counts(order.topology))[NodeRole.MIXED] and nodes[NodeRole.DECODE]:
        raise BatonError("--decode and --mixed are not simulated together; give one of them")
    plan = launcher.prepare(order)
    hardware, _ = roofline.measure(plan)
    by_size = {
        size: shape_on(hardware, plan.config, replace(plan.engine, tensor_parallel_size=size))
        for size in {slot.size for slot in plan.assignments}
    }
    shapes = {slot.role: by_size[slot.size] for slot in plan.assignments}
    rows = asyncio.run(_Bench(plan, shapes, wanted).run())

    cluster = launcher.describe(plan)
    is_within = all(abs(error) <= TOLERANCE for row in rows for error in row.errors)
    shares_cards = len({slot.devices for slot in plan.assignments}) < len(plan.assignments)
    if as_json:
        found = {"within_tolerance": is_within, "nodes_share_a_device": shares_cards}
        print(json.dumps({"cluster": cluster, **found, "rows": [asdict(row) for row in rows]}))
        return
    table = Table("", "Measured", "Simulated", "Quick simulator", title=cluster)
    table.caption = (
        f"Latencies are medians. {'All' if is_within else 'Not all'} are within {TOLERANCE:.0%}"
    )
    if shares_cards:
        table.caption += ". These nodes take turns on one device, which is not simulated"
    for row in rows:
        pairs = zip((row.simulated, row.quick), row.errors, strict=True)
        table.add_row(
            row.figure, f"{row.measured:,.1f}", *(f"{v:,.1f} ({e:+.0%})" for v, e in pairs)
        )
    Console().print(table)
