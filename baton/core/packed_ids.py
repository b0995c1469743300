"""Token ids as arrays of 32-bit integers, which is also their form on the wire.

A prompt passes through three processes. Making a Python int of each id would take them longer
than everything else that they do for a cached prompt.
"""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    PackedIds: TypeAlias = array[int]
else:
    PackedIds = array  # it takes no parameter before Python 3.12


def pack(token_ids: Iterable[int]) -> PackedIds:
    """Packs token ids. Raises `OverflowError` for one that is negative or above 32 bits."""
    return array("I", token_ids)


def from_bytes(data: bytes) -> PackedIds:
    """Reads packed ids. Raises `ValueError` if the length is not a multiple of 4."""
    return array("I", data)


def max_token_id(token_ids: PackedIds) -> int:
    import numpy as np  # here, so that a front process never loads it

    return int(np.frombuffer(token_ids, np.uint32).max(initial=0))
