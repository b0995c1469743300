"""Bounds a node's latency and throughput by arithmetic, to prune and order the layout search."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Self

import numpy as np

from baton.core.slo import Slo
from baton.engine.step_cost import StepLoad
from baton_cli.planner.simulation.goodput import MAX_MISS_SHARE
from baton_cli.planner.simulation.shapes import NodeShape
from baton_cli.planner.traces import TracedRequest
from baton_cli.planner.workload import TOKENS_PER_PREFIX_ID

_TYPICAL_BATCH = 32  # at which the fixed cost of a decode step is taken
_MIN_SPARE_SHARE = 0.1  # of the tpot target, assumed to be left after that fixed cost


@dataclass(frozen=True)
class NodeBounds:
    """What one node can do on a workload, calculated without simulation.

    All figures assume a prefix cache that never evicts.
    """

    # The 90th percentile over the requests, when each has the node to itself.
    min_ttft_s: float
    min_tpot_s: float
    too_long_share: float  # of the requests, that exceed its context length
    # Upper bounds: the node does only this, at its best batch size, with no latency target.
    max_prefills_per_s: float
    max_answers_per_s: float
    # Estimates: the node meets the tpot target under evenly spaced arrivals.
    likely_answers_per_s: float
    likely_mixed_per_s: float

    @classmethod
    def of(cls, shape: NodeShape, trace: Sequence[TracedRequest], slo: Slo) -> Self:
        """Calculates the bounds for a node of this shape."""
        profile = shape.profile
        prompts, outputs = np.array([(r.prompt_tokens, r.output_tokens) for r in trace], float).T
        cached, steps = np.array(_cached_tokens(trace)), outputs - 1
        fits, windows = prompts + outputs <= shape.max_model_len, shape.windows
        contexts = np.array([windows.keys(int(n) - 1) for n in prompts + outputs / 2], float)
        starts_and_sizes = zip(
            cached.tolist(), (prompts - cached).astype(int).tolist(), strict=True
        )
        pairs = np.array([windows.pairs(*each) for each in starts_and_sizes], float)
        prompts_s = (prompts - cached) * profile.token_s + pairs * profile.pair_s
        single_step_s, reads_s = shape.decode_steps_s[1], contexts * profile.kv_token_s

        def percentile_s(times_s: np.ndarray) -> float:
            return float(
                np.quantile(np.where(fits, times_s, inf), 1 - MAX_MISS_SHARE, method="lower")
            )

        def mean(values: np.ndarray) -> float:
            return max(float(np.mean(values * fits)), 1e-9)

        max_batch = shape.max_num_seqs
        prompt_s, read_s = mean(prompts_s), mean(steps * reads_s)
        held_tokens = mean(steps * contexts) / mean(steps) + shape.state_tokens
        batch = min(max_batch, shape.pool_tokens / held_tokens)
        fixed_s = profile.predict_s(StepLoad.decode(_TYPICAL_BATCH))

        def likely_per_s(work_s: float) -> float:
            spare_share = max(1 - fixed_s / slo.tpot_s, _MIN_SPARE_SHARE)
            return min(spare_share / work_s, 1 / (work_s + mean(steps) * fixed_s / batch))

        answer_s = read_s + mean(steps) * profile.token_s / 2
        return cls(
            percentile_s(np.maximum(prompts_s, single_step_s)),
            percentile_s((single_step_s + reads_s) * (steps > 0)),
            1 - float(fits.mean()),
            1 / prompt_s,
            1 / (read_s + mean(steps) * shape.decode_steps_s[max_batch] / max_batch),
            likely_per_s(answer_s),
            likely_per_s(answer_s + prompt_s),
        )


def _cached_tokens(trace: Sequence[TracedRequest]) -> list[int]:
    """Returns the prefix cache hit of each request, if nothing is ever evicted."""
    seen, cached = set[int](), []
    for request in trace:
        known = len(seen.intersection(request.prefix_ids))
        cached.append(min(known * TOKENS_PER_PREFIX_ID, request.prompt_tokens - 1))
        seen.update(request.prefix_ids)
    return cached
