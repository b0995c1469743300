"""The kernels of `baton.kernels.moe`.

A *pair* is a token and one of its choices. One kernel lists each expert's pairs. A grouped product
then runs twice, up and down: a program takes a tile of one expert's pairs through a tile of its
weights, so an expert that nobody chose is never read. The last kernel sums each token's pairs.
Grids are upper bounds, and the counts stay on the device.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.metadata import TopK

_SCAN_PAIRS = 1024
_SUM_COLUMNS = 1024


class _Tiling(NamedTuple):
    pairs: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def _tiling(pairs_per_expert: float, element_bytes: int) -> _Tiling:
    """While weights are the cost, a tile has room for twice an expert's usual pairs."""
    if pairs_per_expert <= 8 or element_bytes > 2:
        return _Tiling(16, 64, 256 // element_bytes, 4, 4)
    if pairs_per_expert <= 64:
        return _Tiling(64, 128, 64, 4, 4)
    return _Tiling(128, 256, 64, 8, 3)


@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(
    lists: tl.tensor,  # [experts, tokens]
    counts: tl.tensor,  # [experts]
    chosen: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    pdl_wait()
    for first in range(0, tokens * TOP_K, SCAN):
        pair = first + tl.arange(0, SCAN)
        is_ours = tl.load(chosen + pair, pair < tokens * TOP_K, -1) == expert
        place = count + tl.cumsum(is_ours.to(tl.int32)) - 1
        tl.store(lists + expert * tokens + place, pair, is_ours)
        count += tl.sum(is_ours.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def owner_of(
    tile: tl.tensor, counts: tl.tensor, each: tl.tensor, EXPERTS: tl.constexpr, M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The expert of a tile of M pairs, and the tiles of those before it.

    `each` is a range that covers the experts. A tile that is left over gets EXPERTS or more.
    """
    tiles = tl.cdiv(tl.load(counts + each, each < EXPERTS, 0), M)
    is_before = tl.cumsum(tiles) <= tile
    return tl.sum(is_before.to(tl.int32)), tl.where(is_before, tiles, 0)


@triton.jit
def pairs_of(
    tile: tl.tensor,  # among the expert's own
    expert: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's pairs, and which of them are real."""
    place = tile * M + tl.arange(0, M)
    is_real = place < tl.load(counts + expert)
    return tl.load(lists + expert * tokens + place, is_real, 0).to(tl.int64), is_real


@triton.jit(do_not_specialize=["tokens"])
def _grouped_product(
    out: tl.tensor,  # [pairs, OUTPUTS, or half of them if GATED]
    x: tl.tensor,  # [pairs / PAIRS_PER_ROW, INPUTS]
    weights: tl.tensor,  # [EXPERTS, OUTPUTS, INPUTS]
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = (OUTPUTS + N - 1) // N
    tile, column = tl.program_id(0) // COLUMNS, tl.program_id(0) % COLUMNS
    each = tl.arange(0, PADDED_EXPERTS)
    pdl_wait()
    expert, before = owner_of(tile, counts, each, EXPERTS, M)
    if expert >= EXPERTS:
        return
    pair, is_real = pairs_of(tile - tl.sum(before), expert, lists, counts, tokens, M)
    pair = pair[:, None]

    output, k = column * N + tl.arange(0, N), tl.arange(0, K)[None, :]
    # With each gate beside its up, one product makes both, and one thread holds both.
    row = output // 2 + output % 2 * (OUTPUTS // 2) if GATED else output
    weights += (expert.to(tl.int64) * OUTPUTS + row[:, None]) * INPUTS + k
    x += pair // PAIRS_PER_ROW * INPUTS + k
    total = tl.zeros([M, N], tl.float32)
    for first in range(0, INPUTS, K):
        inside = k < (INPUTS - first if INPUTS % K else K)
        left = tl.load(x + first, is_real[:, None] & inside, 0.0)
        right = tl.load(weights + first, (output < OUTPUTS)[:, None] & inside, 0.0)
        total = tl.dot(left, tl.trans(right), total, input_precision="ieee")

    if GATED:
        gate, up = total.reshape(M, N // 2, 2).split()
        at = column * (N // 2) + tl.arange(0, N // 2)[None, :]
        gated = gate * tl.sigmoid(gate) * up
        tl.store(out + pair * (OUTPUTS // 2) + at, gated, is_real[:, None] & (at < OUTPUTS // 2))
    else:
        at = output[None, :]
        tl.store(out + pair * OUTPUTS + at, total, is_real[:, None] & (at < OUTPUTS))


@triton.jit
def _sum_pairs(
    out: tl.tensor,
    outputs: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    pdl_wait()
    for k in tl.static_range(TOP_K):
        pair = token * TOP_K + k
        output = tl.load(outputs + pair * SIZE + column, column < SIZE).to(tl.float32)
        total += tl.where(tl.load(chosen + pair) >= 0, output * tl.load(weights + pair), 0.0)
    if shared is not None:
        total += tl.load(shared + token * SIZE + column, column < SIZE).to(tl.float32)
    tl.store(out + token * SIZE + column, total, column < SIZE)


def list_pairs(choices: TopK, experts: int) -> tuple[Tensor, Tensor]:
    """Each expert's pairs [experts, tokens], and how many they are."""
    tokens, top_k = choices.experts.shape
    lists, counts = choices.experts.new_empty(experts, tokens), choices.experts.new_empty(experts)
    _list_pairs[experts,](
        lists, counts, choices.experts, tokens, top_k, _SCAN_PAIRS, launch_pdl=USE_PDL
    )
    return lists, counts


def sum_pairs(outputs: Tensor, choices: TopK, shared: Tensor | None) -> Tensor:
    (tokens, top_k), size = choices.experts.shape, outputs.shape[1]
    out = outputs.new_empty(tokens, size)
    _sum_pairs[tokens, triton.cdiv(size, _SUM_COLUMNS)](
        out, outputs, *choices, shared, top_k, size, _SUM_COLUMNS, launch_pdl=USE_PDL
    )
    return out


def fused_moe(
    x: Tensor, gate_up: Tensor, down: Tensor, choices: TopK, shared: Tensor | None, **tuned: int
) -> Tensor:
    """`tuned` replaces fields of the tiling."""
    tokens, experts, pairs = len(x), len(down), choices.experts.numel()
    lists, counts = list_pairs(choices, experts)
    tiling = _tiling(pairs / experts, x.element_size())._replace(**tuned)
    most_tiles = min(pairs, experts + pairs // tiling.pairs)

    def product(rows: Tensor, weights: Tensor, gated: bool) -> Tensor:
        outputs = weights.shape[1]
        out = x.new_empty(pairs, outputs // 2 if gated else outputs)
        _grouped_product[most_tiles * triton.cdiv(outputs, tiling.outputs),](
            out,
            rows,
            weights,
            lists,
            counts,
            tokens,
            *weights.shape,
            triton.next_power_of_2(experts),
            pairs // len(rows),
            gated,
            tiling.pairs,
            tiling.outputs,
            tiling.inputs,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=USE_PDL,
        )
        return out

    return sum_pairs(product(product(x, gate_up, gated=True), down, gated=False), choices, shared)
