"""Turns the outcomes of a run into its figures."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from baton.core.slo import Slo
from baton_cli.bench.load import Outcome


@dataclass(frozen=True)
class Spread:
    p50_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Summary:
    requests: int
    errors: dict[str, int]  # how often each came
    duration_s: float
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    ttft: Spread | None
    tpot: Spread | None
    gap: Spread | None  # between the chunks of a stream
    goodput_per_s: float | None  # requests that met the targets
    slo_share: float | None  # of all requests, failed ones included


def latencies_ms(outcomes: Iterable[Outcome]) -> dict[str, list[float]]:
    good = [outcome for outcome in outcomes if not outcome.error]
    return {
        "ttft": [1e3 * outcome.ttft_s for outcome in good],
        "tpot": [1e3 * outcome.tpot_s for outcome in good if outcome.output_tokens > 1],
        "gap": [1e3 * (b - a) for outcome in good for a, b in pairwise(outcome.chunks_s)],
    }


def summarize(outcomes: list[Outcome], slo: Slo | None) -> Summary:
    good = [outcome for outcome in outcomes if not outcome.error]
    duration_s = max(outcome.ended_s for outcome in outcomes)
    met = sum(slo.is_met(outcome.ttft_s, outcome.tpot_s) for outcome in good) if slo else 0
    spreads = {
        name: Spread(*np.percentile(values, [50, 99]).tolist()) if values else None
        for name, values in latencies_ms(outcomes).items()
    }
    return Summary(
        requests=len(outcomes),
        errors=dict(Counter(outcome.error for outcome in outcomes if outcome.error).most_common()),
        duration_s=duration_s,
        requests_per_s=len(good) / duration_s,
        prompt_tokens_per_s=sum(outcome.prompt_tokens for outcome in good) / duration_s,
        output_tokens_per_s=sum(outcome.output_tokens for outcome in good) / duration_s,
        goodput_per_s=met / duration_s if slo else None,
        slo_share=met / len(outcomes) if slo else None,
        **spreads,
    )
