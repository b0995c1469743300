"""Describes the work in a step, and predicts a step's time from that description."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from baton.core.windows import NO_WINDOWS, Windows
from baton.engine.step import SHORT_SPAN

Floats = NDArray[np.float64]

WINDOW_STEPS = 256  # measured steps to keep of each kind: with prefill, and decode only
# A token costs little until the matrix products take longer than reading the weights. That point
# depends on the device, so the fitted cost of a token may rise at each of these token counts.
_BREAKPOINTS = 0, 64, 128, 256, 512
_RIDGE = 1e-6


class TokenRange(Protocol):
    """The positions that a step computes for one sequence. A `Span` is one."""

    @property
    def start(self) -> int: ...

    @property
    def size(self) -> int: ...


class StepLoad(NamedTuple):
    """The totals of a step that its time depends on. A chunk is a span longer than SHORT_SPAN.

    With sliding windows, KV tokens and pairs are means over the layers, as `Windows` counts them.
    """

    spans: int = 0
    tokens: int = 0
    short_kv_tokens: int = 0  # KV tokens that the short spans read
    chunk_kv_tokens: int = 0  # KV tokens that the chunks read
    pairs: int = 0  # (query, key) pairs of all spans but the decodes
    chunk_pairs: int = 0  # (query, key) pairs of the chunks alone

    @classmethod
    def decode(cls, batch: int, kv_tokens: int = 0) -> Self:
        """Returns the load of `batch` decodes, which together read `kv_tokens` of KV."""
        return cls(batch, batch, kv_tokens)

    @classmethod
    def of(cls, spans: Iterable[TokenRange], windows: Windows = NO_WINDOWS) -> Self:
        """Returns the load of a step. A span of one token counts as a decode."""
        batch = kv_tokens = 0
        prefills = []
        for span in spans:
            if span.size == 1:
                batch, kv_tokens = batch + 1, kv_tokens + windows.keys(span.start)
            else:
                prefills.append(span)
        load = cls(batch, batch, kv_tokens)
        for span in prefills:
            load = load.plus(span.start, span.size, windows)
        return load

    def plus(self, start: int, size: int, windows: Windows = NO_WINDOWS) -> Self:
        """Returns this load with the prefill of `size` tokens from position `start` added."""
        spans, tokens, short_kv, chunk_kv, pairs, chunk_pairs = self
        keys, new_pairs = windows.keys(start, size), windows.pairs(start, size)
        if size <= SHORT_SPAN:
            short_kv += keys
        else:
            chunk_kv, chunk_pairs = chunk_kv + keys, chunk_pairs + new_pairs
        return type(self)(
            spans + 1, tokens + size, short_kv, chunk_kv, pairs + new_pairs, chunk_pairs
        )


class StepCostModel(ABC):
    """Predicts the time of a step from its load.

    A node fits one to its own steps. The planner calculates one from the hardware's figures, and
    the benchmarks' roofline is one that gives a lower bound.
    """

    @abstractmethod
    def predict_s(self, load: StepLoad) -> float:
        """Returns the time of a step with this load."""


class FittedStepCost(StepCostModel):
    """A linear cost model, fitted to the steps that this node has measured recently.

    The fit minimizes relative errors, and keeps every coefficient non-negative.
    """

    def __init__(self, paddings: Sequence[int] = ()) -> None:
        """A step with prefill is padded to the first size in `paddings` that fits it, if any."""
        self._paddings = paddings
        num_features = len(self._features(StepLoad()))
        # Two windows, so that a long run of decode steps does not erase the cost of prefill.
        self._windows = np.zeros((2, WINDOW_STEPS, num_features))
        self._counts = [0, 0]
        self._costs_s = [0.0] * num_features

    def predict_s(self, load: StepLoad) -> float:
        return sum(map(float.__mul__, self._costs_s, map(float, self._features(load))))

    def record(self, load: StepLoad, time_s: float) -> None:
        """Records a measured step. Predictions change only at the next `fit`."""
        kind = int(load.pairs > 0)
        self._windows[kind, self._counts[kind] % WINDOW_STEPS] = np.divide(
            self._features(load), time_s
        )
        self._counts[kind] += 1

    def fit(self) -> None:
        """Fits the coefficients to the recorded steps."""
        rows = self._windows.reshape(-1, len(self._costs_s))
        gram = rows.T @ rows
        scales = np.sqrt(gram.diagonal())
        scales[scales == 0] = 1
        costs = _least_squares(gram / np.outer(scales, scales), rows.sum(axis=0) / scales)
        self._costs_s = (costs / scales).tolist()

    def _features(self, load: StepLoad) -> list[int]:
        spans, tokens, short_kv_tokens, chunk_kv_tokens, pairs, _ = load
        if pairs and (index := bisect_left(self._paddings, tokens)) < len(self._paddings):
            tokens = self._paddings[index]
        excess_tokens = [tokens - each if tokens > each else 0 for each in _BREAKPOINTS]
        return [1, pairs > 0, spans, short_kv_tokens, chunk_kv_tokens, pairs, *excess_tokens]


def _least_squares(gram: Floats, moments: Floats) -> Floats:
    """Solves the normal equations, dropping the most negative coefficient until none is left."""
    gram = gram + _RIDGE * np.eye(len(gram))
    while True:
        solution: Floats = np.linalg.solve(gram, moments).astype(np.float64)
        if solution[worst := solution.argmin()] >= 0:
            return solution
        gram[worst], gram[:, worst], moments[worst] = 0, 0, 0
        gram[worst, worst] = 1
