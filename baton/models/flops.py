"""Counts the arithmetic of one rank's share of a model."""

from collections import Counter

import torch

from baton.models.base import CausalModel
from baton.models.deepseek_v3 import DeepseekV3
from baton.models.experts import Mixture
from baton.models.idefics3 import Idefics3
from baton.models.layers import Linear


def products(model: CausalModel) -> tuple[list[Linear], list[Mixture]]:
    """The parts that multiply a token of text by weights, but for the head."""
    modules = list((model.text_model if isinstance(model, Idefics3) else model).modules())
    linears = [module for module in modules if isinstance(module, Linear)]
    return linears, [module for module in modules if isinstance(module, Mixture)]


def expert_share(mixture: Mixture) -> float:
    """Of the experts, those that one token uses."""
    return mixture.routing.top_k / len(mixture.gate.weight)


def per_token(model: CausalModel) -> Counter[torch.dtype]:
    """In the layers' products, by the type of their weights."""
    linears, mixtures = products(model)
    flops = Counter[torch.dtype]()
    for linear in linears:
        flops[linear.weight.dtype] += 2 * linear.weight.numel()
    for mixture in mixtures:
        for weight in mixture.experts.parameters(recurse=False):
            flops[weight.dtype] += round(2 * weight.numel() * expert_share(mixture))
    return flops


def per_pair(model: CausalModel) -> int:
    """Of a query and a key. Latent attention counts in its cheaper form, with both expanded."""
    layers, heads, _, head_dim, _ = model.geometry
    per_head = 4 * head_dim
    if isinstance(model, DeepseekV3):
        per_head = 2 * (model.config.qk_head_dim + model.config.v_head_dim)
    return layers * heads * per_head // model.group.shard.size
