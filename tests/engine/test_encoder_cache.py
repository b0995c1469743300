"""The scheduler's slots for image tiles, against a model of the runner that fills them."""

from hypothesis import given
from hypothesis import strategies as st

from baton.engine.encoder_cache import ENCODER_BATCH_TILES, EncoderCacheManager, Tile
from baton.engine.sequence import Sequence
from tests.support.fakes import request


def schedule(cache, keys, spans=None):
    """Returns the inputs of one step for a sequence with these tiles, of two tokens each."""
    sequence = Sequence(request(1, 1))
    sequence.rows = (0,)
    tiles = [Tile(bytes([key]), bytes([key]), 2 * at, 2 * at + 2) for at, key in enumerate(keys)]
    cache.set_tiles(sequence, tiles)
    for start, end in spans or [(0, 2 * len(keys))]:
        cache.schedule_span(sequence, start, end)
    return cache.take_inputs()


@given(steps=st.lists(st.lists(st.integers(0, 14), max_size=30), max_size=5))
def test_a_slot_holds_the_right_tile_when_its_batch_is_merged(steps):
    cache, slots = EncoderCacheManager(), [None] * ENCODER_BATCH_TILES
    for keys in steps:
        inputs, merged = schedule(cache, keys), []
        for first in range(0, len(inputs), ENCODER_BATCH_TILES):
            batch = inputs[first : first + ENCODER_BATCH_TILES]
            for tile in batch:
                slots[tile.slot] = tile.pixels or slots[tile.slot]
            merged += [slots[tile.slot][0] for tile in batch]
        assert merged == keys


def test_a_tile_that_two_spans_share_is_encoded_once_and_a_skipped_one_never():
    inputs = schedule(EncoderCacheManager(), [7, 8, 9], spans=[(2, 3), (3, 6)])
    assert [(tile.start, tile.pixels) for tile in inputs] == [(2, b"\x08"), (2, None), (4, b"\x09")]


def test_a_reset_has_every_tile_encoded_again():
    cache = EncoderCacheManager()
    schedule(cache, [1])
    assert schedule(cache, [1])[0].pixels is None
    cache.reset()
    assert schedule(cache, [1])[0].pixels == b"\x01"
