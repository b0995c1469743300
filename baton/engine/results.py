"""Brings a step's tokens back to the host, without waiting for them until someone asks."""

from collections.abc import Mapping

import torch
from torch import Tensor

from baton.core.request import Logprobs, Token
from baton.engine.step import Step, StepResult


class PendingResult:
    def __init__(
        self, step: Step, token_ids: Tensor, logits: Tensor, top_logprobs: Mapping[int, int]
    ) -> None:
        """Queues the copies. `top_logprobs` is keyed by the spans that want log-probabilities."""
        self._step = step
        self._top_logprobs = top_logprobs
        results = [token_ids]
        if top_logprobs:
            spans = torch.tensor(list(top_logprobs)).to(logits.device, non_blocking=True)
            logprobs = logits[spans].log_softmax(-1, dtype=torch.float32)
            top = logprobs.topk(max(top_logprobs.values()))
            results += [logprobs.gather(1, token_ids[spans, None].long()), top.indices, top.values]
        self._on_host = [result.to("cpu", non_blocking=True) for result in results]
        self._copied = None
        if logits.is_cuda:
            self._copied = torch.cuda.Event(blocking=True)  # sleep on it, do not spin
            self._copied.record()

    def __call__(self) -> StepResult:
        if self._copied:
            self._copied.synchronize()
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
