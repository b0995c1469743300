"""Decides which image tiles a step encodes, and which encodings the runner keeps."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from cachetools import LRUCache

from baton.engine.sequence import Sequence
from baton.engine.step import EncoderInput

# The vision encoder takes this many tiles at once, which bounds its memory whatever a step holds.
ENCODER_BATCH_TILES = 8


def num_encoder_slots(tile_tokens: int, cache_tokens: int) -> int:
    """Returns how many tiles the encoder cache holds. It always has room for one batch."""
    return max(cache_tokens // tile_tokens if tile_tokens else 0, ENCODER_BATCH_TILES)


class Tile(NamedTuple):
    """A square of an image, and the positions in a sequence whose input embeddings it gives."""

    key: bytes  # equal for the same tile in any request
    pixels: bytes
    start: int
    end: int


class EncoderCacheManager:
    """Keeps each sequence's tiles until they are computed, and assigns them slots by LRU.

    The slots themselves are a tensor in each rank's `EncoderRunner`. A step may reuse a slot,
    since the runner merges one batch of tiles before it encodes the next.
    """

    def __init__(self, tile_tokens: int = 0, cache_tokens: int = 0) -> None:
        self._slots = LRUCache[bytes, int](num_encoder_slots(tile_tokens, cache_tokens))  # by key
        self._tiles: dict[Sequence, deque[Tile]] = {}  # in order of position
        self._inputs: list[EncoderInput] = []  # for the next step

    def lacks_tiles(self, sequence: Sequence) -> bool:
        """Whether the sequence has media to compute, and waits for `set_tiles`."""
        return sequence not in self._tiles and bool(sequence.uncomputed_media)

    def set_tiles(self, sequence: Sequence, tiles: Iterable[Tile]) -> None:
        """Supplies the tiles of the sequence's `uncomputed_media`, in order."""
        if (pending := deque(tiles)) and not sequence.released:
            self._tiles[sequence] = pending

    def drop_tiles(self, sequence: Sequence) -> None:
        self._tiles.pop(sequence, None)

    def schedule_span(self, sequence: Sequence, start: int, end: int) -> None:
        """Adds the tiles that overlap these positions to the next step."""
        tiles = self._tiles.get(sequence)
        while tiles and (tile := tiles[0]).start < end:
            if tile.end > start:
                self._inputs.append(self._input_for(sequence.rows[0], tile))
            if tile.end > end:  # the next span needs the rest of it
                break
            tiles.popleft()

    def take_inputs(self) -> tuple[EncoderInput, ...]:
        inputs, self._inputs = self._inputs, []
        return tuple(inputs)

    def reset(self) -> None:
        """Forgets every encoding, because the weights or the runner have changed."""
        self._slots.clear()

    def _input_for(self, row: int, tile: Tile) -> EncoderInput:
        slots = self._slots
        if (slot := slots.get(tile.key)) is not None:
            return EncoderInput(row, tile.start, tile.end, slot, None)
        slots[tile.key] = slot = slots.popitem()[1] if len(slots) == slots.maxsize else len(slots)
        return EncoderInput(row, tile.start, tile.end, slot, tile.pixels)
