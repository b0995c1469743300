"""Runs the vision encoder, and merges its output into a step's input embeddings."""

from itertools import accumulate

import numpy as np
from torch import Tensor

from baton.engine.encoder_cache import ENCODER_BATCH_TILES, num_encoder_slots
from baton.engine.step import EncoderInput, Step
from baton.models.base import VisionLanguageModel
from baton.worker.device_copy import to_device
from baton.worker.extensions.base import RunnerExtension, RunnerResources


class EncoderRunner(RunnerExtension):
    """Encodes image tiles into the slots that the scheduler's `EncoderCacheManager` assigns."""

    @staticmethod
    def applies(resources: RunnerResources) -> bool:
        return isinstance(resources.model, VisionLanguageModel)

    def __init__(self, resources: RunnerResources) -> None:
        assert isinstance(resources.model, VisionLanguageModel)
        self._model = model = resources.model
        weight, tile_tokens = model.output_embeddings, model.processor.tile_tokens
        num_slots = num_encoder_slots(tile_tokens, resources.settings.max_encoder_cache)
        self._slots = weight.new_empty(num_slots, tile_tokens, weight.shape[1])

    def can_use_graph(self, step: Step) -> bool:
        return not step.encoder_inputs

    def before_forward(self, step: Step, embeddings: Tensor) -> None:
        for first in range(0, len(step.encoder_inputs), ENCODER_BATCH_TILES):
            batch = step.encoder_inputs[first : first + ENCODER_BATCH_TILES]
            if new := {tile.slot: tile.pixels for tile in batch if tile.pixels is not None}:
                for slot, encoding in zip(new, self._encode([*new.values()]), strict=True):
                    self._slots[slot] = encoding
            self._merge_embeddings(step, batch, embeddings)

    def warm_up(self) -> None:
        self._encode([bytes(3 * self._model.processor.tile_size**2)] * ENCODER_BATCH_TILES)

    def _encode(self, tiles: list[bytes]) -> Tensor:
        """Returns [tiles, tile_tokens, hidden]."""
        size = self._model.processor.tile_size
        pixels = np.frombuffer(bytearray().join(tiles), np.uint8).reshape(-1, size, size, 3)
        return self._model.encode(to_device(pixels, self._slots.device))

    def _merge_embeddings(
        self, step: Step, tiles: tuple[EncoderInput, ...], embeddings: Tensor
    ) -> None:
        offsets = accumulate((span.size for span in step.spans), initial=0)
        spans = {
            span.row: (span, offset) for span, offset in zip(step.spans, offsets, strict=False)
        }
        for tile in tiles:
            span, offset = spans[tile.row]
            # A span may begin or end inside a tile.
            start, end = max(tile.start, span.start), min(tile.end, span.start + span.size)
            target = embeddings[offset + start - span.start :][: end - start]
            target.copy_(self._slots[tile.slot, start - tile.start : end - tile.start])
