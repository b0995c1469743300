"""The steps of `baton.kernels.moe` one by one, for a caller that changes what passes between them.

A *pair* is a token and one of its top-k experts. The row of a pair with no expert means nothing.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.kernels import fp8_linear as fp8
from baton.kernels import packed_linear as packed
from baton.kernels.fp8_types import Fp8Weight
from baton.kernels.linear import linear
from baton.kernels.metadata import TopK
from baton.kernels.packed_types import PackedWeight
from baton.kernels.reference import upcast, uses_reference


def grouped_linear(x: Tensor, weights: Tensor, topk: TopK, biases: Tensor | None) -> Tensor:
    """Multiplies each pair's row by its expert's weight.

    [tokens or pairs, inputs], [experts, outputs, inputs] -> [pairs, outputs]
    """
    if x.is_cuda and not uses_reference():
        from baton.kernels.cuda import moe

        return moe.grouped_linear(
            x, weights, biases, moe.group_pairs_by_expert(topk, len(weights)), topk
        )
    return _by_expert(
        x,
        weights.shape[1],
        topk,
        biases,
        lambda rows, expert, bias: linear(rows, weights[expert], bias),
    )


def fp8_grouped_linear(x: Tensor, weight: Fp8Weight, topk: TopK, biases: Tensor | None) -> Tensor:
    if x.is_cuda and not uses_reference():
        if not fp8.has_fp8_kernels(x):
            return grouped_linear(x, fp8.dequantize(weight, x.dtype), topk, biases)
        from baton.kernels.cuda import fp8_moe, moe

        return fp8_moe.grouped_linear(
            x, weight, biases, moe.group_pairs_by_expert(topk, len(weight.data)), topk
        )
    return _by_expert(
        x,
        weight.data.shape[1],
        topk,
        biases,
        lambda rows, expert, bias: fp8.fp8_linear(rows, weight.of_expert(expert), bias),
    )


def packed_grouped_linear(
    x: Tensor, weight: PackedWeight, topk: TopK, biases: Tensor | None
) -> Tensor:
    if x.is_cuda and not uses_reference():
        if not packed.has_packed_kernels(x):
            return grouped_linear(x, packed.dequantize(weight, x.dtype), topk, biases)
        from baton.kernels.cuda import packed_moe

        return packed_moe.expert_products(topk, len(weight.codes))(x, weight, biases, None)
    return _by_expert(
        x,
        weight.spec.outputs,
        topk,
        biases,
        lambda rows, expert, bias: packed.packed_linear(rows, weight.of_expert(expert), bias),
    )


def sum_pairs(outputs: Tensor, topk: TopK, shared: Tensor | None) -> Tensor:
    """Returns the weighted sum of each token's pairs, plus `shared`."""
    if outputs.is_cuda and not uses_reference():
        from baton.kernels.cuda import moe

        return moe.sum_pairs(outputs, topk, shared)
    weighted = upcast(outputs).view(*topk.ids.shape, -1) * topk.weights[..., None]
    total = weighted.where(topk.ids[..., None] >= 0, 0).sum(1)
    return (total if shared is None else total + shared).to(outputs.dtype)


def _by_expert(
    x: Tensor,
    outputs: int,
    topk: TopK,
    biases: Tensor | None,
    multiply: Callable[[Tensor, int, Tensor | None], Tensor],
) -> Tensor:
    ids = topk.ids.flatten()
    out = x.new_zeros(len(ids), outputs)
    for expert in ids[ids >= 0].unique().tolist():
        [pairs] = torch.where(ids == expert)
        rows = x[pairs // (len(ids) // len(x))]
        out[pairs] = multiply(rows, expert, None if biases is None else biases[expert])
    return out
