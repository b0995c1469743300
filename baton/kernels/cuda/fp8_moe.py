"""The grouped product of `baton.kernels.cuda.moe`, for e4m3 weights."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.activation import silu_mul
from baton.kernels.cuda.fp8_activations import quantize_per_token
from baton.kernels.cuda.fp8_linear import data_and_scales, multiply, tiling_of
from baton.kernels.cuda.moe import list_pairs, owner_of, pairs_of, sum_pairs
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.fp8_types import Activations, Fp8Weight
from baton.kernels.metadata import TopK


@triton.jit(do_not_specialize=["tokens"])
def _grouped_product(
    out: tl.tensor,  # [pairs, outputs]
    x: tl.tensor,  # [pairs / PAIRS_PER_ROW, inputs]
    x_scales: tl.tensor,  # None for 16-bit inputs
    weights: tl.tensor,
    scales: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUT_TILES: tl.constexpr,
    T: tl.constexpr,
) -> None:
    PAIRS: tl.constexpr = T.columns
    tile, each = tl.program_id(0) // OUTPUT_TILES, tl.arange(0, PADDED_EXPERTS)
    pdl_wait()
    expert, before = owner_of(tile, counts, each, EXPERTS, PAIRS)
    if expert >= EXPERTS:
        return
    pair, is_real = pairs_of(tile - tl.sum(before), expert, lists, counts, tokens, PAIRS)

    row = pair // PAIRS_PER_ROW
    weights += expert.to(tl.int64) * T.outputs * T.inputs
    scales += expert * GROUPS * T.outputs
    output_tile = tl.program_id(0) % OUTPUT_TILES
    total, at = multiply(x + row * T.inputs, is_real, weights, scales, output_tile, T)
    if x_scales is not None:
        total *= tl.load(x_scales + row)[:, None]
    tl.store(out + pair[:, None] * T.outputs + at, total, is_real[:, None] & (at < T.outputs))


def fp8_fused_moe(
    x: Tensor,
    gate_up: Fp8Weight,
    down: Fp8Weight,
    choices: TopK,
    shared: Tensor | None,
    **tuned: int,
) -> Tensor:
    """`tuned` replaces fields of both products' tilings."""
    experts, pairs = len(down.data), choices.experts.numel()
    lists, counts = list_pairs(choices, experts)
    in_tile = 16 if pairs <= 8 * experts else 64 if pairs <= 64 * experts else 128

    def product(rows: Activations, weight: Fp8Weight) -> Tensor:
        (data, x_scales), (outputs, inputs) = data_and_scales(rows), weight.data.shape[1:]
        tiling = tiling_of(outputs, inputs, weight.width, in_tile, data.itemsize, may_fold=False)
        tiling = tiling._replace(**tuned)
        most_tiles = min(pairs, experts + pairs // tiling.columns)
        out = x.new_empty(pairs, tiling.outputs)
        _grouped_product[most_tiles * tiling.output_tiles,](
            out,
            data,
            x_scales,
            weight.data,
            weight.scales,
            lists,
            counts,
            len(x),
            *weight.scales.shape[:2],
            triton.next_power_of_2(experts),
            pairs // len(rows),
            tiling.output_tiles,
            tiling,
            num_warps=tiling.warps,
            launch_pdl=USE_PDL,
        )
        return out

    both = product(quantize_per_token(x) if gate_up.rounds_inputs else x, gate_up)
    inner = quantize_per_token(both, gated=True) if down.rounds_inputs else silu_mul(both)
    return sum_pairs(product(inner, down), choices, shared)
