"""The GPU's product of e4m3 weights with e4m3 or 16-bit inputs.

Weights are the left operand, of which Hopper's tensor cores take 64 rows against as few as 16
tokens. Both go from shared memory to those cores as they are, so a small batch only streams bytes.
For 16-bit inputs the weights are widened in registers, which is exact.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.fp8_activations import quantize_per_token
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.fp8_types import Activations, Fp8Activations, Fp8Weight

_FEW_TOKENS = 128  # with more, torch's product takes what it can
_BAND = tl.constexpr(16)  # tiles of tokens that take the weights in turn, while those are in L2
_STAGED_BYTES = 96 << 10  # every card has that much shared memory, and Hopper twice
_BUSY_PROGRAMS = 128  # about one for each multiprocessor


class Tiling(NamedTuple):
    """The matrix, and one program's tile of the product."""

    outputs: int
    inputs: int
    width: int
    rows: int
    columns: int
    depth: int
    stages: int
    # A matrix of few rows is read as one of twice as many, each half as long, and so are the
    # tokens. That doubles the programs with no sum across them, for arithmetic that is spare.
    folds: int

    @property
    def warps(self) -> int:
        return self.rows // 16

    @property
    def tokens(self) -> int:
        return self.columns // self.folds

    @property
    def output_tiles(self) -> int:
        return -(-self.outputs * self.folds // self.rows)


@cache
def tiling_of(
    outputs: int, inputs: int, width: int, tokens: int, input_bytes: int, may_fold: bool
) -> Tiling:
    """For tiles of at least `tokens`, whose elements take `input_bytes` each."""
    rows, depth = (64, 256) if tokens <= 32 else (64, 128) if tokens <= 64 else (128, 128)
    depth //= input_bytes
    depth = depth if width == inputs else min(depth, width)
    is_narrow = outputs < rows * _BUSY_PROGRAMS
    folds = 2 if may_fold and is_narrow and tokens <= 32 and not inputs % (2 * depth) else 1
    columns = max(tokens * folds, 16)
    stages = min(_STAGED_BYTES // ((rows + columns * input_bytes) * depth), 8)
    return Tiling(outputs, inputs, width, rows, columns, depth, stages, folds)


@triton.jit
def multiply(
    x: tl.tensor,  # [columns]: where each column's token begins
    is_real: tl.tensor,  # [columns]
    weights: tl.tensor,
    scales: tl.tensor,
    tile: tl.tensor,  # of outputs
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns [tokens, outputs], still without the tokens' scales, and which outputs those are."""
    FOLDS: tl.constexpr = T.folds
    LENGTH: tl.constexpr = T.inputs // FOLDS
    ROWS: tl.constexpr = T.rows
    COLUMNS: tl.constexpr = T.columns
    DEPTH: tl.constexpr = T.depth
    row, column, k = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, DEPTH)[None, :]
    output, start = tl.minimum((tile * ROWS + row) // FOLDS, T.outputs - 1), row % FOLDS * LENGTH
    rows = weights + (output.to(tl.int64) * T.inputs + start)
    weights, x = rows[:, None] + k, (x + column % FOLDS * LENGTH)[:, None] + k
    if T.width == T.inputs:
        row_scale = tl.load(scales + output)  # now, so that the loop hides the wait
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in tl.range(0, LENGTH, DEPTH, num_stages=T.stages):
        inside = k < (LENGTH - first if LENGTH % DEPTH else DEPTH)
        left = tl.load(weights + first, inside, 0.0).to(x.dtype.element_ty)
        right = tl.trans(tl.load(x + first, is_real[:, None] & inside, 0.0))
        if T.width == T.inputs:
            total = tl.dot(left, right, total)
        else:
            scale = tl.load(scales + (start + first) // T.width * T.outputs + output)
            total += tl.dot(left, right) * scale[:, None]
    if T.width == T.inputs:
        total *= row_scale[:, None]
    if FOLDS > 1:
        total = tl.where(row[:, None] % FOLDS == column[None, :] % FOLDS, total, 0.0)
        total = tl.sum(tl.sum(total.reshape(ROWS // FOLDS, FOLDS, COLUMNS // FOLDS, FOLDS), 3), 1)
    return tl.trans(total), tile * (ROWS // FOLDS) + tl.arange(0, ROWS // FOLDS)[None, :]


@triton.jit(do_not_specialize=["tokens"])
def _product(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,  # None for 16-bit inputs
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    OUTPUT_TILES: tl.constexpr,
    T: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = T.columns
    top = tl.program_id(0) // (_BAND * OUTPUT_TILES) * _BAND
    in_band = tl.program_id(0) % (_BAND * OUTPUT_TILES)
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - top, _BAND)
    first = (top + in_band % height).to(tl.int64) * TOKENS
    tile, read = in_band // height, first + tl.arange(0, COLUMNS) // T.folds
    token = first + tl.arange(0, TOKENS)[:, None]
    pdl_wait()
    if x_scales is not None:
        token_scale = tl.load(x_scales + token, token < tokens, 0.0)
    total, at = multiply(x + read * T.inputs, read < tokens, weights, scales, tile, T)
    if x_scales is not None:
        total *= token_scale
    if bias is not None:
        total += tl.load(bias + at, at < T.outputs, 0.0).to(tl.float32)
    tl.store(out + token * T.outputs + at, total, (token < tokens) & (at < T.outputs))


def fp8_linear(
    x: Activations, weight: Fp8Weight, bias: Tensor | None = None, **tuned: int
) -> Tensor:
    """`tuned` replaces fields of the tiling."""
    x = quantize_per_token(x) if isinstance(x, Tensor) and weight.rounds_inputs else x
    tokens, (outputs, inputs) = len(x), weight.data.shape
    if (
        isinstance(x, Fp8Activations)
        and not tuned
        and tokens > _FEW_TOKENS
        and _suits_torch(x, weight)
    ):
        return torch_scaled_mm(x, weight, bias)
    data, x_scales = data_and_scales(x)
    # Each kernel's range of tokens is so wide that a node's warm-up, which halves them, meets it.
    in_tile = 8 if tokens <= 8 else 32 if tokens <= 32 else 64 if tokens <= _FEW_TOKENS else 128
    tiling = tiling_of(outputs, inputs, weight.width, in_tile, data.itemsize, may_fold=True)
    tiling = tiling._replace(**tuned)
    out = data.new_empty(tokens, outputs, dtype=x.dtype)
    _product[triton.cdiv(tokens, tiling.tokens) * tiling.output_tiles,](
        out,
        data,
        x_scales,
        weight.data,
        weight.scales,
        bias,
        tokens,
        tiling.tokens,
        tiling.output_tiles,
        tiling,
        num_warps=tiling.warps,
        launch_pdl=USE_PDL,
    )
    return out


def data_and_scales(x: Activations) -> tuple[Tensor, Tensor | None]:
    return (x.data, x.scales) if isinstance(x, Fp8Activations) else (x, None)


def torch_scaled_mm(x: Fp8Activations, weight: Fp8Weight, bias: Tensor | None = None) -> Tensor:
    """It takes scales of [tokens, 1] and [1, outputs], and sizes that are multiples of 16."""
    return torch._scaled_mm(
        x.data, weight.data.T, x.scales, weight.scales, bias, out_dtype=x.dtype, use_fast_accum=True
    )


def _suits_torch(x: Fp8Activations, weight: Fp8Weight) -> bool:
    return (
        x.dtype is torch.bfloat16
        and len(weight.scales) == 1
        and not any(size % 16 for size in weight.data.shape)
        and torch.cuda.get_device_properties(x.data.device).major == 9
    )
