"""Predicts a step's time from those that this node has measured."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from baton.engine.step import SHORT_SPAN, Span

Floats = NDArray[np.float64]

WINDOW_STEPS = 256  # of each kind: with prompts, and without
# A token costs little until the products take longer than reading the weights. Where that is
# depends on the device, so the cost of a token may rise at each of these.
_KNEES = 0, 64, 128, 256, 512
_RIDGE = 1e-6


class StepLoad(NamedTuple):
    """What a step's time depends on."""

    spans: int = 0
    tokens: int = 0
    short_kv_tokens: int = 0  # that its short spans read
    chunk_kv_tokens: int = 0  # and the others
    pairs: int = 0  # of a query and a key, in the spans of more than one token

    @classmethod
    def of(cls, spans: Iterable[Span]) -> Self:
        count = kv_tokens = 0
        prompts = []
        for span in spans:
            if span.size == 1:
                count, kv_tokens = count + 1, kv_tokens + span.start + 1
            else:
                prompts.append(span)
        load = cls(count, count, kv_tokens)
        for span in prompts:
            load = load.plus(span.start, span.size)
        return load

    def plus(self, start: int, size: int) -> Self:
        """With a stretch of a prompt."""
        spans, tokens, short, chunk, pairs = self
        end = start + size
        short, chunk = (short + end, chunk) if size <= SHORT_SPAN else (short, chunk + end)
        pairs += size * (start + end + 1) // 2
        return type(self)(spans + 1, tokens + size, short, chunk, pairs)


class StepTimes:
    """A sum of costs, none below 0, fitted to the relative errors of recent steps."""

    def __init__(self, paddings: Sequence[int] = ()) -> None:
        """A step with prompts runs as the first of `paddings` that has enough tokens, if any."""
        self._paddings = paddings
        terms = len(self._terms(StepLoad()))
        # Apart, so that a long spell of decoding does not wipe out what prompts cost.
        self._windows = np.zeros((2, WINDOW_STEPS, terms))
        self._counts = [0, 0]
        self._costs_s = [0.0] * terms

    def predict_s(self, load: StepLoad) -> float:
        return sum(map(float.__mul__, self._costs_s, map(float, self._terms(load))))

    def note(self, load: StepLoad, time_s: float) -> None:
        """It counts from the next `fit`."""
        kind = int(load.pairs > 0)
        self._windows[kind, self._counts[kind] % WINDOW_STEPS] = np.divide(
            self._terms(load), time_s
        )
        self._counts[kind] += 1

    def fit(self) -> None:
        rows = self._windows.reshape(-1, len(self._costs_s))
        gram = rows.T @ rows
        scales = np.sqrt(gram.diagonal())
        scales[scales == 0] = 1
        costs = _least_squares(gram / np.outer(scales, scales), rows.sum(axis=0) / scales)
        self._costs_s = (costs / scales).tolist()

    def _terms(self, load: StepLoad) -> list[int]:
        spans, tokens, short_kv_tokens, chunk_kv_tokens, pairs = load
        if pairs and (at := bisect_left(self._paddings, tokens)) < len(self._paddings):
            tokens = self._paddings[at]
        beyond = [tokens - knee if tokens > knee else 0 for knee in _KNEES]
        return [1, pairs > 0, spans, short_kv_tokens, chunk_kv_tokens, pairs, *beyond]


def _least_squares(gram: Floats, moments: Floats) -> Floats:
    """With nothing below 0: it leaves out the most negative term until there is none."""
    gram = gram + _RIDGE * np.eye(len(gram))
    while True:
        solution: Floats = np.linalg.solve(gram, moments).astype(np.float64)
        if solution[worst := solution.argmin()] >= 0:
            return solution
        gram[worst], gram[:, worst], moments[worst] = 0, 0, 0
        gram[worst, worst] = 1
