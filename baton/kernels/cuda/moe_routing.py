"""The Triton kernel of `baton.kernels.moe_routing`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.metadata import AttentionMetadata, RoutingConfig, TopK

_EXCLUDED = tl.constexpr(float("-inf"))


@triton.jit
def _first_argmax(values: tl.tensor, index: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    is_best = values == tl.max(values, axis, keep_dims=True)
    return tl.min(tl.where(is_best, index, 1 << 30), axis, keep_dims=True)


@triton.jit
def _in_best_groups(biased: tl.tensor, TOPK_GROUPS: tl.constexpr) -> tl.tensor:
    """Excludes the experts outside the best groups. biased: [groups, experts in a group]"""
    group, member = tl.arange(0, biased.shape[0]), tl.arange(0, biased.shape[1])[None, :]
    others = tl.where(member == _first_argmax(biased, member, 1), _EXCLUDED, biased)
    group_score = tl.max(biased, 1) + tl.max(others, 1)
    for _ in range(TOPK_GROUPS):
        group_score = tl.where(
            group == _first_argmax(group_score, group, 0), _EXCLUDED, group_score
        )
    return tl.where(group_score[:, None] == _EXCLUDED, biased, _EXCLUDED)


@triton.jit(do_not_specialize=["spans"])
def _select_experts(
    topk_ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    correction_bias: tl.tensor,
    starts: tl.tensor,
    spans: tl.tensor,
    R: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
    PADDED_K: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    group, member = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_GROUP_SIZE)[None, :]
    expert, mask = group * GROUP_SIZE + member, (group < R.num_groups) & (member < GROUP_SIZE)
    pdl_wait()
    logit = tl.load(logits + token * R.num_groups * GROUP_SIZE + expert, mask, _EXCLUDED).to(
        tl.float32
    )
    if R.use_sigmoid:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    biased = score
    if correction_bias is not None:
        biased += tl.load(correction_bias + expert, mask, 0.0)
    # NaN ranks first, as in torch, so that it reaches the logits. No expert is selected twice.
    biased = tl.where(mask, tl.where(biased < 1e30, tl.maximum(biased, -1e30), 1e30), _EXCLUDED)
    if R.topk_groups < R.num_groups:
        biased = _in_best_groups(biased, R.topk_groups)

    k_index = tl.arange(0, PADDED_K)
    selected, weight = tl.zeros([PADDED_K], tl.int32), tl.zeros([PADDED_K], tl.float32)
    for k in range(R.top_k):
        best = tl.min(tl.where(biased == tl.max(biased), expert, 1 << 30))
        selected = tl.where(k_index == k, best, selected)
        weight = tl.where(k_index == k, tl.sum(tl.where(expert == best, score, 0.0)), weight)
        biased = tl.where(expert == best, _EXCLUDED, biased)
    if R.renormalize:
        weight /= tl.maximum(tl.sum(weight), R.min_weight_sum)
    at, is_real = token * R.top_k + k_index, token < tl.load(starts + spans)
    tl.store(topk_ids + at, tl.where(is_real, selected, -1), k_index < R.top_k)
    tl.store(weights + at, weight * R.scaling_factor, k_index < R.top_k)


def select_experts(
    logits: Tensor, correction_bias: Tensor | None, config: RoutingConfig, batch: AttentionMetadata
) -> TopK:
    tokens, group_size = len(logits), logits.shape[1] // config.num_groups
    topk_ids = logits.new_empty(tokens, config.top_k, dtype=torch.int32)
    topk = TopK(topk_ids, torch.empty_like(topk_ids, dtype=torch.float32))
    _select_experts[tokens,](
        *topk,
        logits,
        correction_bias,
        batch.query_start_loc,
        len(batch.query_start_loc) - 1,
        config,
        group_size,
        *map(triton.next_power_of_2, (config.num_groups, group_size, config.top_k)),
        num_warps=1,
        launch_pdl=USE_PDL,
    )
    return topk
