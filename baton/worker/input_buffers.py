"""Copies a step's inputs to the device, and presents them there as the kernels take them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.core.kv import KVLayout
from baton.core.node import Limits
from baton.core.speculation import MAX_DRAFT_STEP_TOKENS
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.engine.step import Step, StepShape
from baton.kernels.metadata import (
    AttentionMetadata,
    SamplingMetadata,
    SharedPrefixMetadata,
    StateMetadata,
)
from baton.layers.context import LastTokens
from baton.worker.device_copy import stage_for_device, to_device
from baton.worker.input_batch import InputBatch, InputLayout, aligned
from baton.worker.shared_prefixes import PrefixGroup

PackVariant = Callable[[Step, StepShape], NDArray[np.int32]]


class StepInputs(NamedTuple):
    """One step's inputs on the device, as a single int32 tensor."""

    packed: Tensor
    shape: StepShape  # with padding, if the step runs as a CUDA graph
    layout: InputLayout

    @property
    def token_ids(self) -> Tensor:
        """A view of the ids as they were packed, some of which stand for last sampled tokens."""
        return self.packed[self.layout.token_ids]

    @property
    def logits_indices(self) -> Tensor:
        return self.packed[self.layout.logits_indices]

    @property
    def logits_rows(self) -> Tensor:
        return self.packed[self.layout.logits_rows]

    @property
    def max_accepted(self) -> Tensor:
        return self.packed[self.layout.max_accepted]

    @property
    def variant_inputs(self) -> Tensor:
        """What a runner extension packed for the shape's variant."""
        return self.packed[self.layout.size :]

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


class TokenInputs(ABC):
    """Further int32 inputs for each token of every step and of every drafter's pass."""

    num_fields: int

    @abstractmethod
    def shape_of(self, step: Step, shape: StepShape) -> StepShape:
        """Returns the shape that the step needs in place of its usual one."""

    @abstractmethod
    def pack(self, step: Step, fields: NDArray[np.int32]) -> None:
        """Fills in `fields`: [num_fields, tokens with padding], which start as zeros."""

    @abstractmethod
    def describe(
        self, fields: Tensor, shape: StepShape, groups: list[AttentionMetadata]
    ) -> list[AttentionMetadata]:
        """Adds what the layers read of the fields on the device. A CUDA graph captures this."""


class InputBuffers:
    """The device tensors that outlive a step: block tables, and what each row last sampled."""

    def __init__(
        self,
        limits: Limits,
        kv_layout: KVLayout,
        group: TensorParallelGroup,
        device: torch.device,
        max_drafts: int = 0,
    ) -> None:
        self._group, self._device = group, device
        self.max_spans = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        self.max_drafts = max_drafts  # of a span
        self.max_draft_step_tokens = max_drafts and min(
            MAX_DRAFT_STEP_TOKENS, limits.max_num_batched_tokens, self.max_spans * (1 + max_drafts)
        )
        self._kv_layout = kv_layout
        self.batch = InputBatch(limits.max_num_seqs, limits.max_model_len, kv_layout)
        shape = self.batch.block_tables.shape
        self.block_tables = torch.zeros(shape, dtype=torch.int32, device=device)
        self._group_tables = self.block_tables.unbind()
        # A step takes its input from here when it is launched before the host has seen that token.
        self.last_sampled = self.block_tables.new_zeros(limits.max_num_seqs + 1)
        self._arange = torch.arange(self.max_spans + 1, dtype=torch.int32, device=device)
        # Likewise, how many drafts the row's last span had accepted, if its step had drafts.
        self.num_accepted = torch.zeros_like(self.last_sampled, dtype=torch.int64)
        self.pack_variant: PackVariant | None = None  # for the shapes that have a variant
        self.token_inputs: TokenInputs | None = None
        self._span_offsets = torch.arange(max_drafts + 1, device=device)

    def shape_of(self, step: Step) -> StepShape:
        """Returns the step's shape without a graph's padding."""
        shape = step.shape()
        if self.max_drafts and step.has_drafts:
            shape = StepShape.with_drafts(shape.tokens, self.max_drafts)
        if self.max_drafts and any(span.max_shift for span in step.spans):
            shape = shape._replace(max_shift=self.max_drafts)
        return self.token_inputs.shape_of(step, shape) if self.token_inputs else shape

    def update_block_tables(self, step: Step) -> None:
        if (changes := self.batch.update_block_tables(step)) is not None:
            groups, rows, columns, blocks = to_device(changes, self._device)
            self.block_tables[groups, rows, columns] = blocks

    def load(self, step: Step, shape: StepShape, groups: Sequence[PrefixGroup] = ()) -> StepInputs:
        """Copies the step's inputs into a new tensor on the device."""
        packed = to_device(self._pack(step, shape, groups), self._device)
        return StepInputs(packed, shape, self.batch.layout(shape))

    def load_into(
        self, inputs: StepInputs, step: Step, groups: Sequence[PrefixGroup] = ()
    ) -> StepInputs:
        """Copies the step's inputs over those of a CUDA graph."""
        staged = stage_for_device(self._pack(step, inputs.shape, groups), self._device)
        inputs.packed.copy_(staged, non_blocking=True)
        return inputs

    def _pack(
        self, step: Step, shape: StepShape, groups: Sequence[PrefixGroup]
    ) -> NDArray[np.int32]:
        packed = self.batch.pack(step, shape, groups)
        if shape.variant:
            assert self.pack_variant
            packed = np.concatenate([packed, self.pack_variant(step, shape)])
        if self.token_inputs:
            fields = np.zeros((self.token_inputs.num_fields, aligned(shape.tokens)), np.int32)
            self.token_inputs.pack(step, fields)
            padding = np.zeros(aligned(len(packed)) - len(packed), np.int32)
            packed = np.concatenate([packed, padding, fields.ravel()])
        return packed

    # The methods below only queue work on the device, so a CUDA graph can capture them.

    def resolve(self, inputs: StepInputs) -> Tensor:
        """Completes the inputs with what the step before sampled, and returns the input tokens.

        It must come before anything else reads the inputs.
        """
        if inputs.shape.max_shift:
            self._shift(inputs)
        packed = inputs.token_ids
        token_ids = packed.where(packed >= 0, self.last_sampled[(~packed).clamp_(min=0)])
        token_ids.clamp_(min=0)  # a sequence that sampled NO_TOKEN already has a next step
        return self._group.broadcast(token_ids)  # only rank 0 has the sampling parameters

    def group_metadata(self, inputs: StepInputs) -> list[AttentionMetadata]:
        """Describes the batch to the layers of each cache group."""
        packed, shape, layout = inputs
        positions, rows, starts = (
            packed[each] for each in (layout.positions, layout.rows, layout.query_start_loc)
        )
        seq_lens, counts = packed[layout.seq_lens], packed[layout.counts]
        shared_prefixes = inputs.shared_prefixes()
        kv_layout, tables = self._kv_layout, self._group_tables
        groups = zip(kv_layout.token_groups, tables, layout.slot_mappings, strict=False)
        metadata = [
            AttentionMetadata(
                positions=positions,
                slot_mapping=packed[slots],
                block_tables=block_tables,
                rows=rows,
                query_start_loc=starts,
                seq_lens=seq_lens,
                counts=counts,
                max_short_spans=shape.max_short_spans,
                short_span_len=shape.short_span_len,
                chunks=shape.chunks,
                shared_prefixes=shared_prefixes if kind.keeps_all_blocks else None,
            )
            for kind, block_tables, slots in groups
        ]
        for kind, block_tables in zip(kv_layout.state_groups, tables[len(metadata) :], strict=True):
            sizes = kind.state_blocks, kind.log_blocks, kv_layout.log_tokens
            states = StateMetadata(packed[layout.state_borders], *sizes)
            metadata.append(replace(metadata[0], block_tables=block_tables, states=states))
        if self.token_inputs:
            return self.token_inputs.describe(self.token_fields(inputs), shape, metadata)
        return metadata

    def token_fields(self, inputs: StepInputs) -> Tensor:
        """Returns what `token_inputs` packed: [num_fields, tokens]."""
        assert self.token_inputs
        count, tokens = self.token_inputs.num_fields, inputs.shape.tokens
        return inputs.packed[-count * aligned(tokens) :].view(count, -1)[:, :tokens]

    def last_tokens(
        self, inputs: StepInputs, group_metadata: Sequence[AttentionMetadata]
    ) -> LastTokens:
        """Describes the batch that has only the last token of each span."""
        spans = inputs.shape.spans
        starts, counts = self._arange[: spans + 1], inputs.packed[inputs.layout.last_token_counts]
        of_last_tokens = [
            replace(
                each,
                query_start_loc=starts,
                counts=counts,
                max_short_spans=spans,
                short_span_len=1,
                chunks=(),
                shared_prefixes=None,
            )
            for each in group_metadata
        ]
        return LastTokens(inputs.logits_indices, of_last_tokens)

    def store_sampled(self, token_ids: Tensor, inputs: StepInputs) -> None:
        """Keeps each span's outcome for the next step. `token_ids` is by row of logits."""
        rows = inputs.packed[inputs.layout.rows]
        if inputs.shape.max_drafts:
            num_accepted, token_ids = self._verify(token_ids, inputs)
            self.num_accepted[rows] = num_accepted
        self.last_sampled[rows] = token_ids

    def _verify(self, sampled: Tensor, inputs: StepInputs) -> tuple[Tensor, Tensor]:
        """Returns how many of each span's drafts are accepted, and the token after those.

        A draft is accepted if it and those before it equal what was sampled at their positions.
        Sampling noise depends only on the position, so that never changes the answer.
        """
        firsts = inputs.packed[inputs.layout.query_start_loc][:-1]
        # [spans, max_drafts + 1]. Where it reaches past a shorter span, `max_accepted` stops it.
        tokens = (firsts[:, None] + self._span_offsets).clamp_(max=len(sampled) - 1)
        by_span = sampled[tokens]
        is_equal = by_span[:, :-1] == inputs.token_ids[tokens][:, 1:]
        num_accepted = is_equal.long().cumprod(1).sum(1).minimum(inputs.max_accepted)
        return num_accepted, by_span.gather(1, num_accepted[:, None])[:, 0]

    def _shift(self, inputs: StepInputs) -> None:
        """Moves each span past the drafts that its row has just accepted, in place."""
        packed, shape, layout = inputs
        shifts = self._group.broadcast(self.num_accepted).index_select(0, packed[layout.shift_rows])
        choices = packed[layout.shift_values].view(-1, layout.shifted_inputs, shape.max_shift + 1)
        values = choices.gather(2, shifts[:, None, None].expand(-1, layout.shifted_inputs, 1))
        packed[: layout.scratch.stop][packed[layout.shift_targets]] = values.view(-1)
