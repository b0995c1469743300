"""Chooses the GPU's kernels for `baton.kernels.packed_linear`, for 16-bit activations.

Few tokens go to `packed_gemv`, and more to `packed_gemm`. For a long prompt the weight is
dequantized into temporary memory, and multiplied like any other.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import packed_gemm, packed_gemv
from baton.kernels.cuda.packed_codes import (
    BLOCK,
    Format,
    Matrix,
    convert_block,
    format_of,
    halves,
    load_block,
    load_row_terms,
    needs_gathering,
    row_of,
)
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.layer_options import GateActivation
from baton.kernels.linear import gated_linear, linear
from baton.kernels.packed_types import PackedWeight

_GATHERED_COLUMNS = 512
_DEQUANTIZED_ROWS = 64


@triton.jit
def _gather_columns(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,  # if it is None, the inputs follow each other from FIRST on
    topk_ids: tl.tensor,  # for experts, which each have their own order
    PAIRS_PER_ROW: tl.constexpr,  # of x
    INPUTS: tl.constexpr,
    FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    source = column - FIRST
    if topk_ids is not None:
        pdl_wait()
        order += tl.maximum(tl.load(topk_ids + row), 0) * COLUMNS
    if order is not None:
        source = tl.load(order + column, column < COLUMNS, -1)
    pdl_wait()
    x += row // PAIRS_PER_ROW * INPUTS
    values = tl.load(x + source, (source >= 0) & (source < INPUTS), 0.0)
    tl.store(out + row * COLUMNS + column, values, column < COLUMNS)


@triton.jit
def _dequantize(out: tl.tensor, matrix: Matrix, F: tl.constexpr, ROWS: tl.constexpr) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    first_row, block = tl.program_id(0) * ROWS, tl.program_id(1)
    index = tl.arange(0, ROWS * F.bits)[:, None]
    row, chunk = row_of(first_row + index // F.bits, F, None), index % F.bits
    words, scales = load_block(matrix, 0, row, block, chunk, tl.arange(0, 4)[None, :], F)
    values = halves(convert_block(words, scales, block, chunk, F, DTYPE), DTYPE)
    output = first_row + tl.arange(0, ROWS)[:, None]
    scale, _ = load_row_terms(matrix, 0, row_of(output, F, None), F, DTYPE)
    values = values.reshape(ROWS, BLOCK).to(tl.float32) * scale
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    pdl_wait()  # earlier kernels may still use the memory that `out` got
    out += output.to(tl.int64) * F.inputs + column
    tl.store(out, values, (output < F.outputs) & (column < F.inputs))


def gather_columns(x: Tensor, weight: PackedWeight, topk_ids: Tensor | None = None) -> Tensor:
    """Returns the activations as the kernels take them: with experts' orders, one row a pair."""
    spec, x = weight.spec, x.contiguous()
    if not needs_gathering(spec):
        return x
    topk_ids = None if weight.order is None else topk_ids
    out = x.new_empty(len(x) if topk_ids is None else topk_ids.numel(), spec.columns)
    _gather_columns[len(out), triton.cdiv(spec.columns, _GATHERED_COLUMNS)](
        out,
        x,
        weight.order,
        topk_ids,
        len(out) // len(x),
        len(spec.inputs),
        spec.first_column,
        spec.columns,
        _GATHERED_COLUMNS,
        launch_pdl=USE_PDL,
    )
    return out


def dequantize_columns(matrix: Matrix, weight: Format, dtype: torch.dtype) -> Tensor:
    """Returns the values of one matrix, in the columns of `gather_columns`."""
    out = matrix.codes.new_empty(weight.outputs, weight.inputs, dtype=dtype)
    _dequantize[triton.cdiv(weight.outputs, _DEQUANTIZED_ROWS), weight.blocks](
        out, matrix, weight, _DEQUANTIZED_ROWS, launch_pdl=USE_PDL
    )
    return out


def packed_linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    activation: GateActivation | None = None,
    **overrides: int,
) -> Tensor:
    """Computes `packed_linear`, or with an `activation` the gated one. `overrides` is for tiles."""
    if not len(x):
        return x.new_empty(0, weight.spec.outputs // (2 if activation else 1))
    x, matrix, shape = gather_columns(x, weight), Matrix.of(weight, bias), format_of(weight.spec)
    if len(x) <= packed_gemv.MAX_TOKENS:
        return packed_gemv.packed_gemv(x, matrix, shape, activation, None, False, **overrides)
    if len(x) <= packed_gemm.MAX_TOKENS:
        return packed_gemm.packed_gemm(x, matrix, shape, activation, **overrides)
    values = dequantize_columns(Matrix.of(weight), shape, x.dtype)
    return gated_linear(x, values, bias, activation) if activation else linear(x, values, bias)
