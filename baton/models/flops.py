"""Adds up the FLOPs that a model's layers declare, for one rank."""

from collections import Counter

import torch

from baton.core.windows import Windows, WindowShare
from baton.layers.linear import Linear
from baton.layers.moe import MoE
from baton.models.base import CausalLM


def matmul_layers(model: CausalLM) -> tuple[list[Linear], list[MoE]]:
    """Returns the layers that multiply every token by weights, except for the LM head."""
    modules = list(model.language_model.modules())
    linears = [module for module in modules if isinstance(module, Linear)]
    return linears, [module for module in modules if isinstance(module, MoE)]


def per_token(model: CausalLM) -> Counter[torch.dtype]:
    """Returns the FLOPs of `matmul_layers` for one token, by the dtype of the weights."""
    flops = Counter[torch.dtype]()
    for layers in matmul_layers(model):
        for layer in layers:
            flops.update(layer.flops_per_token())
    return flops


def per_query_key_pair(model: CausalLM) -> int:
    """Returns the fewest FLOPs in which all layers can attend from one token to one other."""
    flops = sum(layer.min_flops_per_pair for layer in model.attention_layers)
    return flops // model.group.shard.size


def executed_per_query_key_pair(model: CausalLM) -> int:
    """Returns the FLOPs that Baton's kernels spend on such a pair, which for MLA are more."""
    return sum(layer.flops_per_pair for layer in model.attention_layers) // model.group.shard.size


def windows(model: CausalLM) -> Windows:
    """Returns the share of attention's reading and of its FLOPs that each size of window has."""
    reads, flops = Counter[int | None](), Counter[int | None]()
    for layer in model.attention_layers:
        spec = layer.spec
        reads[spec.window] += len(model.group.shard.kv_heads(spec.kv_heads)) * spec.cached_dim
        flops[spec.window] += layer.flops_per_pair
    return Windows(
        tuple(
            WindowShare(window, reads[window] / reads.total(), flops[window] / flops.total())
            for window in reads
            if window is not None
        )
    )
