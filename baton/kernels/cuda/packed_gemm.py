"""Multiplies tiles of tokens with a packed weight, or with the weights of their experts.

Codes, scales and activations are copied to shared memory several blocks ahead. The weight is the
left operand, which tensor cores take from registers. On Hopper they multiply one block while the
next is converted.

It is written in Gluon, because Triton would send the converted weights through shared memory.
"""

from functools import cache, partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from baton.kernels.cuda.activation import apply_gate
from baton.kernels.cuda.hopper import SWIZZLED, start_copy, sync_warps
from baton.kernels.cuda.moe import expert_of_tile
from baton.kernels.cuda.packed_codes import (
    BLOCK,
    Format,
    Matrix,
    code_pointers,
    convert_block,
    finish_rows,
    halves,
    load_row_terms,
    row_of,
    scale_pointers,
)
from baton.kernels.cuda.pdl import IS_HOPPER, USE_PDL, pdl_wait
from baton.kernels.layer_options import GateActivation
from baton.kernels.packed_types import BLOCK_COLUMNS

# With more tokens, a dense weight is dequantized first, which takes as long as 200 tokens do. No
# CUDA graph has more, so no graph keeps such a copy, and the memory profile counts it.
MAX_TOKENS = 2048
_PADDED_TOKENS = 16, 32, 64, 128, 256, MAX_TOKENS
_EXPERT_TILES = (16, 8), (32, 32), (64, 64)  # a tile's tokens, and its most pairs for each expert
_MULTIPROCESSORS = 132
_MIN_SPLIT_BLOCKS, _MAX_SPLITS = 4, 8
_SUM_COLUMNS = 512
_ON_HOPPER = gl.constexpr(IS_HOPPER)


class GemmConfig(NamedTuple):
    """The tile of weight @ x.T that one program computes."""

    rows: int  # a multiple of 16 * warps
    tokens: int
    warps: int  # a multiple of 4
    stages: int  # of shared memory, at least 3. All but two are being filled
    splits: int = 1  # of the columns among programs. A second kernel adds up their results

    @property
    def max_registers(self) -> int | None:
        """Small tiles leave room for more programs on the multiprocessor."""
        return 128 if self.tokens <= 32 and self.rows == 16 * self.warps else None


class _Stages(NamedTuple):
    """The buffers in shared memory."""

    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor  # for each stage, as many as `scale_pointers` returns
    x: gl.shared_memory_descriptor


@cache
def _tile_config(tokens: int, weight: Format) -> GemmConfig:
    """Picks a tile for a power of two of tokens, with as many stages as shared memory allows."""
    tokens = min(tokens, 128 if IS_HOPPER else 64)
    # Every card has 96 KB. Hopper has twice that, for two small tiles or for one large one.
    shared_bytes = (208 if IS_HOPPER and tokens > 64 else 96) << 10
    covering = BLOCK_COLUMNS // weight.covered  # if over 1, each chunk gets its own words
    scale_words = max(covering, weight.bits) if covering > 1 else 1
    for rows in (128, 64) if tokens > 64 else (64,):
        stage_bytes = 2 * BLOCK_COLUMNS * tokens + 4 * rows * (4 * weight.bits + scale_words)
        if (stages := shared_bytes // stage_bytes) >= 3:
            break
    return GemmConfig(rows, tokens, rows // 16, min(stages, 6 if tokens > 64 else 4))


@cache
def _dense_config(tokens: int, weight: Format) -> GemmConfig:
    """Splits the columns until the programs fill an H200."""
    config = _tile_config(triton.next_power_of_2(tokens), weight)
    programs = triton.cdiv(weight.outputs, config.rows) * triton.cdiv(tokens, config.tokens)
    target = _MULTIPROCESSORS * (4 if tokens <= 32 else 2 if tokens <= 64 else 1)
    splits = min(target // programs, weight.blocks // _MIN_SPLIT_BLOCKS, _MAX_SPLITS)
    return config._replace(splits=max(splits, 1))


@gluon.constexpr_function
def _copied(width: int, vector: int, warps: int) -> gl.BlockedLayout:
    """Returns the layout in which rows of `width` elements are copied, `vector` at a time."""
    lanes = min(width // vector, 32)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.constexpr_function
def _product(config: GemmConfig, on_hopper: bool) -> gl.NVMMADistributedLayout:
    if on_hopper:
        return gl.NVMMADistributedLayout([3, 0], [config.warps, 1], [16, config.tokens, 16])
    return gl.NVMMADistributedLayout([2, 0], [config.warps, 1], [16, 8])


@gluon.jit
def _allocate(F: gl.constexpr, T: gl.constexpr, DTYPE: gl.constexpr) -> _Stages:
    CODES: gl.constexpr = gl.SwizzledSharedLayout(4, 8 // F.bits, F.bits, [1, 0])
    SCALES: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    CHUNKS: gl.constexpr = 1 if F.covered >= BLOCK else F.bits  # that have their own scales
    WORDS: gl.constexpr = 2 if F.covered < BLOCK // F.bits else 1
    return _Stages(
        gl.allocate_shared_memory(gl.int32, [T.stages, T.rows, 4 * F.bits], CODES),
        gl.allocate_shared_memory(gl.int32, [T.stages * WORDS, T.rows, CHUNKS], SCALES),
        gl.allocate_shared_memory(DTYPE, [T.stages, T.tokens, BLOCK], SWIZZLED),
    )


@gluon.jit
def _rows(LAYOUT: gl.constexpr, A: gl.constexpr, F: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """Returns the program's rows of the weight: [rows, 1]."""
    index = gl.program_id(0) * T.rows + gl.arange(0, T.rows, gl.SliceLayout(1, LAYOUT))
    return row_of(index, F, A)[:, None]


@gluon.jit
def _copy_weights(
    stages: _Stages,
    stage: gl.tensor,
    matrix: Matrix,
    expert: gl.tensor,
    block: gl.tensor,
    end: gl.tensor,
    A: gl.constexpr,
    F: gl.constexpr,
    T: gl.constexpr,
) -> None:
    CODES: gl.constexpr = _copied(4 * F.bits, 4, T.warps)
    word = gl.arange(0, 4 * F.bits, gl.SliceLayout(0, CODES))[None, :]
    codes = code_pointers(matrix, expert, _rows(CODES, A, F, T), block, F) + word
    start_copy(stages.codes.index(stage), codes, block < end)

    CHUNKS: gl.constexpr = stages.scales.shape[2]
    SCALES: gl.constexpr = _copied(CHUNKS, 1, T.warps)
    chunk = gl.arange(0, CHUNKS, gl.SliceLayout(0, SCALES))[None, :]
    scales = scale_pointers(matrix, expert, _rows(SCALES, A, F, T), block, chunk, F)
    for index in gl.static_range(len(scales)):
        start_copy(stages.scales.index(stage * len(scales) + index), scales[index], block < end)


@gluon.jit
def _copy_activations(
    stages: _Stages,
    stage: gl.tensor,
    x: gl.tensor,  # [tokens, 1]: where each begins
    is_real: gl.tensor,
    block: gl.tensor,
    end: gl.tensor,
    F: gl.constexpr,
) -> None:
    """Starts the last copy of a stage. What is masked becomes zeros."""
    k = block * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(0, x.type.layout))[None, :]
    mask = is_real & (block < end)
    start_copy(
        stages.x.index(stage), x + k, mask & (k < F.inputs) if F.inputs < F.blocks * BLOCK else mask
    )
    async_copy.commit_group()


@gluon.jit
def _next(stage: gl.tensor, T: gl.constexpr) -> gl.tensor:
    return gl.where(stage == T.stages - 1, 0, stage + 1)


@gluon.jit
def _await_copies(PENDING: gl.constexpr) -> None:
    """Waits for all threads' copies, but for those of the last PENDING stages.

    As in Triton's own pipelines, the tensor cores then read the stage with no further fence.
    """
    async_copy.wait_group(PENDING)
    sync_warps()


@gluon.jit
def _convert_stage(
    stages: _Stages, stage: gl.tensor, block: gl.tensor, F: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """Returns a stage's weights as the left operand."""
    PRODUCT: gl.constexpr = _product(T, _ON_HOPPER)
    words = stages.codes.index(stage).load(gl.DotOperandLayout(0, PRODUCT, 1))
    words = words.reshape(T.rows, F.bits, 4)
    BY_CHUNK: gl.constexpr = gl.SliceLayout(2, words.type.layout)
    WORDS: gl.constexpr = stages.scales.shape[0] // T.stages
    first = stages.scales.index(stage * WORDS).load(BY_CHUNK)[:, :, None]
    last = stages.scales.index(stage * WORDS + WORDS - 1).load(BY_CHUNK)[:, :, None]
    chunk = gl.arange(0, F.bits, gl.SliceLayout(0, BY_CHUNK))[None, :, None]
    pairs = convert_block(words, (first, last), block, chunk, F, stages.x.dtype)
    values = halves(pairs, stages.x.dtype).reshape(T.rows, BLOCK)
    return gl.convert_layout(values, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)


@gluon.jit
def _tokens(
    first: gl.tensor, count: gl.tensor, pairs: gl.tensor, LAYOUT: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """Returns the tile's tokens or pairs [tokens, 1], and a mask of those that exist."""
    token = first + gl.arange(0, T.tokens, gl.SliceLayout(1, LAYOUT))[:, None]
    is_real = token < count
    if pairs is not None:
        token = gl.load(pairs + token, is_real, 0)
    return token.to(gl.int64), is_real


@gluon.jit(do_not_specialize=["tokens"])
def _packed_gemm(
    out: gl.tensor,  # [splits, tokens or pairs, outputs]
    x: gl.tensor,
    matrix: Matrix,
    expert_pairs: gl.tensor,  # this and `counts` are None for a dense weight
    counts: gl.tensor,
    tokens: gl.tensor,
    EXPERTS: gl.constexpr,
    PAIRS_PER_ROW: gl.constexpr,  # of x
    A: gl.constexpr,  # the activation
    F: gl.constexpr,
    T: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = x.dtype.element_ty
    PRODUCT: gl.constexpr = _product(T, _ON_HOPPER)
    tile, expert, count = gl.program_id(1), 0, tokens
    if counts is not None:
        BY_LANE: gl.constexpr = gl.BlockedLayout([1], [32], [T.warps], [0])
        expert_range = gl.arange(0, triton.next_power_of_2(EXPERTS), BY_LANE)
        pdl_wait()
        expert, tiles_before = expert_of_tile(tile, counts, expert_range, EXPERTS, T.tokens)
        if expert >= EXPERTS:
            return
        tile, count = tile - gl.sum(tiles_before), gl.load(counts + expert)
        expert_pairs += expert * tokens
    # If the loop's length were not known, the compiler would make it wait for every product.
    LENGTH: gl.constexpr = (F.blocks + 2 * T.splits - 1) // (2 * T.splits) * 2
    begin = gl.program_id(2) * LENGTH if T.splits > 1 else 0
    end = gl.minimum(begin + LENGTH, F.blocks)

    AHEAD: gl.constexpr = T.stages - 2
    stages = _allocate(F, T, DTYPE)
    for index in gl.static_range(AHEAD):
        _copy_weights(stages, index, matrix, expert, begin + index, end, A, F, T)
    row_terms = load_row_terms(matrix, expert, _rows(PRODUCT, A, F, T), F, DTYPE)
    if counts is None:
        pdl_wait()
    COPIED: gl.constexpr = _copied(BLOCK, 8, T.warps)
    token, is_real = _tokens(tile * T.tokens, count, expert_pairs, COPIED, T)
    x += token // PAIRS_PER_ROW * F.inputs
    for index in gl.static_range(AHEAD):
        _copy_activations(stages, index, x, is_real, begin + index, end, F)

    acc = gl.full([T.rows, T.tokens], 0, gl.float32, PRODUCT)
    stage, free = 0, AHEAD
    # Two blocks at a time, so that one is converted into other registers than the last one's.
    # Blocks past the end are zeros.
    for first in range(0, LENGTH, 2):
        for index in gl.static_range(2):
            block = begin + first + index
            # After this, the block has arrived, and no warp still reads the last but one.
            _await_copies(AHEAD - 1)
            _copy_weights(stages, free, matrix, expert, block + AHEAD, end, A, F, T)
            _copy_activations(stages, free, x, is_real, block + AHEAD, end, F)
            left = _convert_stage(stages, stage, block, F, T)
            right = stages.x.index(stage).permute((1, 0))
            if _ON_HOPPER:
                product = hopper.warpgroup_mma(left, right, acc, is_async=True)
                acc = hopper.warpgroup_mma_wait(1, deps=(product,))
            else:
                acc = mma_v2(left, right.load(gl.DotOperandLayout(1, PRODUCT, 2)), acc)
            stage, free = _next(stage, T), _next(free, T)
    if _ON_HOPPER:
        acc = hopper.warpgroup_mma_wait(0, deps=(acc,))
    _await_copies(0)  # the result passes through the same shared memory

    result = finish_rows(acc, row_terms, A).to(out.dtype.element_ty).permute(1, 0)
    WIDTH: gl.constexpr = result.shape[1]
    OUTPUTS: gl.constexpr = F.outputs * WIDTH // T.rows
    STORED: gl.constexpr = _copied(WIDTH, 128 // result.dtype.primitive_bitwidth, T.warps)
    token, is_real = _tokens(tile * T.tokens, count, expert_pairs, STORED, T)
    at = gl.program_id(0) * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, STORED))[None, :]
    out += (gl.program_id(2) * tokens + token) * OUTPUTS + at
    gl.store(out, gl.convert_layout(result, STORED), is_real & (at < OUTPUTS))


@triton.jit
def _sum_column(
    sums: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    stride: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    total = tl.load(sums + column, mask)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(sums + split * stride + column, mask)
    if bias is not None:
        total += tl.load(bias + column, mask)
    return total


@triton.jit
def _sum_splits(
    out: tl.tensor,
    sums: tl.tensor,  # [SPLITS, tokens, ROWS] float32
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = ROWS if ACTIVATION is None else ROWS // 2
    token, at = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums, stride = sums + token * ROWS, tl.num_programs(1) * ROWS
    pdl_wait()
    result = _sum_column(sums, bias, at, at < OUTPUTS, stride, SPLITS)
    if ACTIVATION is not None:
        up = _sum_column(sums, bias, at + OUTPUTS, at < OUTPUTS, stride, SPLITS)
        result = apply_gate(result, up, ACTIVATION)
    tl.store(out + token * OUTPUTS + at, result, at < OUTPUTS)


def packed_gemm(
    x: Tensor, matrix: Matrix, weight: Format, activation: GateActivation | None, **overrides: int
) -> Tensor:
    """Multiplies up to MAX_TOKENS tokens with a dense weight."""
    tokens, rows = len(x), weight.outputs
    padded_tokens = next(size for size in _PADDED_TOKENS if size >= tokens)
    config = _dense_config(padded_tokens, weight)._replace(**overrides)
    out = x.new_empty(tokens, rows // 2 if activation else rows)
    grid = triton.cdiv(rows, config.rows), triton.cdiv(tokens, config.tokens), config.splits
    launch = partial(
        _packed_gemm[grid], num_warps=config.warps, maxnreg=config.max_registers, launch_pdl=USE_PDL
    )
    if config.splits == 1:
        launch(out, x, matrix, None, None, tokens, 1, 1, activation, weight, config)
        return out
    sums = x.new_empty(config.splits, tokens, rows, dtype=torch.float32)
    launch(sums, x, matrix._replace(bias=None), None, None, tokens, 1, 1, None, weight, config)
    _sum_splits[triton.cdiv(out.shape[1], _SUM_COLUMNS), tokens](
        out, sums, matrix.bias, activation, rows, config.splits, _SUM_COLUMNS, launch_pdl=USE_PDL
    )
    return out


def packed_grouped_gemm(
    x: Tensor,
    matrix: Matrix,
    weight: Format,
    activation: GateActivation | None,
    groups: tuple[Tensor, Tensor],  # from `group_pairs_by_expert`
    pairs: int,
    **overrides: int,
) -> Tensor:
    """Multiplies each pair with its expert."""
    experts, tokens = groups[0].shape
    tile_tokens = next((size for size, mean in _EXPERT_TILES if pairs <= mean * experts), 128)
    config = _tile_config(tile_tokens, weight)._replace(**overrides)
    out = x.new_empty(pairs, weight.outputs // 2 if activation else weight.outputs)
    max_tiles = min(pairs, experts + pairs // config.tokens)
    _packed_gemm[triton.cdiv(weight.outputs, config.rows), max_tiles](
        out,
        x,
        matrix,
        *groups,
        tokens,
        experts,
        pairs // len(x),
        activation,
        weight,
        config,
        num_warps=config.warps,
        maxnreg=config.max_registers,
        launch_pdl=USE_PDL,
    )
    return out
