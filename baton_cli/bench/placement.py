"""`baton bench placement`: the policies on a simulated cluster, and the time a placement takes."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton.core.settings import PlacementPolicy, RouterSettings
from baton_cli.bench import lru, placement_time
from baton_cli.bench.placement_time import PlacementTime
from baton_cli.bench.settings import SimulationSettings
from baton_cli.planner.simulation.cluster import SimulatedCluster
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.simulation.profile import LLAMA_8B_ON_H100, Profile
from baton_cli.planner.traces import TracedRequest, read_trace

FLEET_SIZES = 20, 200


@dataclass(frozen=True)
class PolicyRow:
    policy: PlacementPolicy
    hit_share: float  # of the prompt tokens
    share_of_lru: float | None  # None if that has no hits
    ttft_p50_ms: float
    ttft_p99_ms: float
    failed: int


@dataclass(frozen=True)
class Findings:
    cluster: str
    requests: int
    too_long: int  # for a node; they are left out
    lru_hit_share: float
    policies: list[PolicyRow]
    placement_times: list[PlacementTime]

    @property
    def time_ratio(self) -> float:
        """Without hashing, which would flatter it."""
        return self.placement_times[-1].placement_us / self.placement_times[0].placement_us


class _Bench:
    def __init__(self, trace: list[TracedRequest], wanted: SimulationSettings) -> None:
        if not wanted.speed_up:
            raise BatonError("--speed-up must be above 0")
        profile = Profile.read(wanted.profile) if wanted.profile else LLAMA_8B_ON_H100
        self._wanted = wanted
        self._shape = NodeShape(profile, wanted.pool_tokens, wanted.block_size)
        self._trace = [
            replace(request, arrival_s=request.arrival_s / wanted.speed_up)
            for request in trace
            if request.prompt_tokens + request.output_tokens <= self._shape.max_model_len
        ]
        if not self._trace:
            raise BatonError(f"no request fits a node; --pool-tokens is {wanted.pool_tokens:,}")
        self._too_long = len(trace) - len(self._trace)
        self._prompt_tokens = sum(request.prompt_tokens for request in self._trace)
        self._lru_tokens = lru.hit_tokens(self._trace, wanted.prefill * wanted.pool_tokens)

    def run(self, progress: Progress) -> Findings:
        wanted, requests = self._wanted, len(self._trace)
        rows = [
            self._play(policy, partial(progress.advance, progress.add_task(policy, total=requests)))
            for policy in PlacementPolicy
        ]
        progress.add_task("timing placements", total=None)
        return Findings(
            f"{wanted.prefill} + {wanted.decode} nodes of {wanted.pool_tokens:,} tokens, "
            f"{self._shape.profile.name}, {wanted.speed_up:g} times the trace's rate",
            requests,
            self._too_long,
            self._lru_tokens / self._prompt_tokens,
            rows,
            placement_time.measure(self._trace, self._shape, FLEET_SIZES),
        )

    def _play(self, policy: PlacementPolicy, ended: Callable[[], None]) -> PolicyRow:
        roles = {NodeRole.PREFILL: self._wanted.prefill, NodeRole.DECODE: self._wanted.decode}
        cluster = SimulatedCluster(roles, self._shape, RouterSettings(policy=policy))
        served = [outcome for outcome in cluster.run(self._trace, ended) if not outcome.error]
        hits = sum(outcome.cached_tokens for outcome in served)
        p50_ms, p99_ms = np.percentile([1e3 * each.ttft_s for each in served], [50, 99]).tolist()
        of_lru = hits / self._lru_tokens if self._lru_tokens else None
        failed = len(self._trace) - len(served)
        return PolicyRow(policy, hits / self._prompt_tokens, of_lru, p50_ms, p99_ms, failed)


def report(wanted: SimulationSettings, as_json: bool) -> None:
    if not wanted.trace:
        raise BatonError("--trace is needed: a CSV or JSON-lines file of requests")
    bench = _Bench(read_trace(wanted.trace)[: wanted.limit], wanted)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        findings = bench.run(progress)
    if as_json:
        print(
            json.dumps({"simulated": True, **asdict(findings), "time_ratio": findings.time_ratio})
        )
    else:
        Console().print(_policy_table(findings), _time_table(findings))


def _policy_table(findings: Findings) -> Table:
    table = Table("Policy", "Prefill hits", "Of the LRU's", "First token, p50", "p99", "Failed")
    table.title = f"Simulated: {findings.cluster}"
    table.caption = (
        f"{findings.requests:,} requests. One LRU cache as large as all prefill pools hits "
        f"{findings.lru_hit_share:.1%} of their prompt tokens"
    )
    if findings.too_long:
        table.caption += f". Another {findings.too_long:,} would not fit a node"
    for row in findings.policies:
        of_lru = "" if row.share_of_lru is None else f"{row.share_of_lru:.3f}"
        times = f"{row.ttft_p50_ms:,.0f} ms", f"{row.ttft_p99_ms:,.0f} ms"
        table.add_row(row.policy, f"{row.hit_share:.1%}", of_lru, *times, f"{row.failed:,}")
    return table


def _time_table(findings: Findings) -> Table:
    table = Table("Nodes", "Caches filled", "Placement", "Hashing", "A node's report")
    table.title = "The router's CPU time, with simulated nodes"
    table.caption = (
        f"Without hashing, the larger fleet takes {findings.time_ratio:.2f} times as long"
    )
    for row in findings.placement_times:
        times = (f"{us:,.1f} µs" for us in (row.placement_us, row.hashing_us, row.report_us))
        table.add_row(str(row.nodes), f"{row.cache_fill:.0%}", *times)
    return table
