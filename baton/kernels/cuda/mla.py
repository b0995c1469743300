"""The kernels of `baton.kernels.mla`.

The heads of one token are enough to fill a matrix product. So a program takes one token, and reads
each cached vector once: for a tile of heads, as their key and as their value. When that gives too
few programs to fill the GPU, each token's keys are split among several, and a second kernel merges
their parts.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.mla_split_kv import MAX_SPLITS, Shape, keys_at, keys_of, merge_latent
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.metadata import AttentionMetadata


class _Tiling(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    programs: int  # that are wanted: with fewer, keys are split


def _choose(absorbed: Tensor, rotated: Tensor) -> tuple[triton.JITFunction, _Tiling]:
    if absorbed.element_size() > 2:
        return _attend_latent, _Tiling(16, 16, 4, 1, 512)
    is_wide = absorbed.shape[1] > 32 and (absorbed.shape[2], rotated.shape[2]) == (512, 64)
    if is_wide and _is_hopper(absorbed.device):
        from baton.kernels.cuda.mla_hopper import attend_wide

        return attend_wide, _Tiling(64, 64, 4, 1, 132)  # each has a multiprocessor to itself
    return _attend_latent, _Tiling(16, 32, 4, 5, 264)  # fits every card's 100 KB of shared memory


def _is_hopper(device: torch.device) -> bool:
    return device.type != "cpu" and torch.cuda.get_device_properties(device).major == 9


@triton.jit(do_not_specialize=["table_width", "splits"])
def _attend_latent(
    parts: tl.tensor,  # [tokens, splits, heads, rank]
    log_totals: tl.tensor,  # [tokens, splits, heads], if there is more than one split
    absorbed: tl.tensor,
    absorbed_token_stride: tl.tensor,
    absorbed_head_stride: tl.tensor,
    rotated: tl.tensor,
    rotated_token_stride: tl.tensor,
    rotated_head_stride: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    splits: tl.tensor,
    S: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # Programs that read the same keys are neighbours, so all but one of them find those in L2.
    part = (tl.program_id(0) // tl.cdiv(S.heads, HEADS)).to(tl.int64)
    head = tl.program_id(0) % tl.cdiv(S.heads, HEADS) * HEADS + tl.arange(0, HEADS).to(tl.int64)
    row, begin, end = keys_of(part, splits, rows, starts, lengths, counts, KEYS)
    token, table = part // splits, block_tables + row * table_width
    pdl_wait()

    r, d = tl.arange(0, S.padded_rank)[None, :], tl.arange(0, S.padded_rotary)[None, :]
    is_head = (head < S.heads)[:, None]
    absorbed += token * absorbed_token_stride + head[:, None] * absorbed_head_stride
    rotated += token * rotated_token_stride + head[:, None] * rotated_head_stride
    query = tl.load(absorbed + r, is_head & (r < S.rank), 0.0)
    query_end = tl.load(rotated + d, is_head & (d < S.rotary), 0.0)

    summed = tl.zeros(query.shape, tl.float32)
    best, total = tl.full([HEADS], -1e30, tl.float32), tl.zeros([HEADS], tl.float32)
    for tile in range(tl.maximum(tl.cdiv(end - begin, KEYS), 1)):  # an empty part has a total too
        first, key = begin + tile * KEYS, tl.arange(0, KEYS)
        keys, inside = cache + keys_at(first, key, end, table, S)[:, None], key < end - first
        latent = tl.load(keys + r, inside[:, None] & (r < S.rank), 0.0)
        key_end = tl.load(keys + S.rank + d, inside[:, None] & (d < S.rotary), 0.0)
        score = tl.dot(query_end, tl.trans(key_end), input_precision="ieee")
        score = tl.dot(query, tl.trans(latent), score, input_precision="ieee")
        score = tl.where(inside[None, :], score * S.scale, -1e30)

        new_best = tl.maximum(best, tl.max(score, 1))
        weight, decay = tl.exp2(score - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * decay + tl.sum(weight, 1)
        summed *= decay[:, None]
        summed = tl.dot(weight.to(latent.dtype), latent, summed, input_precision="ieee")

    at = part * S.heads + head
    tl.store(parts + at[:, None] * S.rank + r, summed / total[:, None], is_head & (r < S.rank))
    if log_totals is not None:
        tl.store(log_totals + at, best + tl.log2(total), head < S.heads)


def mla_attention(
    absorbed: Tensor,
    rotated: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    scale: float,
    **tuned: int,
) -> Tensor:
    """`tuned` replaces fields of the tiling."""
    (tokens, heads, rank), rotary = absorbed.shape, rotated.shape[2]
    padded = [max(16, triton.next_power_of_2(size)) for size in (rank, rotary)]
    shape = Shape(heads, cache.shape[3], rank, rotary, padded[0], padded[1], scale / math.log(2))
    attend, tiling = _choose(absorbed, rotated)
    tiling = tiling._replace(**tuned)
    programs = tokens * triton.cdiv(heads, tiling.heads)
    splits = min(max(tiling.programs // programs, 1), MAX_SPLITS.value)
    out = absorbed.new_empty(tokens, heads, rank)
    parts, log_totals = out, None
    if splits > 1:
        parts = out.new_empty(tokens, splits, heads, rank)
        log_totals = out.new_empty(tokens, splits, heads, dtype=torch.float32)
    attend[programs * splits,](
        parts,
        log_totals,
        absorbed,
        *absorbed.stride()[:2],
        rotated,
        *rotated.stride()[:2],
        cache,
        batch.block_tables,
        batch.block_tables.shape[1],
        batch.rows,
        batch.query_start_loc,
        batch.seq_lens,
        batch.counts,
        splits,
        shape,
        tiling.heads,
        tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=USE_PDL,
    )
    if splits > 1:
        merge_latent[tokens, heads](
            out, parts, log_totals, splits, shape, num_warps=2, launch_pdl=USE_PDL
        )
    return out
