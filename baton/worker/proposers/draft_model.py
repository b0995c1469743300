"""Drafts with a smaller language model that has the same tokenizer."""

from torch import Tensor

from baton.engine.step import Step
from baton.layers.context import ForwardContext
from baton.models.base import CausalLM
from baton.worker.extensions.base import RunnerResources
from baton.worker.input_buffers import StepInputs
from baton.worker.proposers.base import Proposer


class DraftModelProposer(Proposer):
    """Computes drafts with the draft model, and keeps that model's KV up to date.

    The draft model also computes every token of every step, after the model has. So whenever a
    block is full, cached or sent, it has the KV of both.
    """

    @staticmethod
    def applies(resources: RunnerResources) -> bool:
        draft = resources.model.draft_model
        return draft is not None and isinstance(draft.module, CausalLM)

    def __init__(self, resources: RunnerResources) -> None:
        super().__init__(resources)
        draft = resources.model.draft_model
        assert draft
        assert isinstance(draft.module, CausalLM)
        self._draft = draft.module

    def predict(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        hidden = self._draft.forward(self._draft.embed(token_ids), context)
        return self._draft.compute_logits(hidden, out=self._logits[: len(hidden)])

    def after_forward(
        self,
        step: Step,
        inputs: StepInputs,
        token_ids: Tensor,
        hidden: Tensor,
        context: ForwardContext,
    ) -> None:
        self._draft.forward(self._draft.embed(token_ids), self._draft_context(context))
