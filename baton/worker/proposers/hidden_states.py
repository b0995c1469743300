"""The base of the proposers that read a token together with the hidden state before it."""

import numpy as np
import torch
from torch import Tensor

from baton.engine.step import Step
from baton.kernels.metadata import AttentionMetadata
from baton.worker.device_copy import to_device
from baton.worker.extensions.base import RunnerResources
from baton.worker.input_buffers import StepInputs
from baton.worker.proposers.base import Proposer


class HiddenStateProposer(Proposer):
    """Keeps each row's latest hidden states, from one pass or step to the next.

    A pass reads the state that the pass before it guessed. After the model has run, the drafter's
    KV is rewritten from the true states, for every token of every step.
    """

    def __init__(self, resources: RunnerResources, hidden_size: int) -> None:
        super().__init__(resources)
        # A row keeps its states in a ring, by position: its next span may follow any draft.
        self._ring_size = resources.buffers.max_drafts + 1
        rows = len(resources.buffers.last_sampled)
        self._hidden = resources.logits.new_zeros(rows * self._ring_size, hidden_size)

    def prepare_inputs(self, step: Step, inputs: StepInputs) -> None:
        # After KV from a peer or a cache, the previous token's hidden state is unknown.
        if unknown := [(span.row, span.start - 1) for span in step.spans if not span.continues_row]:
            size = self._ring_size
            indices = np.array([row * size + position % size for row, position in unknown])
            self._hidden.index_fill_(0, to_device(indices, self._hidden.device), 0)
        super().prepare_inputs(step, inputs)

    def _read_previous(self, batch: AttentionMetadata) -> Tensor:
        """Returns a copy of the state before each token of a pass."""
        return self._hidden[self._ring_index(batch.rows, batch.positions - 1)]

    def _store_guessed(self, hidden: Tensor, batch: AttentionMetadata) -> None:
        self._hidden[self._ring_index(batch.rows, batch.positions)] = hidden

    def _store_true(self, hidden: Tensor, inputs: StepInputs, batch: AttentionMetadata) -> Tensor:
        """Takes the states of all a step's tokens, and returns the state before each of them."""
        starts, sampled_from = batch.query_start_loc, inputs.logits_indices
        # A span's first token follows a state from the ring. A padding span begins past all tokens.
        previous = torch.cat([hidden[:1], hidden])
        before_spans = self._ring_index(batch.rows, batch.seq_lens - starts.diff() - 1)
        previous[starts[:-1]] = self._hidden[before_spans]
        kept = self._ring_index(inputs.logits_rows, batch.positions[sampled_from])
        self._hidden[kept] = hidden[sampled_from]
        return previous[:-1]

    def _ring_index(self, rows: Tensor, positions: Tensor) -> Tensor:
        return rows * self._ring_size + positions % self._ring_size
