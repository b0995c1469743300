"""Drafts with an EAGLE-3 model."""

from torch import Tensor

from baton.engine.step import Step
from baton.layers.context import ForwardContext
from baton.models.eagle3 import Eagle3
from baton.worker.extensions.base import RunnerResources
from baton.worker.input_buffers import StepInputs
from baton.worker.proposers.hidden_states import HiddenStateProposer


class Eagle3Proposer(HiddenStateProposer):
    """Computes drafts with EAGLE-3's layer, which reads states from several of the model's."""

    @staticmethod
    def applies(resources: RunnerResources) -> bool:
        draft = resources.model.draft_model
        return draft is not None and isinstance(draft.module, Eagle3)

    def __init__(self, resources: RunnerResources) -> None:
        model = resources.model
        assert model.draft_model
        draft = model.draft_model.module
        assert isinstance(draft, Eagle3)
        super().__init__(resources, len(draft.norm.weight))
        self._draft, self._embeddings = draft, draft.embed_tokens or model.embeddings

    def predict(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        previous = self._read_previous(context.attn_metadata)
        hidden = self._draft.midlayer.forward(
            self._embeddings.forward(token_ids), previous, context
        )
        self._store_guessed(hidden, context.attn_metadata)
        return self._draft.compute_logits(hidden, out=self._logits[: len(hidden)])

    def after_forward(
        self,
        step: Step,
        inputs: StepInputs,
        token_ids: Tensor,
        hidden: Tensor,
        context: ForwardContext,
    ) -> None:
        previous = self._store_true(self._draft.fuse_layer_inputs(), inputs, context.attn_metadata)
        embeddings = self._embeddings.forward(token_ids)
        self._draft.midlayer.write_kv(embeddings, previous, self._draft_context(context))
