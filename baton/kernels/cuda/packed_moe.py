"""The experts of `baton.kernels.cuda.moe`, for packed weights and 16-bit activations."""

from collections.abc import Callable

from torch import Tensor

from baton.kernels.cuda.moe import group_pairs_by_expert, sum_pairs
from baton.kernels.cuda.packed_codes import Matrix, format_of
from baton.kernels.cuda.packed_gemm import packed_grouped_gemm
from baton.kernels.cuda.packed_gemv import packed_gemv
from baton.kernels.cuda.packed_linear import gather_columns
from baton.kernels.layer_options import PLAIN_EXPERTS, ExpertOptions, GateActivation
from baton.kernels.metadata import TopK
from baton.kernels.packed_types import PackedWeight

# Takes a row for each token or for each pair, the weights, their biases and an activation.
ExpertProduct = Callable[[Tensor, PackedWeight, Tensor | None, GateActivation | None], Tensor]

# Up to this many, few pairs share an expert, and so each reads its own without being grouped.
_MAX_UNGROUPED_PAIRS_PER_EXPERT = 0.5


def expert_products(topk: TopK, experts: int, **overrides: int) -> ExpertProduct:
    """Returns a function that multiplies each pair with its expert: [pairs, outputs]."""
    pairs = topk.ids.numel()
    is_grouped = pairs > _MAX_UNGROUPED_PAIRS_PER_EXPERT * experts
    groups = group_pairs_by_expert(topk, experts) if is_grouped else None
    is_first = True

    def multiply(
        rows: Tensor, weight: PackedWeight, biases: Tensor | None, activation: GateActivation | None
    ) -> Tensor:
        nonlocal is_first
        x, matrix = gather_columns(rows, weight, topk.ids), Matrix.of(weight, biases)
        shape, awaits_ids, is_first = format_of(weight.spec), is_first, False
        if groups:
            return packed_grouped_gemm(x, matrix, shape, activation, groups, pairs, **overrides)
        return packed_gemv(x, matrix, shape, activation, topk.ids, awaits_ids, **overrides)

    return multiply


def packed_fused_moe(
    x: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    topk: TopK,
    shared: Tensor | None,
    options: ExpertOptions = PLAIN_EXPERTS,
    **overrides: int,
) -> Tensor:
    """Implements `baton.kernels.moe.packed_fused_moe`. `overrides` changes both products' tiles."""
    multiply = expert_products(topk, len(down.codes), **overrides)
    intermediate = multiply(x, gate_up, options.gate_up_bias, options.activation)
    return sum_pairs(multiply(intermediate, down, options.down_bias, None), topk, shared)
