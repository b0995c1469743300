"""The work that windows leave, against counting each layer's keys one token at a time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.core.windows import Windows, WindowShare

LAYERS = [3, 3, 10, None]
WINDOWS = Windows((WindowShare(3, 0.5, 0.5), WindowShare(10, 0.25, 0.25)))


@given(start=st.integers(0, 30), size=st.integers(1, 30))
def test_keys_and_pairs_are_the_mean_over_the_layers(start, size):
    pairs = [
        (layer, query, key)
        for layer, window in enumerate(LAYERS)
        for query in range(start, start + size)
        for key in range(query + 1)
        if window is None or query - key < window
    ]
    keys = {(layer, key) for layer, _, key in pairs}
    assert WINDOWS.pairs(start, size) == pytest.approx(len(pairs) / len(LAYERS), abs=1.5)
    assert WINDOWS.keys(start, size) == pytest.approx(len(keys) / len(LAYERS), abs=1.5)
