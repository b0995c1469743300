"""Selects each token's top-k experts from the router's logits."""

import torch
from torch import Tensor

from baton import _native
from baton.kernels.buffers import buffer, optional_buffer
from baton.kernels.metadata import AttentionMetadata, RoutingConfig, TopK
from baton.kernels.reference import uses_reference


def select_experts(
    logits: Tensor, correction_bias: Tensor | None, config: RoutingConfig, batch: AttentionMetadata
) -> TopK:
    """Returns each token's experts and their weights. Padding tokens get no expert.

    logits: [tokens, experts]
    correction_bias: [experts] float32. It is added to the scores to select, but not to weigh.
    """
    if uses_reference():
        return select_experts_reference(logits, correction_bias, config, batch)
    if logits.is_cuda:
        from baton.kernels.cuda import moe_routing

        return moe_routing.select_experts(logits, correction_bias, config, batch)
    ids = logits.new_empty(len(logits), config.top_k, dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)
    _native.select_experts(
        buffer(ids),
        buffer(weights),
        buffer(logits),
        optional_buffer(correction_bias),
        buffer(batch.query_start_loc),
        *config,
    )
    return TopK(ids, weights)


def select_experts_reference(
    logits: Tensor, correction_bias: Tensor | None, config: RoutingConfig, batch: AttentionMetadata
) -> TopK:
    scores = logits.float().sigmoid() if config.use_sigmoid else logits.float().softmax(1)
    biased = scores if correction_bias is None else scores + correction_bias
    if config.topk_groups < config.num_groups:
        grouped = biased.unflatten(1, (config.num_groups, -1))
        group_scores = grouped.topk(2).values.sum(2, keepdim=True)
        worst = group_scores.topk(config.num_groups - config.topk_groups, 1, largest=False).indices
        biased = grouped.scatter(1, worst.expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    ids = biased.topk(config.top_k).indices
    weights = scores.gather(1, ids)
    if config.renormalize:
        weights /= weights.sum(1, keepdim=True).clamp(min=config.min_weight_sum)
    ids[int(batch.query_start_loc[-1]) :] = -1
    return TopK(ids.int(), weights * config.scaling_factor)
