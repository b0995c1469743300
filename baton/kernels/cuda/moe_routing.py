"""The kernel of `baton.kernels.moe_routing`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.metadata import AttentionMetadata, RoutingConfig, TopK

_OUT = tl.constexpr(float("-inf"))


@triton.jit
def _first_best(values: tl.tensor, index: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    is_best = values == tl.max(values, axis, keep_dims=True)
    return tl.min(tl.where(is_best, index, 1 << 30), axis, keep_dims=True)


@triton.jit
def _in_best_groups(merit: tl.tensor, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """merit: [groups, members]"""
    group, member = tl.arange(0, merit.shape[0]), tl.arange(0, merit.shape[1])[None, :]
    others = tl.where(member == _first_best(merit, member, 1), _OUT, merit)
    left = tl.max(merit, 1) + tl.max(others, 1)
    for _ in range(TOP_GROUPS):
        left = tl.where(group == _first_best(left, group, 0), _OUT, left)
    return tl.where(left[:, None] == _OUT, merit, _OUT)


@triton.jit(do_not_specialize=["spans"])
def _route(
    experts: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    correction: tl.tensor,
    starts: tl.tensor,
    spans: tl.tensor,
    R: tl.constexpr,
    MEMBERS: tl.constexpr,  # of a group
    PADDED_GROUPS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    PADDED_K: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    group, member = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_MEMBERS)[None, :]
    expert, inside = group * MEMBERS + member, (group < R.groups) & (member < MEMBERS)
    pdl_wait()
    logit = tl.load(logits + token * R.groups * MEMBERS + expert, inside, _OUT).to(tl.float32)
    if R.is_sigmoid:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    merit = score
    if correction is not None:
        merit += tl.load(correction + expert, inside, 0.0)
    # NaN ranks first, as in torch, so that it reaches the logits. Each expert is still named once.
    merit = tl.where(inside, tl.where(merit < 1e30, tl.maximum(merit, -1e30), 1e30), _OUT)
    if R.top_groups < R.groups:
        merit = _in_best_groups(merit, R.top_groups)

    place = tl.arange(0, PADDED_K)
    chosen, weight = tl.zeros([PADDED_K], tl.int32), tl.zeros([PADDED_K], tl.float32)
    for k in range(R.top_k):
        best = tl.min(tl.where(merit == tl.max(merit), expert, 1 << 30))
        chosen = tl.where(place == k, best, chosen)
        weight = tl.where(place == k, tl.sum(tl.where(expert == best, score, 0.0)), weight)
        merit = tl.where(expert == best, _OUT, merit)
    if R.normalizes:
        weight /= tl.maximum(tl.sum(weight), R.least_sum)
    at, is_real = token * R.top_k + place, token < tl.load(starts + spans)
    tl.store(experts + at, tl.where(is_real, chosen, -1), place < R.top_k)
    tl.store(weights + at, weight * R.scale, place < R.top_k)


def select_experts(
    logits: Tensor, correction: Tensor | None, rule: RoutingConfig, batch: AttentionMetadata
) -> TopK:
    tokens, members = len(logits), logits.shape[1] // rule.groups
    experts = logits.new_empty(tokens, rule.top_k, dtype=torch.int32)
    choices = TopK(experts, torch.empty_like(experts, dtype=torch.float32))
    _route[tokens,](
        *choices,
        logits,
        correction,
        batch.query_start_loc,
        len(batch.query_start_loc) - 1,
        rule,
        members,
        *map(triton.next_power_of_2, (rule.groups, members, rule.top_k)),
        num_warps=1,
        launch_pdl=USE_PDL,
    )
    return choices
