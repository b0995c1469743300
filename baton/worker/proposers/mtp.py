"""Multi-token prediction (MTP): drafts with the model's own extra layer, as in DeepSeek-V3."""

import numpy as np
import torch
from torch import Tensor

from baton.engine.step import Step
from baton.layers.context import ForwardContext
from baton.worker.device_copy import to_device
from baton.worker.extensions.base import RunnerResources
from baton.worker.input_buffers import StepInputs
from baton.worker.proposers.base import Proposer


class MtpProposer(Proposer):
    """Computes drafts with the MTP layer, and keeps that layer's KV up to date.

    A pass through the layer reads the hidden state and the token of the pass before it. After the
    model has run, the layer's KV is rewritten from the true hidden states, for every token of
    every step.
    """

    @staticmethod
    def applies(resources: RunnerResources) -> bool:
        return resources.model.mtp_layer is not None

    def __init__(self, resources: RunnerResources) -> None:
        super().__init__(resources)
        model, buffers = resources.model, resources.buffers
        assert model.mtp_layer
        self._model, self._layer = model, model.mtp_layer
        # A row keeps its hidden states in a ring, by position: its next span may follow any draft.
        self._ring_size = buffers.max_drafts + 1
        weight, rows = model.output_embeddings, len(buffers.last_sampled)
        self._hidden = weight.new_zeros(rows * self._ring_size, weight.shape[1])

    def prepare_inputs(self, step: Step, inputs: StepInputs) -> None:
        # After KV from a peer or a cache, the previous token's hidden state is unknown.
        if unknown := [(span.row, span.start - 1) for span in step.spans if not span.continues_row]:
            size = self._ring_size
            indices = np.array([row * size + position % size for row, position in unknown])
            self._hidden.index_fill_(0, to_device(indices, self._hidden.device), 0)
        super().prepare_inputs(step, inputs)

    def predict(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        rows, positions = context.attn_metadata.rows, context.attn_metadata.positions
        previous = self._hidden[self._ring_index(rows, positions - 1)]
        hidden = self._layer.forward(self._model.embed(token_ids), previous, context)
        self._hidden[self._ring_index(rows, positions)] = hidden
        return self._model.compute_logits(hidden, out=self._logits[: len(hidden)])

    def needs_all_hidden_states(self, step: Step) -> bool:
        return True

    def after_forward(
        self,
        step: Step,
        inputs: StepInputs,
        token_ids: Tensor,
        hidden: Tensor,
        context: ForwardContext,
    ) -> None:
        """Writes the layer's KV, from each token and the hidden state of the token before it."""
        metadata, sampled_from = context.attn_metadata, inputs.logits_indices
        rows, starts, seq_lens = metadata.rows, metadata.query_start_loc, metadata.seq_lens
        # A span's first token follows a state from the ring. A padding span begins past all tokens.
        previous = torch.cat([hidden[:1], hidden])
        previous[starts[:-1]] = self._hidden[self._ring_index(rows, seq_lens - starts.diff() - 1)]
        positions = metadata.positions[sampled_from]
        self._hidden[self._ring_index(inputs.logits_rows, positions)] = hidden[sampled_from]
        self._layer.write_kv(self._model.embed(token_ids), previous[:-1], context)

    def _ring_index(self, rows: Tensor, positions: Tensor) -> Tensor:
        return rows * self._ring_size + positions % self._ring_size
