"""The output heads that read a prompt's hidden states: its log-probabilities, or its embedding."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from baton.core.request import PoolingType, PromptOutput, Request
from baton.engine.step import Span, Step
from baton.models.base import CausalLM
from baton.worker.device_copy import upload
from baton.worker.logprobs import Scores

PendingReading = Callable[[], PromptOutput]  # to call once the step is done

_SCORED_TOKENS = 128  # at once: each has a whole vocabulary of logits


class Readers:
    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._requests: dict[int, Request] = {}  # by row
        self._sums: dict[int, Tensor] = {}

    def plan(self, step: Step) -> dict[int, Span]:
        """The spans to read, by their places. A step with any must keep every token to its end."""
        for row, request in step.new_sequences:
            self._requests.pop(row, None)
            if request.params.pooling or request.params.prompt_logprobs is not None:
                self._requests[row] = request
        if not self._requests:
            return {}
        return {
            index: span
            for index, span in enumerate(step.spans)
            if span.row in self._requests and span.start < self._requests[span.row].prompt_len
        }

    def read(self, span: Span, hidden: Tensor) -> PendingReading:
        """hidden: [span.size, hidden]"""
        request = self._requests[span.row]
        head = self._pool if request.params.pooling else self._score
        return head(request, span, hidden)

    def _score(self, request: Request, span: Span, hidden: Tensor) -> PendingReading:
        first, end = span.start + 1, min(span.start + span.size + 1, request.prompt_len)
        parts = []
        for at in range(first, end, _SCORED_TOKENS):
            token_ids = np.array(request.token_ids[at : min(at + _SCORED_TOKENS, end)], np.int64)
            logits = self._model.compute_logits(hidden[at - first :][: len(token_ids)])
            tops = [request.params.prompt_logprobs] * len(token_ids)
            parts.append(Scores(logits, upload(token_ids, hidden.device), tops))
        return lambda: PromptOutput(
            first, tuple(each for part in parts for each in part.read() if each)
        )

    def _pool(self, request: Request, span: Span, hidden: Tensor) -> PendingReading:
        pooled = hidden[-1].to(torch.float32, copy=True)  # the next step may reuse `hidden`
        if request.params.pooling is PoolingType.MEAN:
            before = self._sums[span.row] if span.start else 0.0
            self._sums[span.row] = before + hidden.sum(0, dtype=torch.float32)
            pooled = self._sums[span.row] / (span.start + span.size)
        if not span.samples:
            return PromptOutput
        on_host = pooled.to("cpu", non_blocking=True)
        return lambda: PromptOutput(embedding=tuple(on_host.tolist()))
