"""Copies a step's inputs to the device, and presents them there as the kernels take them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from baton.core.node import Limits
from baton.core.units import ceil_div
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.engine.step import Step, StepShape
from baton.kernels.metadata import AttentionMetadata, SamplingMetadata, SharedPrefixMetadata
from baton.layers.context import LastTokens
from baton.worker.device_copy import stage_for_device, to_device
from baton.worker.input_batch import InputBatch, InputLayout, input_layout
from baton.worker.shared_prefixes import PrefixGroup


class StepInputs(NamedTuple):
    """One step's inputs on the device, as a single int32 tensor."""

    packed: Tensor
    shape: StepShape  # with padding, if the step runs as a CUDA graph

    @property
    def layout(self) -> InputLayout:
        return input_layout(self.shape)

    @property
    def token_ids(self) -> Tensor:
        """A view of the ids as they were packed, some of which stand for last sampled tokens."""
        return self.packed[self.layout.token_ids]

    @property
    def logits_indices(self) -> Tensor:
        return self.packed[self.layout.logits_indices]

    def sampling_metadata(self) -> SamplingMetadata:
        packed, layout = self.packed, self.layout
        return SamplingMetadata(
            temperature=packed[layout.temperature].view(torch.float32),
            top_p=packed[layout.top_p].view(torch.float32),
            top_k=packed[layout.top_k],
            keys=packed[layout.noise_keys],
        )

    def shared_prefixes(self) -> SharedPrefixMetadata | None:
        if not self.shape.shares_prefixes:
            return None
        packed, layout = self.packed, self.layout
        return SharedPrefixMetadata(
            num_parts=packed[layout.num_prefix_parts],
            parts=packed[layout.prefix_parts],
            tokens=packed[layout.prefix_tokens],
            spans=packed[layout.prefix_spans],
        )


class InputBuffers:
    """The device tensors that outlive a step: block tables, and each row's last sampled token."""

    def __init__(
        self, limits: Limits, block_size: int, group: TensorParallelGroup, device: torch.device
    ) -> None:
        self._group, self._device = group, device
        self.max_spans = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        max_blocks = ceil_div(limits.max_model_len, block_size)
        self.batch = InputBatch(limits.max_num_seqs, max_blocks, block_size)
        shape = self.batch.block_tables.shape
        self.block_tables = torch.zeros(shape, dtype=torch.int32, device=device)
        # A step takes its input from here when it is launched before the host has seen that token.
        self.last_sampled = self.block_tables.new_zeros(len(self.block_tables))
        self._arange = torch.arange(self.max_spans + 1, dtype=torch.int32, device=device)

    def update_block_tables(self, step: Step) -> None:
        if (changes := self.batch.update_block_tables(step)) is not None:
            rows, columns, blocks = to_device(changes, self._device)
            self.block_tables[rows, columns] = blocks

    def load(self, step: Step, shape: StepShape, groups: Sequence[PrefixGroup] = ()) -> StepInputs:
        """Copies the step's inputs into a new tensor on the device."""
        return StepInputs(to_device(self.batch.pack(step, shape, groups), self._device), shape)

    def load_into(
        self, inputs: StepInputs, step: Step, groups: Sequence[PrefixGroup] = ()
    ) -> StepInputs:
        """Copies the step's inputs over those of a CUDA graph."""
        staged = stage_for_device(self.batch.pack(step, inputs.shape, groups), self._device)
        inputs.packed.copy_(staged, non_blocking=True)
        return inputs

    # The methods below only queue work on the device, so a CUDA graph can capture them.

    def resolve_token_ids(self, inputs: StepInputs) -> Tensor:
        """Returns the step's input tokens, with each row's last sampled token filled in."""
        packed = inputs.token_ids
        token_ids = packed.where(packed >= 0, self.last_sampled[(~packed).clamp_(min=0)])
        token_ids.clamp_(min=0)  # a sequence that sampled NO_TOKEN already has a next step
        return self._group.broadcast(token_ids)  # only rank 0 has the sampling parameters

    def attn_metadata(self, inputs: StepInputs) -> AttentionMetadata:
        (packed, shape), layout = inputs, inputs.layout
        return AttentionMetadata(
            positions=packed[layout.positions],
            slot_mapping=packed[layout.slot_mapping],
            block_tables=self.block_tables,
            rows=packed[layout.rows],
            query_start_loc=packed[layout.query_start_loc],
            seq_lens=packed[layout.seq_lens],
            counts=packed[layout.counts],
            max_short_spans=shape.max_short_spans,
            short_span_len=shape.short_span_len,
            chunks=shape.chunks,
            shared_prefixes=inputs.shared_prefixes(),
        )

    def last_tokens(self, inputs: StepInputs, attn_metadata: AttentionMetadata) -> LastTokens:
        """Describes the batch that has only the last token of each span."""
        spans = inputs.shape.spans
        of_last_tokens = replace(
            attn_metadata,
            query_start_loc=self._arange[: spans + 1],
            counts=inputs.packed[inputs.layout.last_token_counts],
            max_short_spans=spans,
            short_span_len=1,
            chunks=(),
            shared_prefixes=None,
        )
        return LastTokens(inputs.logits_indices, of_last_tokens)

    def store_sampled(self, token_ids: Tensor, inputs: StepInputs) -> None:
        self.last_sampled[inputs.packed[inputs.layout.rows]] = token_ids
