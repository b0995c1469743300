"""The output head of requests that ask for `prompt_logprobs`."""

import numpy as np
from torch import Tensor

from baton.core.request import PromptOutput, Request, SamplingParams
from baton.engine.step import Span
from baton.layers.context import ForwardContext
from baton.models.base import CausalLM
from baton.worker.device_copy import to_device
from baton.worker.logprobs import LogprobsTensors
from baton.worker.output_heads.base import OutputHead, PendingPromptOutput

_BATCH_TOKENS = 128  # scored at once, since each token has a whole vocabulary of logits


class PromptLogprobs(OutputHead):
    """Gives each prompt token its log-probability, from the hidden state of the token before it."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.prompt_logprobs is not None

    def __init__(self, model: CausalLM, request: Request) -> None:
        self._model, self._request = model, request

    def forward(self, span: Span, hidden: Tensor, context: ForwardContext) -> PendingPromptOutput:
        request, batches = self._request, []
        first, end = span.start + 1, min(span.start + span.size + 1, request.prompt_len)
        for start in range(first, end, _BATCH_TOKENS):
            ids = np.array(request.token_ids[start : min(start + _BATCH_TOKENS, end)], np.int64)
            rows, own = (
                hidden[start - first :][: len(ids)],
                context.narrow_logits(start - first, len(ids)),
            )
            logits = self._model.compute_logits(rows, None, own)
            num_top = [request.params.prompt_logprobs] * len(ids)
            batches.append(LogprobsTensors(logits, to_device(ids, hidden.device), num_top))
        return lambda: PromptOutput(
            first, tuple(each for batch in batches for each in batch.to_list() if each)
        )
