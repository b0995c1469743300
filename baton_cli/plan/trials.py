"""Simulates layouts at rates, until it knows their goodput or that they are not the best."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from baton.core.node import NodeRole
from baton.core.settings import RouterSettings
from baton.core.slo import Slo
from baton_cli.bench.traces import TracedRequest
from baton_cli.plan.bounds import Bounds
from baton_cli.plan.layouts import Layout
from baton_cli.simulation.cluster import SimulatedCluster
from baton_cli.simulation.goodput import RUNG, at_rate, goodput, highest_rate, rung_of, sustains
from baton_cli.simulation.node import NodeShape
from baton_cli.simulation.outcome import Outcome
from baton_cli.simulation.quick import QuickCluster

ROUGH_RUNGS = 4
_LEAST_SHARE = 0.02  # of a layout's estimate: a goodput below that counts as none
_FIRST_SHARE = 0.8  # of it, where the search for its goodput starts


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
        bounds, pools = self.bounds, layout.pools.values()
        first, *_, last = *pools, *pools
        computer, owner = bounds[first.ranks], bounds[last.ranks]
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

    def rate(self, layout: Layout) -> list[Rated]:
        guess_per_s = _FIRST_SHARE * self.estimate(layout)
        goodput = self._goodput(layout, guess_per_s, 0.0)[0] if self.ceiling(layout) else 0.0
        return [Rated(layout, goodput)]

    def compare(self, layout: Layout, best: Rated) -> list[Rated]:
        """Rates it roughly, unless it is better. Most of the time goes into trials that pass."""
        if not self.ceiling(layout):
            return [Rated(layout, 0.0)]
        attempt, bar_per_s = cache(partial(self.attempt, layout)), best.goodput * RUNG
        if self.ceiling(layout) > bar_per_s and not attempt(RUNG ** rung_of(bar_per_s)):
            return [
                Rated(layout, highest_rate(lambda rate: not attempt(rate), bar_per_s, bar_per_s))
            ]
        share = min(self.estimate(layout) / self.estimate(best.layout), RUNG ** -(ROUGH_RUNGS - 1))
        goodput = highest_rate(
            lambda rate: rung_of(rate) < rung_of(bar_per_s) and not attempt(rate),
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
            least_per_s = bar_per_s * RUNG
            guess_per_s = least_per_s or _FIRST_SHARE * self.estimate(split)
            rate_per_s, lacking = self._goodput(split, guess_per_s, least_per_s)
            if rate_per_s:
                found.append(Rated(split, bar_per_s := rate_per_s))
            at = splits.index(split)
            splits = splits[at + 1 :] if lacking is NodeRole.PREFILL else splits[:at]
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
        profile = self.shapes[next(iter(layout.pools.values())).ranks].profile
        blame = Counter[NodeRole]()

        def play(requests: Iterable[TracedRequest]) -> Iterator[Outcome]:
            for outcome in cluster.play(requests):
                if not outcome.error and outcome.tpot_s > slo.tpot_s:
                    blame[NodeRole.DECODE] += 1
                elif not outcome.error and outcome.ttft_s > slo.ttft_s:
                    end, start = outcome.request.prompt_tokens, outcome.cached_tokens
                    pairs = (end**2 - start**2) // 2
                    if profile.totals_s(1, end - start, 0, pairs) < slo.ttft_s:  # or none would do
                        blame[holdup(outcome.request.arrival_s)] += 1
                yield outcome

        def holdup(since_s: float) -> NodeRole:
            return NodeRole.DECODE if cluster.last_full_s >= since_s else NodeRole.PREFILL

        if sustains(play, at_rate(self.trace, rate_per_s), rate_per_s, slo):
            return None
        blame[holdup(0.0)] += 1
        return blame.most_common(1)[0][0]

    def _goodput(
        self, layout: Layout, guess_per_s: float, least_per_s: float
    ) -> tuple[float, NodeRole | None]:
        """And what it lacks for the next rung."""
        attempt = cache(partial(self.attempt, layout))
        least_per_s = least_per_s or _LEAST_SHARE * self.estimate(layout)
        found = highest_rate(lambda rate: not attempt(rate), guess_per_s, least_per_s)
        return found, attempt(RUNG ** (rung_of(found) + 1 if found else rung_of(least_per_s)))

    def _nodes(self, layout: Layout) -> tuple[dict[NodeRole, int], dict[NodeRole, NodeShape]]:
        pools = layout.pools.items()
        return {r: pool.nodes for r, pool in pools}, {r: self.shapes[p.ranks] for r, p in pools}
