"""The Triton GEMM of FP8 weights with FP8 or 16-bit activations.

Weights are the left operand, of which Hopper's tensor cores take 64 rows against as few as 16
tokens. Both go from shared memory to those cores as they are, so a small batch only streams bytes.
For 16-bit activations the weights are upcast in registers, which is exact.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.fp8_activations import quantize_per_token
from baton.kernels.cuda.pdl import IS_HOPPER, USE_PDL, pdl_wait, prefetch
from baton.kernels.fp8_types import Activations, Fp8Activations, Fp8Weight

_MAX_TRITON_TOKENS = 128  # with more, cuBLAS is used where it supports the operands
_GROUP_M = tl.constexpr(16)  # tiles of tokens that reuse a tile of weights while it is in L2
_STAGED_BYTES = 96 << 10  # every card has that much shared memory, and Hopper twice
_TARGET_PROGRAMS = 128  # about one for each multiprocessor


class Fp8TileConfig(NamedTuple):
    """A weight's shape, and the tile of weight @ x.T that one program computes."""

    outputs: int
    inputs: int
    group_size: int
    rows: int
    columns: int
    depth: int
    stages: int
    # With 2, a weight of few rows is read as twice as many rows of half the length, and so are the
    # tokens. That doubles the programs with no reduction across them, and costs only idle FLOPs.
    folds: int
    prefetched: int = 256  # the bytes of each row that are fetched while the last kernel ends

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
def fp8_tile_config(
    outputs: int, inputs: int, group_size: int, tokens: int, input_bytes: int, may_fold: bool
) -> Fp8TileConfig:
    """Picks tiles of at least `tokens` tokens, whose elements take `input_bytes` each."""
    rows, depth = (64, 256) if tokens <= 32 else (64, 128) if tokens <= 64 else (128, 128)
    depth //= input_bytes
    depth = depth if group_size == inputs else min(depth, group_size)
    is_narrow = outputs < rows * _TARGET_PROGRAMS
    folds = 2 if may_fold and is_narrow and tokens <= 32 and not inputs % (2 * depth) else 1
    columns = max(tokens * folds, 16)
    stages = min(_STAGED_BYTES // ((rows + columns * input_bytes) * depth), 8)
    config = Fp8TileConfig(outputs, inputs, group_size, rows, columns, depth, stages, folds)
    is_plain_fp8 = input_bytes == 1 and group_size == inputs
    if IS_HOPPER and may_fold and is_narrow and tokens == 64 and is_plain_fp8:
        # With few programs, each needs more bytes in flight, which takes Hopper's shared memory.
        if inputs > outputs and not inputs % 512:
            return config._replace(folds=2, columns=128, depth=256, stages=4, prefetched=1024)
        return config._replace(depth=256, stages=6, prefetched=1024)
    return config


@triton.jit
def fp8_matmul_tile(
    x: tl.tensor,  # [columns]: where each column's token begins
    is_real: tl.tensor,  # [columns]
    weights: tl.tensor,
    scales: tl.tensor,
    tile: tl.tensor,  # of outputs
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile [tokens, outputs] without the tokens' scales, and its output indices."""
    FOLDS: tl.constexpr = T.folds
    LENGTH: tl.constexpr = T.inputs // FOLDS
    ROWS: tl.constexpr = T.rows
    COLUMNS: tl.constexpr = T.columns
    DEPTH: tl.constexpr = T.depth
    row, column, k = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, DEPTH)[None, :]
    output, start = tl.minimum((tile * ROWS + row) // FOLDS, T.outputs - 1), row % FOLDS * LENGTH
    rows = weights + (output.to(tl.int64) * T.inputs + start)
    weights, x = rows[:, None] + k, (x + column % FOLDS * LENGTH)[:, None] + k
    if T.group_size == T.inputs:
        row_scale = tl.load(scales + output)  # loaded early, so that the loop hides the latency
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in tl.range(0, LENGTH, DEPTH, num_stages=T.stages):
        mask = k < (LENGTH - first if LENGTH % DEPTH else DEPTH)
        weight_tile = tl.load(weights + first, mask, 0.0).to(x.dtype.element_ty)
        x_tile = tl.trans(tl.load(x + first, is_real[:, None] & mask, 0.0))
        if T.group_size == T.inputs:
            acc = tl.dot(weight_tile, x_tile, acc)
        else:
            scale = tl.load(scales + (start + first) // T.group_size * T.outputs + output)
            acc += tl.dot(weight_tile, x_tile) * scale[:, None]
    if T.group_size == T.inputs:
        acc *= row_scale[:, None]
    if FOLDS > 1:
        acc = tl.where(row[:, None] % FOLDS == column[None, :] % FOLDS, acc, 0.0)
        acc = tl.sum(tl.sum(acc.reshape(ROWS // FOLDS, FOLDS, COLUMNS // FOLDS, FOLDS), 3), 1)
    return tl.trans(acc), tile * (ROWS // FOLDS) + tl.arange(0, ROWS // FOLDS)[None, :]


@triton.jit
def _prefetch_weights(weights: tl.tensor, tile: tl.tensor, T: tl.constexpr) -> None:
    LENGTH: tl.constexpr = T.inputs // T.folds
    ROWS: tl.constexpr = T.rows
    LINES: tl.constexpr = T.prefetched // 128
    row = tl.minimum(tile * ROWS + tl.arange(0, ROWS), T.outputs * T.folds - 1).to(tl.int64)
    prefetch(weights + row[:, None] * LENGTH + tl.minimum(tl.arange(0, LINES) * 128, LENGTH - 1))


@triton.jit(do_not_specialize=["tokens"])
def _fp8_gemm(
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
    first_tile = tl.program_id(0) // (_GROUP_M * OUTPUT_TILES) * _GROUP_M
    in_group = tl.program_id(0) % (_GROUP_M * OUTPUT_TILES)
    group_tiles = tl.minimum(tl.cdiv(tokens, TOKENS) - first_tile, _GROUP_M)
    first = (first_tile + in_group % group_tiles).to(tl.int64) * TOKENS
    tile, token_of_column = in_group // group_tiles, first + tl.arange(0, COLUMNS) // T.folds
    token = first + tl.arange(0, TOKENS)[:, None]
    _prefetch_weights(weights, tile, T)
    pdl_wait()
    if x_scales is not None:
        token_scale = tl.load(x_scales + token, token < tokens, 0.0)
    acc, at = fp8_matmul_tile(
        x + token_of_column * T.inputs, token_of_column < tokens, weights, scales, tile, T
    )
    if x_scales is not None:
        acc *= token_scale
    if bias is not None:
        acc += tl.load(bias + at, at < T.outputs, 0.0).to(tl.float32)
    tl.store(out + token * T.outputs + at, acc, (token < tokens) & (at < T.outputs))


def fp8_linear(
    x: Activations, weight: Fp8Weight, bias: Tensor | None = None, **overrides: int
) -> Tensor:
    """Implements `baton.kernels.fp8_linear.fp8_linear`. `overrides` changes the tile config."""
    x = quantize_per_token(x) if isinstance(x, Tensor) and weight.quantize_activations else x
    tokens, (outputs, inputs) = len(x), weight.data.shape
    if (
        isinstance(x, Fp8Activations)
        and not overrides
        and tokens > _MAX_TRITON_TOKENS
        and _supports_scaled_mm(x, weight)
    ):
        return torch_scaled_mm(x, weight, bias)
    data, x_scales = data_and_scales(x)
    # Each tile size covers at least a factor of two, so warm-up, which halves sizes, compiles all.
    tile_tokens = (
        8 if tokens <= 8 else 32 if tokens <= 32 else 64 if tokens <= _MAX_TRITON_TOKENS else 128
    )
    config = fp8_tile_config(
        outputs, inputs, weight.group_size, tile_tokens, data.itemsize, may_fold=tokens <= 64
    )
    config = config._replace(**overrides)
    out = data.new_empty(tokens, outputs, dtype=x.dtype)
    _fp8_gemm[triton.cdiv(tokens, config.tokens) * config.output_tiles,](
        out,
        data,
        x_scales,
        weight.data,
        weight.scales,
        bias,
        tokens,
        config.tokens,
        config.output_tiles,
        config,
        num_warps=config.warps,
        launch_pdl=USE_PDL,
    )
    return out


def data_and_scales(x: Activations) -> tuple[Tensor, Tensor | None]:
    return (x.data, x.scales) if isinstance(x, Fp8Activations) else (x, None)


def torch_scaled_mm(x: Fp8Activations, weight: Fp8Weight, bias: Tensor | None = None) -> Tensor:
    """Multiplies with cuBLAS, which needs one scale per row and sizes that are multiples of 16."""
    return torch._scaled_mm(
        x.data, weight.data.T, x.scales, weight.scales, bias, out_dtype=x.dtype, use_fast_accum=True
    )


def _supports_scaled_mm(x: Fp8Activations, weight: Fp8Weight) -> bool:
    return (
        x.dtype is torch.bfloat16
        and len(weight.scales) == 1
        and not any(size % 16 for size in weight.data.shape)
        and torch.cuda.get_device_properties(x.data.device).major == 9
    )
