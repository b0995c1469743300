"""A workload whose phases have equal work, of which prefill has 75% and 25% in turn."""

import random
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from baton.core.errors import BatonError
from baton.core.slo import Slo
from baton.engine.step_times import StepLoad
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.traces import TracedRequest

LONG_PROMPT_TOKENS = 6000
_SPREAD = 0.5  # lengths are drawn evenly from so far either side of their means


class Lengths(NamedTuple):
    prompt: int
    output: int


class Phases:
    """Work is a node's time: for answers, in the largest batch that meets the target."""

    def __init__(self, shape: NodeShape, slo: Slo, phase_s: float) -> None:
        self._shape, self._slo, self._phase_s = shape, slo, phase_s
        major_s = self.prefill_s(LONG_PROMPT_TOKENS)
        self.work_s = major_s / 0.75  # of a request, in either phase
        short = next(n for n in count(1) if self.prefill_s(n) >= major_s / 3)
        self.lengths = (
            self._with_answer(LONG_PROMPT_TOKENS, major_s / 3),
            self._with_answer(short, major_s),
        )

    def prefill_s(self, prompt: int) -> float:
        return self._shape.profile.predict_s(StepLoad().plus(0, prompt))

    def decode_s(self, lengths: Lengths) -> float:
        shape, context = self._shape, lengths.prompt + lengths.output // 2
        for batch in range(min(shape.max_num_seqs, shape.pool_tokens // context), 0, -1):
            step_s = shape.profile.predict_s(StepLoad.decode(batch, batch * context))
            if step_s <= self._slo.tpot_s:
                return lengths.output * step_s / batch
        raise BatonError(
            f"a lone answer to {lengths.prompt:,} tokens misses --slo, or fits no pool"
        )

    def requests(self, rate_per_s: float) -> Iterator[TracedRequest]:
        """Poisson arrivals without end. The first phase has the long prompts."""
        draw, now_s = random.Random(0), 0.0
        while True:
            now_s += draw.expovariate(rate_per_s)
            means = self.lengths[int(now_s // self._phase_s) % 2]
            prompt, output = (round(n * draw.uniform(1 - _SPREAD, 1 + _SPREAD)) for n in means)
            yield TracedRequest(now_s, prompt, output)

    def _with_answer(self, prompt: int, work_s: float) -> Lengths:
        return next(x for n in count(2) if self.decode_s(x := Lengths(prompt, n)) >= work_s)
