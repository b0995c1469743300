"""Chooses each token's experts."""

import torch
from torch import Tensor

from baton.kernels.metadata import AttentionMetadata, RoutingConfig, TopK


def select_experts(
    logits: Tensor, correction: Tensor | None, rule: RoutingConfig, batch: AttentionMetadata
) -> TopK:
    """logits: [tokens, experts]; correction: [experts] in float32, which only sways the choice"""
    if logits.is_cuda:
        from baton.kernels.cuda import moe_routing

        return moe_routing.select_experts(logits, correction, rule, batch)
    scores = logits.float().sigmoid() if rule.is_sigmoid else logits.float().softmax(1)
    merits = scores if correction is None else scores + correction
    if rule.top_groups < rule.groups:
        grouped = merits.unflatten(1, (rule.groups, -1))
        group_merits = grouped.topk(2).values.sum(2, keepdim=True)
        worst = group_merits.topk(rule.groups - rule.top_groups, 1, largest=False).indices
        merits = grouped.scatter(1, worst.expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    experts = merits.topk(rule.top_k).indices
    weights = scores.gather(1, experts)
    if rule.normalizes:
        weights /= weights.sum(1, keepdim=True).clamp(min=rule.least_sum)
    experts[int(batch.query_start_loc[-1]) :] = -1
    return TopK(experts.int(), weights * rule.scale)
