"""Runs each token through the experts that it chose."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.kernels import fp8_linear as fp8
from baton.kernels.fp8_types import Fp8Weight
from baton.kernels.gated_linear import gated_linear
from baton.kernels.linear import linear
from baton.kernels.metadata import TopK


def fused_moe(
    x: Tensor, gate_up: Tensor, down: Tensor, choices: TopK, shared: Tensor | None
) -> Tensor:
    """The weighted sum of the experts' outputs, plus `shared`.

    x, shared: [tokens, hidden]
    gate_up: [experts, 2 * inner, hidden]
    down: [experts, hidden, inner]
    """
    if x.is_cuda:
        from baton.kernels.cuda import moe

        return moe.fused_moe(x, gate_up, down, choices, shared)

    def run(rows: Tensor, expert: int) -> Tensor:
        return linear(gated_linear(rows, gate_up[expert]), down[expert])

    return _mix_in_turn(x, run, choices, shared)


def fp8_fused_moe(
    x: Tensor, gate_up: Fp8Weight, down: Fp8Weight, choices: TopK, shared: Tensor | None
) -> Tensor:
    if fp8.rounds(x):
        from baton.kernels.cuda import fp8_moe

        return fp8_moe.fp8_fused_moe(x, gate_up, down, choices, shared)
    if x.is_cuda:
        plain = fp8.dequantize(gate_up, x.dtype), fp8.dequantize(down, x.dtype)
        return fused_moe(x, *plain, choices, shared)

    def run(rows: Tensor, expert: int) -> Tensor:
        inner = fp8.silu_mul(fp8.fp8_linear(rows, gate_up.of_expert(expert)))
        return fp8.fp8_linear(inner, down.of_expert(expert))

    return _mix_in_turn(x, run, choices, shared)


def _mix_in_turn(
    x: Tensor, run: Callable[[Tensor, int], Tensor], choices: TopK, shared: Tensor | None
) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in choices.experts[choices.experts >= 0].unique().tolist():
        tokens, places = torch.where(choices.experts == expert)
        output = run(x[tokens], expert)
        total.index_add_(0, tokens, output * choices.weights[tokens, places, None])
    return (total if shared is None else total + shared).to(x.dtype)
