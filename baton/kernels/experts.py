"""Runs each token through the experts that it chose."""

import torch
from torch import Tensor

from baton.kernels.batch import Choices
from baton.kernels.gated_linear import gated_linear
from baton.kernels.linear import linear


def mix_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, choices: Choices, shared: Tensor | None
) -> Tensor:
    """The weighted sum of the experts' outputs, plus `shared`.

    x, shared: [tokens, hidden]
    gate_up: [experts, 2 * inner, hidden]
    down: [experts, hidden, inner]
    """
    if x.is_cuda:
        from baton.kernels.cuda import experts

        return experts.mix_experts(x, gate_up, down, choices, shared)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in choices.experts[choices.experts >= 0].unique().tolist():
        tokens, places = torch.where(choices.experts == expert)
        output = linear(gated_linear(x[tokens], gate_up[expert]), down[expert])
        total.index_add_(0, tokens, output * choices.weights[tokens, places, None])
    return (total if shared is None else total + shared).to(x.dtype)
