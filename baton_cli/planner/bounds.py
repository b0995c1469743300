"""What arithmetic alone says of a kind of node under a workload. It steers the search."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Self

import numpy as np

from baton.core.slo import Slo
from baton.engine.step_times import StepLoad
from baton_cli.planner.simulation.goodput import MOST_MISSED
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.traces import TracedRequest
from baton_cli.planner.workload import TOKENS_PER_PREFIX_ID

_USUAL_BATCH = 32
_LEAST_ROOM = 0.1


@dataclass(frozen=True)
class Bounds:
    """All with a cache that never evicts. Rates are for one node."""

    # Among all but the worst tenth of the requests, each alone on the node.
    least_ttft_s: float
    least_tpot_s: float
    too_long_share: float
    # If it did nothing else, at its most efficient and with no target.
    most_prefills_per_s: float
    most_answers_per_s: float
    # Rough: within the target for the time per token, at an even pace.
    likely_answers_per_s: float
    likely_mixed_per_s: float

    @classmethod
    def of(cls, shape: NodeShape, trace: Sequence[TracedRequest], slo: Slo) -> Self:
        profile = shape.profile
        prompts, outputs = np.array([(r.prompt_tokens, r.output_tokens) for r in trace], float).T
        cached, steps = np.array(_cached_tokens(trace)), outputs - 1
        fits, contexts = prompts + outputs <= shape.max_model_len, prompts + outputs / 2
        pairs = (prompts**2 - cached**2) / 2
        prompts_s = (prompts - cached) * profile.token_s + pairs * profile.pair_s
        lone_s, reads_s = shape.singles_s[1], contexts * profile.kv_token_s

        def worst_s(times_s: np.ndarray) -> float:
            return float(np.quantile(np.where(fits, times_s, inf), 1 - MOST_MISSED, method="lower"))

        def mean(values: np.ndarray) -> float:
            return max(float(np.mean(values * fits)), 1e-9)

        full = shape.max_num_seqs
        prompt_s, read_s = mean(prompts_s), mean(steps * reads_s)
        batch = min(full, shape.pool_tokens * mean(steps) / mean(steps * contexts))
        fixed_s = profile.predict_s(StepLoad.decode(_USUAL_BATCH))

        def likely_per_s(work_s: float) -> float:
            room = max(1 - fixed_s / slo.tpot_s, _LEAST_ROOM)
            return min(room / work_s, 1 / (work_s + mean(steps) * fixed_s / batch))

        answer_s = read_s + mean(steps) * profile.token_s / 2
        return cls(
            worst_s(np.maximum(prompts_s, lone_s)),
            worst_s((lone_s + reads_s) * (steps > 0)),
            1 - float(fits.mean()),
            1 / prompt_s,
            1 / (read_s + mean(steps) * shape.singles_s[full] / full),
            likely_per_s(answer_s),
            likely_per_s(answer_s + prompt_s),
        )


def _cached_tokens(trace: Sequence[TracedRequest]) -> list[int]:
    seen, cached = set[int](), []
    for request in trace:
        known = len(seen.intersection(request.prefix_ids))
        cached.append(min(known * TOKENS_PER_PREFIX_ID, request.prompt_tokens - 1))
        seen.update(request.prefix_ids)
    return cached
