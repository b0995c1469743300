"""The scales of e4m3 weights: made from plain ones, or read as a checkpoint stores them."""

import torch
from torch import Tensor

from baton.checkpoint.quantization import BLOCK
from baton.core.errors import BatonError
from baton.core.units import ceil_div
from baton.kernels.fp8_types import E4M3
from baton.kernels.kv_layout import FP8_MAX

_STORED_AS = ("_scale", "_scale_inv")  # after a weight's name; in spite of it, both multiply
# Of activations and KV, whose scales we take from each token; and zero points, which are zero.
_UNUSED = (
    *(
        f".{of}_scale"
        for of in ("input", "activation", "output", "prob_output", "q", "k", "v", "kv")
    ),
    ".input_scale_ub",
    "_zero_point",
)
_LEAST_SCALE = 2.0**-100


def scaled_by(name: str) -> str | None:
    """The weight of which this tensor holds the scales, if it does."""
    weight, dot, kind = name.rpartition(".weight")
    return weight + dot if dot and kind in _STORED_AS else None


def is_unused(name: str) -> bool:
    return name.endswith(_UNUSED)


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """[..., inputs] -> the same in e4m3, and scales [..., 1]"""
    wide = rows.float()
    # A GPU would multiply by a plain number's inverse, and so round ties unlike a CPU.
    scales = wide.abs().amax(-1, keepdim=True) / wide.new_full((1,), FP8_MAX)
    scales.clamp_(min=_LEAST_SCALE)
    return (wide / scales).to(E4M3), scales


def rows_with_nan(data: Tensor) -> Tensor:
    """[rows, inputs] in e4m3 -> [rows] bool. NaN has every bit set but the sign."""
    return (data.view(torch.int8).amax(1) == 0x7F) | (data.view(torch.uint8).amax(1) == 0xFF)


def grid_of(name: str, shape: tuple[int, ...], stored: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of a weight that each of its `stored` scales covers."""
    if len(shape) == 2:
        rows, columns = shape
        if stored in ((), (1,), (1, 1)):
            return rows, columns
        if stored in ((rows,), (rows, 1)):
            return 1, columns
        if stored == (ceil_div(rows, BLOCK), ceil_div(columns, BLOCK)):
            return BLOCK, BLOCK
    raise BatonError(
        f"{name} has shape {list(shape)} and scales of shape {list(stored)}, which are not for "
        f"the tensor, its rows or its blocks of {BLOCK} by {BLOCK}"
    )


def spread(
    name: str, shape: tuple[int, ...], stored: Tensor, window: tuple[slice, ...], step: int
) -> Tensor:
    """The scales of a window of the weight: for each of its rows, and every `step` columns."""
    height, width = grid_of(name, shape, tuple(stored.shape))
    rows, columns = (torch.arange(each.start, each.stop) for each in window)
    # Scales that are powers of two may be stored as their exponents, E8M0, in plain bytes.
    values = (stored.float() - 127).exp2() if stored.dtype is torch.uint8 else stored.float()
    table = values.view(ceil_div(shape[0], height), -1)
    return table[rows // height][:, columns[::step] // width]
