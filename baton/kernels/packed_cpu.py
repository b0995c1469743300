"""The layout of a `PackedWeight` on a CPU.

Codes and scales are [blocks of 16 rows, the elements of a row, 16], so that each row has a lane of
a vector. A word holds the codes of adjacent columns, from its lowest bits up.
"""

import torch
from torch import Tensor

from baton.kernels.packed_types import BLOCK_ROWS, CodeType, PackedWeight


def write(weight: PackedWeight, rows: slice, codes: Tensor, scales: Tensor) -> None:
    """Stores the rows' codes [rows, columns], and their part of `weight.scales`."""
    if weight.spec.code_type is not CodeType.INT8:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    row = torch.arange(rows.start, rows.stop)
    for target, values in (weight.codes, codes.view(torch.int32)), (weight.scales, scales):
        _by_row(target)[row // BLOCK_ROWS, row % BLOCK_ROWS] = values


def read(weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Returns what `write` was given, for all outputs."""
    words, scales = (
        _by_row(each).flatten(0, 1)[: weight.spec.outputs] for each in (weight.codes, weight.scales)
    )
    codes = words.contiguous().view(torch.uint8)
    if weight.spec.code_type is not CodeType.INT8:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    return codes, scales


def _by_row(tensor: Tensor) -> Tensor:
    """Returns a view [blocks, rows of a block, the elements of a row]."""
    return tensor.view(-1, tensor.shape[-1], BLOCK_ROWS).mT
