"""Runs steps through a model. It holds every tensor of the engine, and decides nothing."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from baton.core.node import Limits
from baton.core.units import ceil_div
from baton.engine.graphs import StepGraphs
from baton.engine.results import PendingResult, StepMarks
from baton.engine.rows import InputLayout, Ints, Rows
from baton.engine.step import Launched, LayerHook, Step, StepShape
from baton.engine.tapes import TapedForward
from baton.kernels.batch import PagedBatch, SamplingBatch
from baton.kernels.linear import linear
from baton.kernels.marks import mark
from baton.kernels.sampling import sample
from baton.models.base import CausalModel, Context, Ends


def _ignore(layer: int) -> None:
    pass


class ModelRunner:
    def __init__(self, model: CausalModel, cache: Tensor, limits: Limits) -> None:
        """cache: [layers, blocks, kv_heads, 2, block_size, head_dim]"""
        self._model = model
        self._forward: Callable[[Tensor, Context], Tensor] = model.forward
        self._cache = cache
        self._max_tokens = limits.max_num_batched_tokens
        self._max_spans = min(limits.max_num_seqs, self._max_tokens)
        block_size = cache.shape[4]
        max_blocks = ceil_div(limits.max_model_len, block_size)
        self._rows = Rows(limits.max_num_seqs, max_blocks, block_size)
        self._block_tables = cache.new_zeros(self._rows.block_tables.shape, dtype=torch.int32)
        # A step takes its input from here when it is launched before the host has seen that token.
        self._last_sampled = cache.new_zeros(len(self._block_tables), dtype=torch.int32)
        self._logits = cache.new_empty(self._max_spans, len(model.output_embeddings))
        self._one_each = torch.arange(self._max_spans + 1, dtype=torch.int32, device=cache.device)
        self._graphs: StepGraphs | None = None
        self._last_end = mark(cache.device)

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        def blank_inputs(shape: StepShape) -> Tensor:
            return self._upload(self._rows.pack(Step((), ()), shape))

        self._graphs = StepGraphs(self._max_spans, self._max_tokens, blank_inputs, self._compute)

    def use_tapes(self) -> None:
        self._forward = TapedForward(self._model)

    @torch.inference_mode()
    def launch(self, step: Step, hook: LayerHook | None = None) -> Launched:
        if hook:
            hook.started()
        if (changes := self._rows.apply(step)) is not None:
            rows, columns, blocks = self._upload(changes)
            self._block_tables[rows, columns] = blocks

        shape, written = step.shape(), hook.written if hook else _ignore
        graph = self._graphs.fit(shape, by_layer=hook is not None) if self._graphs else None
        if graph:
            graph.inputs.copy_(self._stage(self._rows.pack(step, graph.shape)), non_blocking=True)
            start = mark(self._cache.device)
            token_ids = graph.replay(written)
        else:
            inputs = self._upload(self._rows.pack(step, shape))
            start = mark(self._cache.device)
            token_ids = self._compute(inputs, shape, written)
        marks = StepMarks(self._last_end, start, mark(self._cache.device))
        self._last_end = marks.end

        top_logprobs = {
            i: count
            for i, span in enumerate(step.spans)
            if (count := self._rows.top_logprobs[span.row]) is not None and span.samples
        }
        return PendingResult(step, marks, token_ids, self._logits, top_logprobs)

    def _compute(self, inputs: Tensor, shape: StepShape, written: Callable[[int], None]) -> Tensor:
        """Samples a token after each span, and leaves their logits in `self._logits`."""
        at = InputLayout.of(shape.tokens, shape.spans)
        batch = PagedBatch(
            positions=inputs[at.positions],
            slots=inputs[at.slots],
            block_tables=self._block_tables,
            rows=inputs[at.rows],
            starts=inputs[at.starts],
            lengths=inputs[at.lengths],
            counts=inputs[at.counts],
            most_singles=shape.most_singles,
            chunks=shape.chunks,
        )
        sampling = SamplingBatch(
            temperature=inputs[at.temperature].view(torch.float32),
            top_p=inputs[at.top_p].view(torch.float32),
            top_k=inputs[at.top_k],
            keys=inputs[at.keys],
        )
        given = inputs[at.token_ids]
        token_ids = given.where(given >= 0, self._last_sampled[(~given).clamp_(min=0)])

        ends = None
        if shape.chunks != ():
            starts, counts = self._one_each[: shape.spans + 1], inputs[at.end_counts]
            alone = replace(
                batch, starts=starts, counts=counts, most_singles=shape.spans, chunks=()
            )
            ends = Ends(inputs[at.last_tokens], alone)
        context = Context(batch, self._cache, written, ends)
        hidden = self._forward(self._model.embed(token_ids), context)
        logits = linear(hidden, self._model.output_embeddings, out=self._logits[: len(hidden)])
        sampled = sample(logits, sampling)
        self._last_sampled[batch.rows] = sampled
        return sampled

    def _stage(self, array: Ints) -> Tensor:
        """From pinned memory, a copy to the GPU waits for nothing that is queued there."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self._cache.is_cuda else tensor

    def _upload(self, array: Ints) -> Tensor:
        return self._stage(array).to(self._cache.device, non_blocking=True)
