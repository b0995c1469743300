"""Builds the requests that `baton bench serve` sends and `baton plan` simulates."""

import random
from dataclasses import replace
from itertools import accumulate

import numpy as np

from baton.core.errors import BatonError
from baton_cli.planner.settings import LoadSettings
from baton_cli.planner.traces import TracedRequest, read_trace

TOKENS_PER_PREFIX_ID = 512
_DEFAULT_LIMIT = 100  # requests, without a trace


class Workload:
    """Requests with their arrival times and scaled lengths, and random prompts for them."""

    def __init__(self, settings: LoadSettings, requests: list[TracedRequest] | None = None) -> None:
        """Takes the requests from `requests`, or else from the settings' trace or lengths."""
        if not settings.scale:
            raise BatonError("--scale must be above 0")
        self._settings = settings
        self._seed = random.getrandbits(32) if settings.seed is None else settings.seed
        if not requests and settings.trace:
            requests = read_trace(settings.trace)[: settings.limit]
        elif not requests:
            fixed = TracedRequest(0.0, settings.input_len, settings.output_len)
            requests = [fixed] * (settings.limit or _DEFAULT_LIMIT)
        self.requests = [
            replace(
                r,
                arrival_s=arrival_s,
                prompt_tokens=self._scaled(r.prompt_tokens),
                output_tokens=self._scaled(r.output_tokens),
            )
            for r, arrival_s in zip(requests, self._arrivals_s(requests), strict=True)
        ]

    def prompt(self, index: int) -> list[int]:
        """Builds one request's prompt. A whole trace's prompts at once would take gigabytes."""
        request, tokens = self.requests[index], list[int]()
        for prefix_id in request.prefix_ids:
            tokens += self._tokens(f"prefix {prefix_id}", self._scaled(TOKENS_PER_PREFIX_ID))
        tokens += self._tokens(f"request {index}", max(request.prompt_tokens - len(tokens), 0))
        return tokens[: request.prompt_tokens]

    def _tokens(self, name: str, count: int) -> list[int]:
        """Draws the tokens for `name`. It uses numpy, since slow code here delays every stream."""
        generator = np.random.default_rng(random.Random(f"{self._seed} {name}").getrandbits(64))
        tokens: list[int] = generator.integers(self._settings.vocab_size, size=count).tolist()
        return tokens

    def _scaled(self, tokens: int) -> int:
        return max(round(tokens * self._settings.scale), 1)

    def _arrivals_s(self, requests: list[TracedRequest]) -> list[float]:
        rate, span_s = self._settings.request_rate, requests[-1].arrival_s
        if rate == 0:
            raise BatonError("--request-rate must be above 0")
        if rate is None:
            return [0.0 if self._settings.concurrency else r.arrival_s for r in requests]
        if span_s:  # keep the trace's bursts
            return [r.arrival_s * (len(requests) - 1) / rate / span_s for r in requests]
        generator = random.Random(self._seed)
        return list(accumulate((generator.expovariate(rate) for _ in requests[1:]), initial=0.0))
