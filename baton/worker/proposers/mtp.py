"""Multi-token prediction (MTP): drafts with the model's own extra layer, as in DeepSeek-V3."""

import numpy as np
import torch
from torch import Tensor

from baton.core.speculation import MAX_DRAFTS
from baton.engine.step import Step
from baton.kernels.sampling import sample
from baton.layers.context import ForwardContext
from baton.worker.cuda_graphs import CudaGraphs, LayerCallback, ignore_layer
from baton.worker.device_copy import to_device
from baton.worker.extensions.base import RunnerResources
from baton.worker.input_buffers import StepInputs
from baton.worker.proposers.base import DraftTokens, Proposer

# Each row keeps its hidden states in a ring, by position: its next span may follow any draft.
_RING_SIZE = MAX_DRAFTS + 1


class MtpProposer(Proposer):
    """Computes drafts with the MTP layer, and keeps that layer's KV up to date.

    Before the model runs, each draft takes one pass through the layer, which reads the hidden state
    and the token of the pass before it. After the model has run, the layer's KV is rewritten from
    the true hidden states, for every token of every step.
    """

    @staticmethod
    def applies(resources: RunnerResources) -> bool:
        return resources.model.mtp_layer is not None

    def __init__(self, resources: RunnerResources) -> None:
        model, buffers = resources.model, resources.buffers
        assert model.mtp_layer
        self._model, self._layer = model, model.mtp_layer
        self._kv_cache, self._buffers, self._logits = resources.kv_cache, buffers, resources.logits
        weight = model.output_embeddings
        self._hidden = weight.new_zeros(len(buffers.last_sampled) * _RING_SIZE, weight.shape[1])
        self._graphs: CudaGraphs | None = None

    def propose(self, step: Step) -> DraftTokens | None:
        spans = step.spans
        # After KV from a peer or a cache, the previous token's hidden state is unknown.
        if unknown := [(span.row, span.start - 1) for span in spans if not span.continues_row]:
            indices = np.array([row * _RING_SIZE + at % _RING_SIZE for row, at in unknown])
            self._hidden.index_fill_(0, to_device(indices, self._hidden.device), 0)

        drafts_by_row: dict[int, list[int]] = {}
        for index, span in enumerate(spans):
            if span.needs_proposal:
                drafts_by_row.setdefault(span.row, []).append(index)
        if not drafts_by_row:
            return None
        # The longest first, so that each pass continues the leading rows of the one before it.
        chains = sorted(drafts_by_row.values(), key=len, reverse=True)
        span_indices, passes = list[int](), list[Tensor]()
        for depth in range(len(chains[0])):
            drafts = [chain[depth] for chain in chains if depth < len(chain)]
            preceding = Step((), tuple(spans[index - 1] for index in drafts))
            passes.append(self._run_pass(preceding, passes[-1][: len(drafts)] if passes else None))
            span_indices += drafts
        return DraftTokens(span_indices, torch.cat(passes))

    def needs_all_hidden_states(self, step: Step) -> bool:
        return True

    def after_forward(
        self, step: Step, token_ids: Tensor, hidden: Tensor, context: ForwardContext
    ) -> None:
        """Writes the layer's KV, from each token and the hidden state of the token before it."""
        metadata = context.attn_metadata
        rows, starts, seq_lens = metadata.rows, metadata.query_start_loc, metadata.seq_lens
        # A span's first token follows a state from the ring. A draft follows its neighbour in the
        # batch instead, so its state from the ring goes to an unused place past the end.
        previous, firsts = torch.cat([hidden[:1], hidden]), starts[:-1].clone()
        firsts[1:].masked_fill_(rows[1:] == rows[:-1], len(hidden))
        previous[firsts] = self._hidden[_ring_index(rows, seq_lens - starts.diff() - 1)]
        self._hidden[_ring_index(rows, seq_lens - 1)] = hidden[(starts[1:] - 1).clamp_(min=0)]
        self._layer.write_kv(self._model.embed(token_ids), previous[:-1], context)

    def capture_graphs(self, lazily: bool) -> None:
        self._graphs = CudaGraphs(self._buffers)
        if not lazily:
            self._graphs.capture_all(self._predict)

    def destroy_graphs(self) -> None:
        if self._graphs:
            self._graphs.destroy()
        self._graphs = None

    def _run_pass(self, step: Step, token_ids: Tensor | None) -> Tensor:
        """Guesses what each of these spans of one token will sample."""
        shape, count, buffers = step.shape(), len(step.spans), self._buffers
        graph = self._graphs.find(shape, self._predict) if self._graphs else None
        inputs = buffers.load_into(graph.inputs, step) if graph else buffers.load(step, shape)
        if token_ids is not None:
            inputs.token_ids[:count] = token_ids
        # The KV of a pass is not final, so the layer hook is not told of it.
        drafts = graph.replay(ignore_layer) if graph else self._predict(inputs, ignore_layer)
        return drafts[:count].clone()  # the next pass may replay the same graph

    def _predict(self, inputs: StepInputs, on_kv_written: LayerCallback) -> Tensor:
        """Samples with the noise that the model will use, so similar logits give the same token."""
        metadata, model = self._buffers.attn_metadata(inputs), self._model
        hidden = self._layer.forward(
            model.embed(self._buffers.resolve_token_ids(inputs)),
            self._hidden[_ring_index(metadata.rows, metadata.positions - 1)],
            ForwardContext(metadata, self._kv_cache, on_kv_written, None),
        )
        self._hidden[_ring_index(metadata.rows, metadata.positions)] = hidden
        logits = model.compute_logits(hidden, out=self._logits[: len(hidden)])
        # A layer that computes NaN only drafts badly, since the model verifies every draft.
        return sample(logits, inputs.sampling_metadata()).clamp_(min=0)


def _ring_index(rows: Tensor, positions: Tensor) -> Tensor:
    return rows * _RING_SIZE + positions % _RING_SIZE
