"""The default workload of `baton bench rebalance`."""

import random
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from baton.core.errors import BatonError
from baton.core.slo import Slo
from baton.engine.step_cost import StepLoad
from baton_cli.planner.simulation.shapes import NodeShape
from baton_cli.planner.traces import TracedRequest

LONG_PROMPT_TOKENS = 6000
_SPREAD = 0.5  # lengths are uniform within this share of their means


class Lengths(NamedTuple):
    """A phase's mean prompt and output tokens."""

    prompt: int
    output: int


class PhasedWorkload:
    """Alternates two phases of equal work, of which prefill takes 75% in one and 25% in the other.

    Work is a node's time. Decoding is counted in the largest batch that meets the target.
    """

    def __init__(self, shape: NodeShape, slo: Slo, phase_s: float) -> None:
        self._shape, self._slo, self._phase_s = shape, slo, phase_s
        major_s = self._prefill_s(LONG_PROMPT_TOKENS)
        self.work_s = major_s / 0.75  # of a request, in either phase
        short = next(n for n in count(1) if self._prefill_s(n) >= major_s / 3)
        self.lengths = (
            self._with_answer(LONG_PROMPT_TOKENS, major_s / 3),
            self._with_answer(short, major_s),
        )

    def _prefill_s(self, prompt: int) -> float:
        return self._shape.profile.predict_s(StepLoad().plus(0, prompt, self._shape.windows))

    def _decode_s(self, lengths: Lengths) -> float:
        shape = self._shape
        context = shape.windows.keys(lengths.prompt + lengths.output // 2 - 1)
        for batch in range(min(shape.max_num_seqs, shape.pool_tokens // context), 0, -1):
            step_s = shape.profile.predict_s(StepLoad.decode(batch, batch * context))
            if step_s <= self._slo.tpot_s:
                return lengths.output * step_s / batch
        raise BatonError(
            f"a lone answer to {lengths.prompt:,} tokens misses --slo, or fits no pool"
        )

    def requests(self, rate_per_s: float) -> Iterator[TracedRequest]:
        """Yields endless Poisson arrivals. The first phase has the long prompts."""
        rng, now_s = random.Random(0), 0.0
        while True:
            now_s += rng.expovariate(rate_per_s)
            means = self.lengths[int(now_s // self._phase_s) % 2]
            prompt, output = (round(n * rng.uniform(1 - _SPREAD, 1 + _SPREAD)) for n in means)
            yield TracedRequest(now_s, prompt, output)

    def _with_answer(self, prompt: int, work_s: float) -> Lengths:
        """Finds the shortest answer to this prompt that takes `work_s` to decode."""
        return next(x for n in count(2) if self._decode_s(x := Lengths(prompt, n)) >= work_s)
