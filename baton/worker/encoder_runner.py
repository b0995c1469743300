"""Lays pictures into a step's input embeddings, and keeps the encodings of recent tiles."""

from collections import OrderedDict
from itertools import accumulate

import numpy as np
from torch import Tensor

from baton.engine.step import Step, Tile
from baton.models.base import VisionLanguageModel
from baton.worker.device_copy import upload

BATCH_TILES = 8  # at once, which bounds the encoder's memory whatever a step holds


class Inlayer:
    def __init__(self, model: VisionLanguageModel, cache_tokens: int) -> None:
        self._model = model
        self._processor = model.processor
        weight, tile_tokens = model.output_embeddings, model.processor.tile_tokens
        slots = max(cache_tokens // tile_tokens, BATCH_TILES)
        self._encodings = weight.new_empty(slots, tile_tokens, weight.shape[1])
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first

    def lay(self, step: Step, embeddings: Tensor) -> None:
        """In place. A span may begin or end inside a tile."""
        offsets = accumulate((span.size for span in step.spans), initial=0)
        spans = {span.row: (span, at) for span, at in zip(step.spans, offsets, strict=False)}
        for first in range(0, len(step.encoder_inputs), BATCH_TILES):
            batch = step.encoder_inputs[first : first + BATCH_TILES]
            self._bring_in([tile for _, tile in batch])
            for row, tile in batch:
                span, at = spans[row]
                start, end = max(tile.start, span.start), min(tile.end, span.start + span.size)
                encoding = self._encodings[self._slots[tile.name]]
                target = embeddings[at + start - span.start :][: end - start]
                target.copy_(encoding[start - tile.start : end - tile.start])

    def forget(self) -> None:
        self._slots.clear()

    def rehearse(self) -> None:
        self._encode([bytes(3 * self._processor.tile_size**2)] * BATCH_TILES)

    def _bring_in(self, tiles: list[Tile]) -> None:
        missing: dict[bytes, bytes] = {}
        for tile in tiles:
            if tile.name in self._slots:
                self._slots.move_to_end(tile.name)
            else:
                missing[tile.name] = tile.pixels
        if missing:
            for name, encoding in zip(missing, self._encode([*missing.values()]), strict=True):
                is_full = len(self._slots) == len(self._encodings)
                slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
                self._slots[name] = slot
                self._encodings[slot] = encoding

    def _encode(self, tiles: list[bytes]) -> Tensor:
        side = self._processor.tile_size
        pixels = np.frombuffer(bytearray().join(tiles), np.uint8).reshape(-1, side, side, 3)
        return self._model.encode(upload(pixels, self._encodings.device))
