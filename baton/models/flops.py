"""Counts the arithmetic of one rank's share of a model."""

from collections import Counter

import torch

from baton.layers.linear import Linear
from baton.layers.moe import MoE
from baton.models.base import CausalLM
from baton.models.deepseek_v3 import DeepseekV3
from baton.models.idefics3 import Idefics3


def matmul_layers(model: CausalLM) -> tuple[list[Linear], list[MoE]]:
    """The parts that multiply a token of text by weights, but for the head."""
    modules = list((model.text_model if isinstance(model, Idefics3) else model).modules())
    linears = [module for module in modules if isinstance(module, Linear)]
    return linears, [module for module in modules if isinstance(module, MoE)]


def active_expert_fraction(mixture: MoE) -> float:
    """Of the experts, those that one token uses."""
    return mixture.routing.top_k / len(mixture.gate.weight)


def per_token(model: CausalLM) -> Counter[torch.dtype]:
    """In the layers' products, by the type of their weights."""
    linears, mixtures = matmul_layers(model)
    flops = Counter[torch.dtype]()
    for linear in linears:
        flops[linear.weight.dtype] += 2 * linear.weight.numel()
    for mixture in mixtures:
        for weight in mixture.experts.parameters(recurse=False):
            flops[weight.dtype] += round(2 * weight.numel() * active_expert_fraction(mixture))
    return flops


def per_query_key_pair(model: CausalLM) -> int:
    """Of a query and a key. Latent attention counts in its cheaper form, with both expanded."""
    layers, heads, _, head_dim, _ = model.kv_spec
    per_head = 4 * head_dim
    if isinstance(model, DeepseekV3):
        per_head = 2 * (model.config.qk_head_dim + model.config.v_head_dim)
    return layers * heads * per_head // model.group.shard.size
