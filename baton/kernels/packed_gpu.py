"""The layout of a `PackedWeight` on a GPU.

Codes are [blocks of 128 columns, rows, words of 32 bits], and scales are [words, rows]. So what a
program reads in one iteration is adjacent, however many rows it takes.

Each half of a word holds one code of a *pair* of adjacent columns, so that one instruction converts
both. Of four adjacent words, word w holds the pairs w, w + 4, and so on. Those are the pairs that
one thread gives to a tensor core.
"""

import torch
from torch import Tensor

from baton.kernels.packed_types import BLOCK_COLUMNS, CodeType, PackedWeight

# FP4's magnitudes are at bit 3 * pair, and their signs at these bits. Two of the four pairs then
# need only one shift to become bfloat16.
FP4_SIGN_BITS = 13, 12, 15, 14


def write(weight: PackedWeight, rows: slice, codes: Tensor, scales: Tensor) -> None:
    """Stores the rows' codes [rows, columns], and their part of `weight.scales`."""
    code_type = weight.spec.code_type
    pairs = codes.unflatten(1, (-1, 16 // code_type.bits, 4, 2)).short().unbind(2)
    halves = torch.zeros_like(pairs[0])
    for index, pair in enumerate(pairs):
        if code_type is CodeType.FP4:
            halves |= (pair & 7) << 3 * index | pair >> 3 << FP4_SIGN_BITS[index]
        else:
            halves |= pair << code_type.bits * index
    for target, values in zip(_by_row(weight), (halves.view(torch.int32), scales), strict=True):
        target[rows] = values.reshape(-1, *target.shape[1:])


def read(weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Returns what `write` was given, for all outputs."""
    code_type, bits = weight.spec.code_type, weight.spec.code_type.bits
    words, scales = (each[: weight.spec.outputs].flatten(1) for each in _by_row(weight))
    halves = words.contiguous().view(torch.int16).unflatten(1, (-1, 8))
    if code_type is CodeType.FP4:
        signs = enumerate(FP4_SIGN_BITS)
        pairs = [halves >> 3 * index & 7 | (halves >> bit & 1) << 3 for index, bit in signs]
    else:
        pairs = [halves >> shift & (1 << bits) - 1 for shift in range(0, 16, bits)]
    return torch.stack(pairs, 2).flatten(1).byte(), scales


def _by_row(weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Returns views of the codes and of the scales: [rows, pieces, the elements of a piece]."""
    rows, block_words = weight.spec.rows, BLOCK_COLUMNS * weight.spec.code_type.bits // 32
    codes = weight.codes.view(-1, rows, block_words)
    scales = weight.scales.view(-1, rows, 4 if weight.spec.code_type is CodeType.FP4 else 2)
    return codes.transpose(0, 1), scales.transpose(0, 1)
