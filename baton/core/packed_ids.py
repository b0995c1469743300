"""Token ids in four bytes each, as they travel.

A prompt passes through three processes. Making an int of each id there would take longer than all
else that they do for a cached prompt.
"""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    PackedIds: TypeAlias = array[int]
else:
    PackedIds = array  # it takes no parameter before Python 3.12


def pack(token_ids: Iterable[int]) -> PackedIds:
    """Raises `OverflowError` for an id below 0 or above 32 bits."""
    return array("I", token_ids)


def from_bytes(data: bytes) -> PackedIds:
    """Raises `ValueError` if they end inside an id."""
    return array("I", data)


def max_token_id(token_ids: PackedIds) -> int:
    import numpy as np  # which a front never needs

    return int(np.frombuffer(token_ids, np.uint32).max(initial=0))
