"""Simulates layouts at rates, until it knows their goodput or that they are not the best."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from math import inf, sqrt
from typing import NamedTuple

from baton.core.node import NodeRole
from baton.core.settings import RouterSettings
from baton.core.slo import Slo
from baton.engine.step_times import StepLoad
from baton_cli.planner.bounds import Bounds
from baton_cli.planner.layouts import Layout
from baton_cli.planner.simulation.cluster import SimulatedCluster
from baton_cli.planner.simulation.goodput import (
    RUNG,
    at_rate,
    goodput,
    highest_rate,
    rung_of,
    sustains,
)
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.simulation.outcome import Outcome
from baton_cli.planner.simulation.quick import QuickCluster
from baton_cli.planner.traces import TracedRequest

ROUGH_RUNGS = 4  # how exactly the layouts are rated that are not the best
_LEAST_SHARE = 0.02  # of a layout's estimate: a goodput below that counts as none
_FIRST_SHARE = 0.85  # of its promise, where the search for its goodput starts


class Rated(NamedTuple):
    layout: Layout
    goodput: float  # requests a second


@dataclass(frozen=True)
class Trials:
    trace: list[TracedRequest]
    slo: Slo
    shapes: Mapping[int, NodeShape]  # both by tensor-parallel size
    bounds: Mapping[int, Bounds]

    def ceiling(self, layout: Layout) -> float:
        """No goodput is above it."""
        first, last = layout.computing, layout.generating
        computer, owner = self.bounds[first.ranks], self.bounds[last.ranks]
        if not self.slo.is_met(computer.least_ttft_s, owner.least_tpot_s):
            return 0.0
        return RUNG * min(
            first.nodes * computer.most_prefills_per_s, last.nodes * owner.most_answers_per_s
        )

    def estimate(self, layout: Layout) -> float:
        prefill, decode, mixed = layout.prefill, layout.decode, layout.mixed
        if mixed.nodes:
            return mixed.nodes * self.bounds[mixed.ranks].likely_mixed_per_s
        return min(
            prefill.nodes * self.bounds[prefill.ranks].most_prefills_per_s,
            decode.nodes * self.bounds[decode.ranks].likely_answers_per_s,
        )

    def promise(self, layout: Layout) -> float:
        """The estimate, marked down where long prompts leave little time for queueing."""
        least_ttft_s = self.bounds[layout.computing.ranks].least_ttft_s
        spare = 1 - least_ttft_s / self.slo.ttft_s if least_ttft_s < self.slo.ttft_s else 0.0
        return self.estimate(layout) * sqrt(sqrt(spare))

    def rate(self, layout: Layout) -> list[Rated]:
        return [Rated(layout, self._climb(layout, 0.0)[0] if self.ceiling(layout) else 0.0)]

    def compare(self, layout: Layout, best: Rated) -> list[Rated]:
        """Rates it roughly, unless it is better. Most of the time goes into trials that pass."""
        if not self.ceiling(layout):
            return [Rated(layout, 0.0)]
        if self.ceiling(layout) > best.goodput and (better := self._climb(layout, best.goodput)[0]):
            return [Rated(layout, better)]
        share = min(self.promise(layout) / self.promise(best.layout), RUNG ** (1 - ROUGH_RUNGS))
        goodput = highest_rate(
            lambda rate: rate <= best.goodput and not self.attempt(layout, rate),
            share * best.goodput,
            _LEAST_SHARE * self.estimate(layout),
            ROUGH_RUNGS,
        )
        return [Rated(layout, goodput)]

    def challenge(self, splits: list[Layout], bar_per_s: float) -> list[Rated]:
        """Rates ever better ones among the splits of two sizes, if any is above the bar.

        A split that fails for want of one kind of node rules out all that have fewer of those.
        """
        found: list[Rated] = []
        first = max(splits, key=self.estimate)
        while splits := [split for split in splits if self.ceiling(split) > bar_per_s * RUNG]:
            split = first if first in splits else splits[len(splits) // 2]
            rate_per_s, lacking = self._climb(split, bar_per_s)
            if rate_per_s:
                found.append(Rated(split, bar_per_s := rate_per_s))
            at = splits.index(split)
            splits = splits[at + 1 :] if lacking is NodeRole.PREFILL else splits[:at]
        return found

    def size_steps(self, mixed: list[Layout], bar_per_s: float) -> list[Rated]:
        """Rates ever better ones among the mixed layouts with sized steps, if any beats the bar."""
        found: list[Rated] = []
        sized = [replace(each, is_sized=True) for each in mixed if self.slo.tpot_s < inf]
        # Small nodes tend to win, and a layout that fails at the bar takes little time.
        for layout in sorted(sized, key=lambda each: each.mixed.ranks):
            if self.ceiling(layout) > bar_per_s and (rate := self._climb(layout, bar_per_s)[0]):
                found.append(Rated(layout, bar_per_s := rate))
        return found

    def confirm(self, rated: Rated) -> list[Rated]:
        """Its goodput with the real router and scheduler."""

        def play(requests: Iterable[TracedRequest]) -> Iterator[Outcome]:
            return SimulatedCluster(*self._nodes(rated.layout), RouterSettings()).play(requests)

        lap = partial(at_rate, self.trace)
        return [Rated(rated.layout, goodput(play, lap, self.slo, rated.goodput))]

    def attempt(self, layout: Layout, rate_per_s: float) -> NodeRole | None:
        """If it fails, the kind of node that it lacks most."""
        cluster, slo = QuickCluster(*self._nodes(layout)), self.slo
        profile = self.shapes[layout.computing.ranks].profile
        blame = Counter[NodeRole]()

        def play(requests: Iterable[TracedRequest]) -> Iterator[Outcome]:
            for outcome in cluster.play(requests):
                if not outcome.error and outcome.tpot_s > slo.tpot_s:
                    blame[NodeRole.DECODE] += 1
                elif not outcome.error and outcome.ttft_s > slo.ttft_s:
                    end, start = outcome.request.prompt_tokens, outcome.cached_tokens
                    if profile.predict_s(StepLoad().plus(start, end - start)) < slo.ttft_s:
                        blame[holdup(outcome.request.arrival_s)] += 1
                yield outcome

        def holdup(since_s: float) -> NodeRole:
            return NodeRole.DECODE if cluster.last_full_s >= since_s else NodeRole.PREFILL

        if sustains(play, at_rate(self.trace, rate_per_s), rate_per_s, slo):
            return None
        blame[holdup(0.0)] += 1
        return blame.most_common(1)[0][0]

    def _climb(self, layout: Layout, bar_per_s: float) -> tuple[float, NodeRole | None]:
        """Its goodput if that is above the bar, or else 0; and what it lacks to go higher."""
        attempt = cache(partial(self.attempt, layout))
        least_per_s = RUNG ** rung_of(RUNG * bar_per_s or _LEAST_SHARE * self.estimate(layout))
        if lacking := attempt(least_per_s):
            return 0.0, lacking
        guess_per_s = _FIRST_SHARE * self.promise(layout)
        found = highest_rate(lambda rate: not attempt(rate), guess_per_s, least_per_s)
        return found, attempt(RUNG ** (rung_of(found) + 1))

    def _nodes(self, layout: Layout) -> tuple[dict[NodeRole, int], dict[NodeRole, NodeShape]]:
        pools, slo = layout.pools.items(), self.slo if layout.is_sized else None
        shapes = {role: replace(self.shapes[pool.ranks], slo=slo) for role, pool in pools}
        return {role: pool.nodes for role, pool in pools}, shapes
