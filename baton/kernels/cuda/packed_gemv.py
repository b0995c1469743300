"""Multiplies up to eight tokens with a packed weight, which goes from memory to registers.

A program takes a few whole rows, and its warps take their blocks of columns in turn. Each warp
loads several blocks ahead. The first ones, which are often all, arrive while the kernel before this
one still runs.

A tensor core multiplies by eight columns, however few the tokens are. So a token's columns, its
*folds*, hold its activations for that many of the warp's blocks. Each block is multiplied by all of
them, and keeps the product with its own. Then all lanes load different activations, and these take
few registers.

It is written in Gluon so that no operand passes through shared memory.
"""

from functools import cache
from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from baton.kernels.cuda.packed_codes import (
    BLOCK,
    Format,
    Matrix,
    convert_block,
    finish_rows,
    halves,
    load_block,
    load_row_terms,
    row_of,
)
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.layer_options import GateActivation

MAX_TOKENS = 8
_COLUMNS = gl.constexpr(MAX_TOKENS)
_MULTIPROCESSORS = 132
_MAX_REGISTERS = 128  # so that a multiprocessor runs 16 warps


class GemvConfig(NamedTuple):
    """The part of the weight that one program reads, and how far ahead it does."""

    rows: int  # a multiple of 16
    warps: int
    folds: int  # a power of two: eight over the most tokens
    ahead: int  # the blocks that each warp has in registers or on the way there


@cache
def _gemv_config(tokens: int, weight: Format, is_expert: bool) -> GemvConfig:
    """Picks tiles that about fill the registers, and with which a narrow layer starts at once."""
    programs = triton.cdiv(weight.outputs, 16)
    warps = 4 if is_expert or programs > 2 * _MULTIPROCESSORS or weight.blocks <= 4 else 8
    # Twice the rows read the activations half as often.
    rows = 32 if tokens > 1 and weight.bits == 4 and programs > 4 * _MULTIPROCESSORS else 16
    ahead = 2
    if tokens == 1 and weight.bits == 4:  # as measured on an H200
        if is_expert:
            ahead = 4
        elif programs > 8 * _MULTIPROCESSORS:
            warps, ahead = 2, 4
        elif warps == 8:
            ahead = 3
    return GemvConfig(rows, warps, MAX_TOKENS // tokens, ahead)


@gluon.constexpr_function
def _along(axis: int, layout: gl.BlockedLayout) -> gl.SliceLayout:
    """Returns the layout of one axis of a tensor."""
    for other in reversed(range(len(layout.order))):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.constexpr_function
def _by_lane(elements: int, warps: int) -> gl.BlockedLayout:
    """Returns a layout of [warps, rows, chunks, elements], in which four lanes share a row."""
    return gl.BlockedLayout([1, 1, 1, elements], [1, 8, 4, 1], [warps, 1, 1, 1], [3, 2, 1, 0])


@gluon.jit
def _indices(
    ROWS: gl.constexpr, ELEMENTS: gl.constexpr, F: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """Returns the four indices of a tensor [warps, ROWS, chunks of a block, ELEMENTS]."""
    LAYOUT: gl.constexpr = _by_lane(ELEMENTS, T.warps)
    return (
        gl.arange(0, T.warps, _along(0, LAYOUT))[:, None, None, None],
        gl.arange(0, ROWS, _along(1, LAYOUT))[None, :, None, None],
        gl.arange(0, F.bits, _along(2, LAYOUT))[None, None, :, None],
        gl.arange(0, ELEMENTS, _along(3, LAYOUT))[None, None, None, :],
    )


@gluon.jit
def _block_of(warp: gl.tensor, TURN: gl.constexpr, F: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """Returns each warp's block. Those past the end repeat the last, and meet zeros."""
    block = TURN * T.warps + warp
    return gl.minimum(block, F.blocks - 1) if (TURN + 1) * T.warps > F.blocks else block


@gluon.jit
def _load_weights(
    matrix: Matrix,
    expert: gl.tensor,
    TURN: gl.constexpr,
    ACTIVATION: gl.constexpr,
    F: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    warp, index, chunk, word = _indices(T.rows, 4, F, T)
    row = row_of(gl.program_id(0) * T.rows + index, F, ACTIVATION)
    return load_block(matrix, expert, row, _block_of(warp, TURN, F, T), chunk, word, F)


@gluon.jit
def _load_activations(
    x: gl.tensor, tokens: gl.tensor, TURN: gl.constexpr, F: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """Returns the right operand for the turns from TURN on."""
    PAIRS: gl.constexpr = BLOCK // F.bits // 2  # in a chunk
    warp, column, chunk, pair = _indices(_COLUMNS, PAIRS, F, T)
    token, block = column // T.folds, (TURN + column % T.folds) * T.warps + warp
    at = block * (BLOCK // 2) + chunk * PAIRS + pair
    pointers = x.to(gl.pointer_type(gl.int32)) + token * (F.inputs // 2) + at
    if F.inputs < (TURN + T.folds) * T.warps * BLOCK:
        pairs = gl.load(pointers, (token < tokens) & (at < F.inputs // 2), 0)
    else:
        pairs = gl.load(pointers, token < tokens)  # the other columns' products are not used
    return _as_operand(pairs, F, T, x.dtype.element_ty).permute(0, 2, 1)


@gluon.jit
def _as_operand(
    pairs: gl.tensor, F: gl.constexpr, T: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """Reorders a block's columns, so that a lane has those that it must give the tensor core."""
    ROWS: gl.constexpr = 2 * pairs.numel // (T.warps * BLOCK)
    by_lane = pairs.reshape(T.warps * ROWS * F.bits // 4, 4, BLOCK // F.bits // 2)
    return halves(by_lane.permute(0, 2, 1), DTYPE).reshape(T.warps, ROWS, BLOCK)


@gluon.jit
def _add_product(
    sums: gl.tensor,
    weights: gl.tuple,
    activations: gl.tensor,
    TURN: gl.constexpr,
    F: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:
    """Adds the product of a turn's weights to the columns of its own fold."""
    PRODUCT: gl.constexpr = sums.type.layout
    warp, _, chunk, _ = _indices(T.rows, 4, F, T)
    block = _block_of(warp, TURN, F, T)
    pairs = convert_block(weights[0], weights[1], block, chunk, F, activations.dtype)
    left = _as_operand(pairs, F, T, activations.dtype)
    left = gl.convert_layout(left, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
    right = gl.convert_layout(activations, gl.DotOperandLayout(1, PRODUCT, 2), assert_trivial=True)
    product = mma_v2(left, right, gl.full(sums.shape, 0, gl.float32, PRODUCT))
    fold = gl.arange(0, _COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, PRODUCT))) % T.folds
    return gl.where(fold[None, None, :] == TURN % T.folds, sums + product, sums)


@gluon.jit(do_not_specialize=["tokens"])
def _packed_gemv(
    out: gl.tensor,
    x: gl.tensor,
    matrix: Matrix,
    topk_ids: gl.tensor,  # for experts, where each program takes one pair
    tokens: gl.tensor,
    AWAITS_IDS: gl.constexpr,
    PAIRS_PER_ROW: gl.constexpr,  # of x
    ACTIVATION: gl.constexpr,
    F: gl.constexpr,
    T: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = x.dtype.element_ty
    TURNS: gl.constexpr = (F.blocks + T.warps - 1) // T.warps
    AHEAD: gl.constexpr = min(T.ahead, TURNS)
    HALVES: gl.constexpr = 1 if ACTIVATION is None else 2
    RESULT: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [1, T.warps], [0, 1])
    pair, expert = gl.program_id(1), 0
    if AWAITS_IDS:
        pdl_wait()
    if topk_ids is not None:
        expert = gl.load(topk_ids + pair, cache_modifier=".cg")
        if expert < 0:
            pdl_wait()
            return
    first_row = gl.program_id(0) * T.rows
    weights: gl.tuple = ()
    activations: gl.tuple = ()
    for turn in gl.static_range(AHEAD):
        weights += (_load_weights(matrix, expert, turn, ACTIVATION, F, T),)
    row = row_of(first_row + gl.arange(0, T.rows, gl.SliceLayout(1, RESULT)), F, ACTIVATION)
    row_terms = load_row_terms(matrix, expert, row[:, None], F, DTYPE)
    if not AWAITS_IDS:
        pdl_wait()

    x += pair // PAIRS_PER_ROW * F.inputs
    for turn in gl.static_range(AHEAD):
        if turn % T.folds == 0:
            activations += (_load_activations(x, tokens, turn, F, T),)
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [T.warps, 1, 1], [1, 16, 8])
    sums = gl.full([T.warps, T.rows, _COLUMNS], 0, gl.float32, PRODUCT)
    for turn in gl.static_range(TURNS):
        sums = _add_product(sums, weights[turn], activations[turn // T.folds], turn, F, T)
        if turn + AHEAD < TURNS:
            weights += (_load_weights(matrix, expert, turn + AHEAD, ACTIVATION, F, T),)
            if (turn + AHEAD) % T.folds == 0:
                activations += (_load_activations(x, tokens, turn + AHEAD, F, T),)

    sums = gl.sum(gl.sum(sums.reshape(T.warps, T.rows, _COLUMNS // T.folds, T.folds), 3), 0)
    result = finish_rows(gl.convert_layout(sums, RESULT), row_terms, ACTIVATION)
    token = gl.arange(0, _COLUMNS // T.folds, gl.SliceLayout(0, RESULT))[None, :]
    at = first_row // HALVES + gl.arange(0, T.rows // HALVES, gl.SliceLayout(1, RESULT))[:, None]
    out += (pair + token) * (F.outputs // HALVES) + at
    gl.store(out, gl.convert_layout(result, RESULT), (token < tokens) & (at < F.outputs // HALVES))


def packed_gemv(
    x: Tensor,
    matrix: Matrix,
    weight: Format,
    activation: GateActivation | None,
    topk_ids: Tensor | None = None,
    awaits_ids: bool = False,
    **overrides: int,
) -> Tensor:
    """Multiplies the tokens, or with `topk_ids` each pair with its own expert.

    Ids that an earlier kernel has waited for need no `awaits_ids`, so weights can be loaded early.
    """
    tokens, pairs = (len(x), 1) if topk_ids is None else (1, topk_ids.numel())
    padded_tokens = next(size for size in (1, 4, MAX_TOKENS) if size >= tokens)
    config = _gemv_config(padded_tokens, weight, topk_ids is not None)._replace(**overrides)
    assert tokens * config.folds <= MAX_TOKENS
    out = x.new_empty(tokens * pairs, weight.outputs // 2 if activation else weight.outputs)
    _packed_gemv[triton.cdiv(weight.outputs, config.rows), pairs](
        out,
        x,
        matrix,
        topk_ids,
        tokens,
        awaits_ids,
        len(out) // len(x),
        activation,
        weight,
        config,
        num_warps=config.warps,
        maxnreg=_MAX_REGISTERS,
        launch_pdl=USE_PDL,
    )
    return out
