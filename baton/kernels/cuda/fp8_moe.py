"""The grouped GEMM of `baton.kernels.cuda.moe`, for FP8 weights."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.activation import act_and_mul
from baton.kernels.cuda.fp8_activations import quantize_per_token
from baton.kernels.cuda.fp8_linear import data_and_scales, fp8_matmul_tile, fp8_tile_config
from baton.kernels.cuda.moe import expert_of_tile, group_pairs_by_expert, pairs_of_tile, sum_pairs
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.fp8_types import Activations, Fp8Weight
from baton.kernels.layer_options import PLAIN_EXPERTS, ExpertOptions
from baton.kernels.metadata import TopK


@triton.jit(do_not_specialize=["tokens"])
def _grouped_gemm(
    out: tl.tensor,  # [pairs, outputs]
    x: tl.tensor,  # [pairs / PAIRS_PER_ROW, inputs]
    x_scales: tl.tensor,  # None for 16-bit inputs
    weights: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    expert_pairs: tl.tensor,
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
    tile, expert_range = tl.program_id(0) // OUTPUT_TILES, tl.arange(0, PADDED_EXPERTS)
    pdl_wait()
    expert, tiles_before = expert_of_tile(tile, counts, expert_range, EXPERTS, PAIRS)
    if expert >= EXPERTS:
        return
    pair, is_real = pairs_of_tile(
        tile - tl.sum(tiles_before), expert, expert_pairs, counts, tokens, PAIRS
    )

    row = pair // PAIRS_PER_ROW
    weights += expert.to(tl.int64) * T.outputs * T.inputs
    scales += expert * GROUPS * T.outputs
    output_tile = tl.program_id(0) % OUTPUT_TILES
    acc, at = fp8_matmul_tile(x + row * T.inputs, is_real, weights, scales, output_tile, T)
    if x_scales is not None:
        acc *= tl.load(x_scales + row)[:, None]
    if biases is not None:
        acc += tl.load(biases + expert * T.outputs + at, at < T.outputs, 0.0).to(tl.float32)
    tl.store(out + pair[:, None] * T.outputs + at, acc, is_real[:, None] & (at < T.outputs))


def grouped_linear(
    x: Activations,
    weight: Fp8Weight,
    biases: Tensor | None,
    grouped: tuple[Tensor, Tensor],
    topk: TopK,
    **overrides: int,
) -> Tensor:
    """Multiplies each pair's row by its expert's weight, given `group_pairs_by_expert`."""
    if isinstance(x, Tensor) and weight.quantize_activations:
        x = quantize_per_token(x)
    (data, x_scales), (experts, outputs, inputs) = data_and_scales(x), weight.data.shape
    pairs = topk.ids.numel()
    tile_tokens = 16 if pairs <= 8 * experts else 64 if pairs <= 64 * experts else 128
    config = fp8_tile_config(
        outputs, inputs, weight.group_size, tile_tokens, data.itemsize, may_fold=False
    )
    config = config._replace(**overrides)
    max_tiles = min(pairs, experts + pairs // config.columns)
    out = data.new_empty(pairs, config.outputs, dtype=x.dtype)
    _grouped_gemm[max_tiles * config.output_tiles,](
        out,
        data,
        x_scales,
        weight.data,
        weight.scales,
        biases,
        *grouped,
        len(topk.ids),
        *weight.scales.shape[:2],
        triton.next_power_of_2(experts),
        pairs // len(x),
        config.output_tiles,
        config,
        num_warps=config.warps,
        launch_pdl=USE_PDL,
    )
    return out


def fp8_fused_moe(
    x: Tensor,
    gate_up: Fp8Weight,
    down: Fp8Weight,
    topk: TopK,
    shared: Tensor | None,
    options: ExpertOptions = PLAIN_EXPERTS,
    **overrides: int,
) -> Tensor:
    """Implements `baton.kernels.moe.fp8_fused_moe`. `overrides` applies to both tile configs."""
    grouped = group_pairs_by_expert(topk, len(down.data))
    gate_and_up = grouped_linear(x, gate_up, options.gate_up_bias, grouped, topk, **overrides)
    intermediate = (
        quantize_per_token(gate_and_up, options.activation)
        if down.quantize_activations
        else act_and_mul(gate_and_up, options.activation)
    )
    outputs = grouped_linear(intermediate, down, options.down_bias, grouped, topk, **overrides)
    return sum_pairs(outputs, topk, shared)
