"""Runs steps through a model. It holds every tensor of the engine, and decides nothing."""

from collections.abc import Callable
from itertools import takewhile

import torch
from torch import Tensor

from baton.core.node import Limits
from baton.core.units import ceil_div
from baton.engine.graphs import DecodeGraphs
from baton.engine.results import PendingResult
from baton.engine.rows import InputLayout, Ints, Rows
from baton.engine.step import LayerHook, Step, StepResult
from baton.kernels.batch import PagedBatch, SamplingBatch
from baton.kernels.linear import linear
from baton.kernels.sampling import sample
from baton.models.base import CausalModel, Context


def _ignore(layer: int) -> None:
    pass


class ModelRunner:
    def __init__(self, model: CausalModel, cache: Tensor, limits: Limits) -> None:
        """cache: [layers, blocks, kv_heads, 2, block_size, head_dim]"""
        self._model = model
        self._cache = cache
        self._max_spans = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        block_size = cache.shape[4]
        max_blocks = ceil_div(limits.max_model_len, block_size)
        self._rows = Rows(limits.max_num_seqs, max_blocks, block_size)
        self._block_tables = cache.new_zeros(self._rows.block_tables.shape, dtype=torch.int32)
        # A step takes its input from here when it is launched before the host has seen that token.
        self._last_sampled = cache.new_zeros(len(self._block_tables), dtype=torch.int32)
        self._logits = cache.new_empty(self._max_spans, len(model.output_embeddings))
        self._graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        def blank_inputs(size: int) -> Tensor:
            return self._upload(self._rows.pack(Step((), ()), padding=size)[1])

        def compute(inputs: Tensor, size: int) -> Tensor:
            return self._compute(inputs, InputLayout.of(size, size), size, (), _ignore)

        self._graphs = DecodeGraphs(self._max_spans, blank_inputs, compute)

    @torch.inference_mode()
    def launch(self, step: Step, hook: LayerHook | None = None) -> Callable[[], StepResult]:
        if hook:
            hook.started()
        if (changes := self._rows.apply(step)) is not None:
            rows, columns, blocks = self._upload(changes)
            self._block_tables[rows, columns] = blocks

        spans = step.spans
        singles = sum(1 for _ in takewhile(lambda span: span.size == 1, spans))
        if self._graphs and singles == len(spans) and not hook:
            bucket = self._graphs.bucket(singles)
            _, packed = self._rows.pack(step, padding=bucket - singles)
            token_ids = self._graphs.replay(bucket, self._stage(packed))
        else:
            layout, packed = self._rows.pack(step)
            chunks = tuple((span.size, span.start + span.size) for span in spans[singles:])
            written = hook.written if hook else _ignore
            token_ids = self._compute(self._upload(packed), layout, singles, chunks, written)

        top_logprobs = {
            i: count
            for i, span in enumerate(spans)
            if (count := self._rows.top_logprobs[span.row]) is not None and span.samples
        }
        return PendingResult(step, token_ids, self._logits, top_logprobs)

    def _compute(
        self,
        inputs: Tensor,
        at: InputLayout,
        singles: int,
        chunks: tuple[tuple[int, int], ...],
        written: Callable[[int], None],
    ) -> Tensor:
        """Samples a token after each span, and leaves their logits in `self._logits`."""
        batch = PagedBatch(
            positions=inputs[at.positions],
            slots=inputs[at.slots],
            block_tables=self._block_tables,
            rows=inputs[at.rows],
            starts=inputs[at.starts],
            lengths=inputs[at.lengths],
            singles=singles,
            chunks=chunks,
        )
        sampling = SamplingBatch(
            temperature=inputs[at.temperature].view(torch.float32),
            top_p=inputs[at.top_p].view(torch.float32),
            top_k=inputs[at.top_k],
            keys=inputs[at.keys],
        )
        given = inputs[at.token_ids]
        token_ids = given.where(given >= 0, self._last_sampled[(~given).clamp_(min=0)])

        context = Context(batch, self._cache, written)
        hidden = self._model.forward(self._model.embed(token_ids), context)
        if chunks:
            hidden = hidden.index_select(0, batch.starts[1:] - 1)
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
