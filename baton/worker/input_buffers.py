"""Brings a step's inputs to the device, and reads them there as the kernels take them."""

from dataclasses import replace

import torch
from torch import Tensor

from baton.core.node import Limits
from baton.core.units import ceil_div
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.engine.step import Step, StepShape
from baton.kernels.metadata import AttentionMetadata, SamplingMetadata
from baton.models.base import LastTokens
from baton.worker.cuda_graphs import Graph
from baton.worker.device_copy import stage, upload
from baton.worker.input_batch import InputLayout, Rows


class Feed:
    def __init__(
        self, limits: Limits, block_size: int, group: TensorParallelGroup, device: torch.device
    ) -> None:
        self._group, self._device = group, device
        self.max_spans = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        max_blocks = ceil_div(limits.max_model_len, block_size)
        self._rows = Rows(limits.max_num_seqs, max_blocks, block_size)
        shape = self._rows.block_tables.shape
        self._block_tables = torch.zeros(shape, dtype=torch.int32, device=device)
        # A step takes its input from here when it is launched before the host has seen that token.
        self.last_sampled = self._block_tables.new_zeros(len(self._block_tables))
        self._one_each = torch.arange(self.max_spans + 1, dtype=torch.int32, device=device)

    def apply(self, step: Step) -> None:
        if (changes := self._rows.apply(step)) is not None:
            rows, columns, blocks = upload(changes, self._device)
            self._block_tables[rows, columns] = blocks

    def inputs(self, step: Step, shape: StepShape, graph: Graph | None = None) -> Tensor:
        """In the graph's own tensor, if there is a graph."""
        packed = self._rows.pack(step, shape)
        if graph:
            return graph.inputs.copy_(stage(packed, self._device), non_blocking=True)
        return upload(packed, self._device)

    def blank(self, shape: StepShape) -> Tensor:
        return self.inputs(Step((), ()), shape)

    # The rest can be part of a graph.

    def given(self, inputs: Tensor, shape: StepShape) -> Tensor:
        """A view of the token ids, as they were packed."""
        return inputs[InputLayout.of(shape.tokens, shape.spans).token_ids]

    def token_ids(self, inputs: Tensor, shape: StepShape) -> Tensor:
        given = self.given(inputs, shape)
        token_ids = given.where(given >= 0, self.last_sampled[(~given).clamp_(min=0)])
        token_ids.clamp_(min=0)  # after NO_TOKEN, the sequence's next step is already on its way
        return self._group.broadcast(token_ids)  # only rank 0 knows how to sample

    def batch(self, inputs: Tensor, shape: StepShape) -> AttentionMetadata:
        at = InputLayout.of(shape.tokens, shape.spans)
        return AttentionMetadata(
            positions=inputs[at.positions],
            slot_mapping=inputs[at.slots],
            block_tables=self._block_tables,
            rows=inputs[at.rows],
            query_start_loc=inputs[at.starts],
            seq_lens=inputs[at.lengths],
            counts=inputs[at.counts],
            max_short_spans=shape.max_short_spans,
            short_span_len=shape.short_span_len,
            chunks=shape.chunks,
        )

    def ends(self, inputs: Tensor, shape: StepShape, batch: AttentionMetadata) -> LastTokens:
        at = InputLayout.of(shape.tokens, shape.spans)
        starts, counts = self._one_each[: shape.spans + 1], inputs[at.end_counts]
        alone = replace(
            batch,
            query_start_loc=starts,
            counts=counts,
            max_short_spans=shape.spans,
            short_span_len=1,
            chunks=(),
        )
        return LastTokens(inputs[at.last_tokens], alone)

    def sampling(self, inputs: Tensor, shape: StepShape) -> SamplingMetadata:
        at = InputLayout.of(shape.tokens, shape.spans)
        return SamplingMetadata(
            temperature=inputs[at.temperature].view(torch.float32),
            top_p=inputs[at.top_p].view(torch.float32),
            top_k=inputs[at.top_k],
            keys=inputs[at.keys],
        )

    def remember(self, token_ids: Tensor, inputs: Tensor, shape: StepShape) -> None:
        self.last_sampled[inputs[InputLayout.of(shape.tokens, shape.spans).rows]] = token_ids
