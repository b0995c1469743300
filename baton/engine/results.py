"""Brings a step's tokens back to the host, without waiting for them until someone asks."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from baton.core.request import Logprobs, Token
from baton.engine.step import Step, StepResult, StepTiming
from baton.kernels.marks import Mark, mark


class StepMarks(NamedTuple):
    previous_end: Mark
    start: Mark
    end: Mark


class PendingResult:
    def __init__(
        self,
        step: Step,
        marks: StepMarks,
        token_ids: Tensor,
        logits: Tensor,
        top_logprobs: Mapping[int, int],
    ) -> None:
        """Queues the copies. `top_logprobs` is keyed by the spans that want log-probabilities."""
        self._step = step
        self._marks = marks
        self._top_logprobs = top_logprobs
        results = [token_ids]
        if top_logprobs:
            spans = torch.tensor(list(top_logprobs)).to(logits.device, non_blocking=True)
            logprobs = logits[spans].log_softmax(-1, dtype=torch.float32)
            top = logprobs.topk(max(top_logprobs.values()))
            results += [logprobs.gather(1, token_ids[spans, None].long()), top.indices, top.values]
        self._on_host = [result.to("cpu", non_blocking=True) for result in results]
        self._copied = mark(logits.device)

    def timing(self) -> StepTiming:
        previous_end, start, end = self._marks
        return StepTiming(start.ms_since(previous_end) / 1e3, end.ms_since(start) / 1e3)

    def result(self) -> StepResult:
        self._copied.wait()
        token_ids, *columns = (result.tolist() for result in self._on_host)
        logprobs = {
            span: Logprobs(chosen, tuple(ids[:count]), tuple(values[:count]))
            for (span, count), [chosen], ids, values in zip(
                self._top_logprobs.items(), *columns, strict=True
            )
        }
        return [
            (Token(token_ids[i], logprobs.get(i)),) if span.samples else ()
            for i, span in enumerate(self._step.spans)
        ]
