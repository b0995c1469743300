"""`baton bench rebalance`: the goodput of `--rebalance` and of the best fixed split, simulated."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import takewhile

from rich.console import Console
from rich.table import Table

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton.core.settings import RouterSettings
from baton.core.slo import Slo
from baton_cli.bench.phases import Phases
from baton_cli.bench.settings import RebalanceSettings
from baton_cli.planner.bounds import Bounds
from baton_cli.planner.simulation.cluster import SimulatedCluster
from baton_cli.planner.simulation.goodput import (
    MOST_MISSED,
    RUNG,
    at_rate,
    highest_rate,
    lap_after_lap,
)
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.simulation.profile import LLAMA_8B_ON_H100, Profile
from baton_cli.planner.simulation.quick import QuickCluster
from baton_cli.planner.simulation.quick_moves import RebalancedQuickCluster
from baton_cli.planner.simulation.stage import SimulatorBase
from baton_cli.planner.traces import TracedRequest, read_trace

_USUAL_EFFICIENCY = 0.7  # for the first guess
_NEIGHBOURS = 2  # splits on either side of the best, which must all do no better
_CONFIRMING_BLOCK_SIZE = 512  # small blocks mostly add run time


@dataclass(frozen=True)
class Run:
    rate_per_s: float
    met_share: float  # at most, if that is too low: such a run is cut short
    moves: int  # in the time that counts


@dataclass(frozen=True)
class Findings:
    workload: str
    best_prefill: int
    best_decode: int
    fixed: Run
    rebalanced: Run
    confirmed: Run | None


class _Bench:
    """A run warms up for one phase, and the requests of the next two count."""

    def __init__(self, wanted: RebalanceSettings, tell: Callable[[str], None]) -> None:
        self._wanted, self._tell, self._slo = wanted, tell, Slo.parse(wanted.slo)
        profile = Profile.read(wanted.profile) if wanted.profile else LLAMA_8B_ON_H100
        self._shape = NodeShape(profile, wanted.pool_tokens)
        self._requests: Callable[[float], Iterator[TracedRequest]]
        if wanted.trace:
            trace = read_trace(wanted.trace)
            if not trace[-1].arrival_s:
                raise BatonError(f"all requests of {wanted.trace} come at once; it has no rate")
            self._requests = lambda rate: lap_after_lap(at_rate(trace, rate), len(trace) / rate)
            self._workload, bounds = wanted.trace.name, Bounds.of(self._shape, trace, self._slo)
            prefill_s, decode_s = 1 / bounds.most_prefills_per_s, 1 / bounds.likely_answers_per_s
        else:
            phases = Phases(self._shape, self._slo, wanted.phase_seconds)
            self._requests, prefill_s, decode_s = phases.requests, *[phases.work_s / 2] * 2
            self._workload = f"phases of {wanted.phase_seconds:g} s, with " + " and ".join(
                f"{prompt:,} + {output:,} tokens" for prompt, output in phases.lengths
            )
        self._guess_per_s = _USUAL_EFFICIENCY * wanted.nodes / (prefill_s + decode_s)
        likely = round(wanted.nodes * prefill_s / (prefill_s + decode_s))
        self._likely_prefill = min(max(likely, 1), wanted.nodes - 1)

    def run(self) -> Findings:
        wanted, even = self._wanted, self._roles(self._wanted.nodes // 2)
        prefill, fixed = self._best_split()
        build = partial(RebalancedQuickCluster, even, self._shape, self._slo)
        rebalanced = self._goodput("--rebalance", build, fixed.rate_per_s)
        confirmed = None
        if wanted.confirm and rebalanced.rate_per_s:
            shape = replace(self._shape, block_size=_CONFIRMING_BLOCK_SIZE)
            cluster = SimulatedCluster(even, shape, RouterSettings(slo=self._slo, rebalance=True))
            confirmed = self._play("confirming", cluster, rebalanced.rate_per_s)
        workload = f"{wanted.nodes} nodes, {self._shape.profile.name}, {self._workload}"
        return Findings(workload, prefill, wanted.nodes - prefill, fixed, rebalanced, confirmed)

    def _best_split(self) -> tuple[int, Run]:
        def build(prefill: int) -> SimulatorBase:
            return QuickCluster(self._roles(prefill), self._shape)

        def goodput(prefill: int, guess_per_s: float) -> Run:
            return self._goodput(f"{prefill} prefill nodes", partial(build, prefill), guess_per_s)

        best = self._likely_prefill
        found, untried = goodput(best, self._guess_per_s), {*range(1, self._wanted.nodes)} - {best}
        if not found.rate_per_s:
            raise BatonError(f"this workload misses --slo {self._wanted.slo} at any rate")
        while near := sorted((abs(n - best), n) for n in untried if abs(n - best) <= _NEIGHBOURS):
            untried.remove(other := near[0][1])
            higher = found.rate_per_s * RUNG
            if _is_good(self._play(f"{other} prefill nodes", build(other), higher)):
                best, found = other, goodput(other, higher)
        return best, found

    def _goodput(self, name: str, build: Callable[[], SimulatorBase], guess_per_s: float) -> Run:
        runs = {0.0: Run(0.0, 0.0, 0)}

        def is_sustained(rate_per_s: float) -> bool:
            runs[rate_per_s] = self._play(name, build(), rate_per_s)
            return _is_good(runs[rate_per_s])

        return runs[highest_rate(is_sustained, guess_per_s, self._guess_per_s / 100)]

    def _play(self, name: str, cluster: SimulatorBase, rate_per_s: float) -> Run:
        self._tell(f"{name}, at {rate_per_s:.1f} requests a second")
        start_s, end_s = self._wanted.phase_seconds, 3 * self._wanted.phase_seconds
        requests = list(takewhile(lambda r: r.arrival_s < end_s, self._requests(rate_per_s)))
        counted, missed = max(sum(r.arrival_s >= start_s for r in requests), 1), 0
        for outcome in cluster.play(requests):
            if outcome.request.arrival_s >= start_s:
                missed += bool(outcome.error) or not self._slo.is_met(
                    outcome.ttft_s, outcome.tpot_s
                )
                if missed > MOST_MISSED * counted:
                    break
        moves = sum(start_s <= at_s < end_s for at_s, _ in cluster.shifts)
        return Run(rate_per_s, 1 - missed / counted, moves)

    def _roles(self, prefill: int) -> dict[NodeRole, int]:
        return {NodeRole.PREFILL: prefill, NodeRole.DECODE: self._wanted.nodes - prefill}


def _is_good(run: Run) -> bool:
    return run.met_share >= 1 - MOST_MISSED


def report(wanted: RebalanceSettings, as_json: bool) -> None:
    logging.getLogger("router").setLevel(logging.ERROR)  # it warns of each simulated replay
    with Console(stderr=True).status("") as status:
        findings = _Bench(wanted, status.update).run()
    ratio = findings.rebalanced.rate_per_s / findings.fixed.rate_per_s
    if as_json:
        print(json.dumps({"simulated": True, **asdict(findings), "ratio": ratio}))
        return
    table = Table("Roles", "Goodput, requests/s", "Met --slo", "Moves")
    table.title = f"Simulated: {findings.workload}"
    table.caption = f"--rebalance has {ratio:.2f} times the goodput, under {wanted.slo}"
    for name, run in (
        (f"Best fixed: {findings.best_prefill} + {findings.best_decode}", findings.fixed),
        ("--rebalance, from an even split", findings.rebalanced),
        ("The same, on the real router and scheduler", findings.confirmed),
    ):
        if run:
            met = f"{run.met_share:.1%}" if _is_good(run) else "under 90%"
            table.add_row(name, f"{run.rate_per_s:,.1f}", met, str(run.moves))
    Console().print(table)
