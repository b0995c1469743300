"""The runner extension that keeps LoRA adapters in slots, and tells the layers who uses each."""

from dataclasses import replace
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.step import NO_ADAPTER, AdapterLoad, Step, StepShape
from baton.kernels.events import SideStream, record_event
from baton.kernels.lora_types import ENTRY_FIELDS, LoraSlots
from baton.layers.context import ForwardContext
from baton.worker.extensions.base import RunnerExtension, RunnerResources
from baton.worker.input_buffers import StepInputs
from baton.worker.lora.tiles import tile_layout


class _Variant(IntEnum):
    """A step runs only the kernels that its adapters need."""

    BASE = 0
    ADAPTERS = 1
    ADAPTED_EXPERTS = 2  # the experts' products run unfused, with an update after each


class LoraRunner(RunnerExtension):
    """Owns the slots on the device, which the engine fills and assigns through its steps."""

    @staticmethod
    def applies(resources: RunnerResources) -> bool:
        return resources.model.adapters is not None

    def __init__(self, resources: RunnerResources) -> None:
        assert resources.model.adapters
        self._store = store = resources.model.adapters
        like, count = resources.logits, store.num_slots
        self._slots = LoraSlots(
            like.new_empty(count, store.slot_elements),
            like.new_zeros(count, store.num_entries, ENTRY_FIELDS, dtype=torch.int64),
            store.max_rank,
        )
        self._device, self._copy_stream = like.device, SideStream(like.device)
        self._variants = [_Variant.ADAPTERS] * count  # that each slot's adapter needs
        self._last_uses = [record_event(self._device)] * count
        self._in_use = set[int]()  # by the step that is being launched
        self.max_variant = _Variant.ADAPTED_EXPERTS if store.has_experts else _Variant.ADAPTERS
        self.persistent_tensors = self._slots.weights, self._slots.table

    def start_step(self, step: Step) -> int:
        for load in step.adapter_loads:
            self._load(load)
        self._in_use = {*step.adapter_slots} - {NO_ADAPTER}
        return int(max((self._variants[slot] for slot in self._in_use), default=_Variant.BASE))

    def pack_variant_inputs(self, step: Step, shape: StepShape) -> NDArray[np.int32]:
        """Returns the tiles of the tokens, and then those of the spans unless all are sampled."""
        count = len(self._variants)
        by_span = np.array(step.adapter_slots, np.int32)
        by_token = by_span.repeat([span.size for span in step.spans]) if len(by_span) else by_span
        packed = tile_layout(shape.tokens, count).pack(by_token)
        if shape.samples_every_token:
            return packed
        return np.concatenate([packed, tile_layout(shape.spans, count).pack(by_span)])

    def extend_context(self, inputs: StepInputs, context: ForwardContext) -> ForwardContext:
        if not (shape := inputs.shape).variant:
            return context
        count, adapts_experts = len(self._variants), shape.variant == _Variant.ADAPTED_EXPERTS
        packed: Tensor = inputs.variant_inputs
        layout = tile_layout(shape.tokens, count)
        by_token = sampled = layout.view(packed, self._slots, adapts_experts)
        if not shape.samples_every_token:
            packed, layout = packed[layout.size :], tile_layout(shape.spans, count)
            sampled = layout.view(packed, self._slots, adapts_experts)
        if last_tokens := context.last_tokens:
            groups = [replace(each, lora=sampled) for each in last_tokens.group_metadata]
            last_tokens = last_tokens._replace(group_metadata=groups)
        groups = [replace(each, lora=by_token) for each in context.group_metadata]
        return replace(context, group_metadata=groups, last_tokens=last_tokens, logits_lora=sampled)

    def take_output(self) -> None:
        if self._in_use:
            launched = record_event(self._device)
            for slot in self._in_use:
                self._last_uses[slot] = launched

    def _load(self, load: AdapterLoad) -> None:
        """Copies an adapter beside the steps in flight, unless one of them uses the slot."""
        slot, adapter = load.slot, self._store[load.digest]
        with self._copy_stream:
            self._last_uses[slot].wait_on_device()
            weights, table, _ = self._slots
            weights[slot, : len(adapter.weights)].copy_(adapter.weights, non_blocking=True)
            table[slot].copy_(adapter.table, non_blocking=True)
            loaded = record_event(self._device)
        loaded.wait_on_device()
        needs_experts = adapter.adapts_experts
        self._variants[slot] = _Variant.ADAPTED_EXPERTS if needs_experts else _Variant.ADAPTERS
