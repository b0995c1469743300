"""`baton bench steps`: a mixed node whose steps are sized to the target, against fixed chunks."""

import asyncio
import json
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

from baton.checkpoint import hub
from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton.core.settings import EngineSettings, RouterSettings, parse_list
from baton.core.slo import Slo
from baton.telemetry import logs
from baton_cli.bench import load
from baton_cli.bench.settings import LoadSettings, StepsSettings
from baton_cli.flags import ServerSettings
from baton_cli.launch import launcher
from baton_cli.planner.simulation.cluster import SimulatedCluster
from baton_cli.planner.simulation.goodput import MOST_MISSED, RUNG, at_rate, highest_rate
from baton_cli.planner.simulation.hardware import find_hardware
from baton_cli.planner.simulation.outcome import Outcome
from baton_cli.planner.simulation.shapes import shape_on
from baton_cli.planner.traces import TracedRequest
from baton_cli.planner.workload import Workload

log = logging.getLogger(__name__)

_WARM_UP_REQUESTS = 8  # all at once, which shows roughly what the node can do
_FIRST_SHARE = 0.9  # of the rate of their first tokens: the first rate to try
_LEAST_SHARE = 0.05  # of that of their whole answers: the lowest
_SHORTEST_RUN_S = 1e-3  # in which requests arrive


class _Run(NamedTuple):
    outcomes: Sequence[Outcome] | Sequence[load.Outcome]
    gaps_s: list[float]


Play = Callable[[list[TracedRequest]], _Run]
Node = Callable[[EngineSettings], AbstractContextManager[Play]]


@dataclass(frozen=True)
class Row:
    chunk_tokens: int | None  # None for steps sized to the target
    goodput: float  # requests a second; 0 if it failed at the lowest rate
    # At that rate.
    rate_per_s: float
    p99_gap_ms: float
    p90_ttft_ms: float
    p90_tpot_ms: float


def report(order: launcher.ServeConfig, wanted: StepsSettings, as_json: bool) -> None:
    logs.configure("bench")
    slo, sizes = order.engine.slo, _chunk_sizes(wanted.chunk_sizes)
    if not slo or slo.tpot_s == inf:
        raise BatonError("--slo needs a tpot, as in ttft=2s,tpot=15ms")
    title, node = _simulated(order, wanted.hardware) if wanted.hardware else _real(order)
    engines: dict[int | None, EngineSettings] = {None: order.engine}
    engines |= {n: replace(order.engine, slo=None, max_num_batched_tokens=n) for n in sizes}
    rows = []
    for chunk_tokens, engine in engines.items():
        log.info("rating %s", f"steps of {chunk_tokens:,}" if chunk_tokens else "sized steps")
        with node(engine) as play:
            rows.append(_rate(chunk_tokens, play, wanted, slo))
        log.info("%s", rows[-1])  # a run that is cut short still shows what it found
    _print(f"{title}, {wanted.slo}", rows, slo, bool(wanted.hardware), as_json)


def _chunk_sizes(text: str) -> list[int]:
    items = parse_list(text)
    if not (items and all(item.isdecimal() and int(item) for item in items)):
        raise BatonError(f"--chunk-sizes is {text!r}; give counts of tokens, such as 256,512,2048")
    return sorted(set(map(int, items)))


def _simulated(order: launcher.ServeConfig, name: str) -> tuple[str, Node]:
    hardware, checkpoint = find_hardware(name), order.checkpoint
    folder = hub.fetch_metadata(order.model, checkpoint.revision)
    config = ModelConfig.read(folder, checkpoint.hf_overrides)
    usual = shape_on(hardware, config, order.engine)

    @contextmanager
    def node(engine: EngineSettings) -> Iterator[Play]:
        budget = engine.max_num_batched_tokens or usual.max_num_batched_tokens
        shape = replace(usual, max_num_batched_tokens=budget, slo=engine.slo, most_repeats=1)

        def play(trace: list[TracedRequest]) -> _Run:
            cluster = SimulatedCluster({NodeRole.MIXED: 1}, shape, RouterSettings())
            cluster.gaps_s = []
            return _Run(cluster.run(trace), cluster.gaps_s)

        yield play

    return f"Simulated: 1 mixed on {hardware.device_name}", node


def _real(order: launcher.ServeConfig) -> tuple[str, Node]:
    plan = launcher.prepare(order)

    @contextmanager
    def node(engine: EngineSettings) -> Iterator[Play]:
        with launcher.listen(order.router.host, 0) as listener, asyncio.Runner() as loop:
            server, stack = ServerSettings(launcher.url_of(listener)), AsyncExitStack()

            def play(trace: list[TracedRequest]) -> _Run:
                workload = Workload(LoadSettings(vocab_size=plan.config.vocab_size), trace)
                outcomes = loop.run(load.run(server, workload, None, lambda _: None))
                return _Run(outcomes, [b - a for o in outcomes for a, b in pairwise(o.chunks_s)])

            varied = replace(plan, serve_config=replace(order, engine=engine))
            loop.run(stack.enter_async_context(launcher.launch(varied, listener)))
            try:
                yield play
            finally:
                loop.run(stack.aclose())

    return launcher.describe(plan), node


def _rate(chunk_tokens: int | None, play: Play, wanted: StepsSettings, slo: Slo) -> Row:
    """Every node meets the same Poisson arrivals, sped up or slowed down."""
    draw = random.Random(0)
    arrivals_s = accumulate((draw.expovariate(1) for _ in range(wanted.limit - 1)), initial=0.0)
    trace = [TracedRequest(s, wanted.input_len, wanted.output_len) for s in arrivals_s]

    def run(requests: list[TracedRequest]) -> _Run:
        found = play(requests)
        if error := next((outcome.error for outcome in found.outcomes if outcome.error), None):
            raise BatonError(f"a request failed: {error}")
        return found

    def is_sustained(rate_per_s: float) -> bool:
        if len(trace) / rate_per_s < _SHORTEST_RUN_S:
            raise BatonError(
                f"{len(trace)} requests meet the targets even all at once; raise --limit"
            )
        outcomes, _ = runs[rate_per_s] = run(at_rate(trace, rate_per_s))
        missed = sum(not slo.is_met(outcome.ttft_s, outcome.tpot_s) for outcome in outcomes)
        return missed <= MOST_MISSED * len(outcomes)

    runs: dict[float, _Run] = {}  # by rate
    burst = run([trace[0]] * _WARM_UP_REQUESTS).outcomes
    first_per_s = _FIRST_SHARE * len(burst) / max(outcome.ttft_s for outcome in burst)
    least_per_s = _LEAST_SHARE * len(burst) / max(outcome.ended_s for outcome in burst)
    goodput = highest_rate(is_sustained, first_per_s, least_per_s)
    outcomes, gaps_s = runs[rate_per_s := goodput or min(runs)]
    return Row(
        chunk_tokens,
        goodput,
        rate_per_s,
        1e3 * float(np.percentile(gaps_s, 99)),
        1e3 * float(np.percentile([o.ttft_s for o in outcomes], 90, method="lower")),
        1e3 * float(np.percentile([o.tpot_s for o in outcomes], 90, method="lower")),
    )


def _print(title: str, rows: list[Row], slo: Slo, is_simulated: bool, as_json: bool) -> None:
    sized, *fixed = rows
    holds_gap = sized.p99_gap_ms <= 1e3 * slo.tpot_s
    best = max(row.goodput for row in fixed)
    ratio = sized.goodput / best if best else None
    if as_json:
        found = {"gap_within_target": holds_gap, "goodput_over_best_fixed": ratio}
        listed = [asdict(row) for row in rows]
        print(json.dumps({"cluster": title, "simulated": is_simulated, **found, "rows": listed}))
        return
    table = Table("Step", title=title)
    for name in ("Goodput", "p99 gap, ms", "p90 first token, ms", "p90 tpot, ms"):
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(
            f"{row.chunk_tokens:,} tokens" if row.chunk_tokens else "Sized",
            f"{row.goodput:.3g}" if row.goodput else f"under {row.rate_per_s:.3g}",
            *(f"{ms:,.1f}" for ms in (row.p99_gap_ms, row.p90_ttft_ms, row.p90_tpot_ms)),
        )
    Console().print(table)
    print(f"Goodput is in requests a second, to {RUNG - 1:.0%}. Each row's times are at its rate.")
    print(f"With sized steps the p99 gap is {'within' if holds_gap else 'over'} the target", end="")
    print(f", at {ratio:.2f} times the best fixed size's goodput." if ratio is not None else ".")
