"""Derives the keys of sampling noise from the seed, the choice and the position alone.

So any node samples the same token, whatever its batch, and a replay continues an answer exactly.
"""

import numpy as np
from numpy.typing import NDArray


def choice_seed(seed: int, choice: int) -> int:
    """Returns a choice's seed. They are far apart, so that seed + 1 shares no choice with seed."""
    return (seed + choice * 0xD1B54A32D192ED03) % (1 << 64)


def noise_keys(seeds: NDArray[np.uint64], positions: NDArray[np.int32]) -> NDArray[np.int32]:
    """Returns the sampling kernel's keys, [rows, 2]."""
    keys = _mix(_mix(seeds) + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return keys.view(np.int32).reshape(-1, 2)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
