"""The Triton kernel of `baton.kernels.lora.group_pairs`. Each program makes one group's tiles."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.lora_types import SMALL_TILE_ROWS, LoraBatch, max_tiles

_SCAN_PAIRS = 1024


@triton.jit
def _is_in_group(
    pair: tl.tensor,
    token_slots: tl.tensor,
    topk_ids: tl.tensor,
    pairs: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    expert = tl.load(topk_ids + pair, pair < pairs, -1)
    slot = tl.load(token_slots + pair // TOP_K, pair < pairs, -1)
    group = tl.where(slot < 0, -1, slot * EXPERTS + expert)
    return (expert >= 0) & (group == tl.program_id(0) - 1)


@triton.jit(do_not_specialize=["pairs"])
def _group_pairs_by_adapter(
    tile_groups: tl.tensor,
    tile_rows: tl.tensor,
    last_tile: tl.tensor,  # [1]: the last that any program has taken
    token_slots: tl.tensor,
    topk_ids: tl.tensor,
    pairs: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    pdl_wait()
    total = 0
    for first in range(0, pairs, SCAN):
        pair = first + tl.arange(0, SCAN)
        total += tl.sum(
            _is_in_group(pair, token_slots, topk_ids, pairs, EXPERTS, TOP_K).to(tl.int32)
        )
    if total == 0:
        return
    # The order of the groups varies from run to run, and no result depends on it.
    taken = (tl.atomic_add(last_tile, tl.cdiv(total, TILE)) + 1) * TILE
    for first in range(0, pairs, SCAN):
        pair = first + tl.arange(0, SCAN)
        is_own = _is_in_group(pair, token_slots, topk_ids, pairs, EXPERTS, TOP_K)
        place = taken + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(tile_rows + place, pair, is_own)
        tl.store(tile_groups + place // TILE, tl.program_id(0) - 1, is_own & (place % TILE == 0))
        taken += tl.sum(is_own.to(tl.int32))


def group_pairs(batch: LoraBatch, topk_ids: Tensor, experts: int) -> LoraBatch:
    pairs, groups = topk_ids.numel(), 1 + len(batch.slots.weights) * experts
    tiles = triton.cdiv(max_tiles(pairs, groups, SMALL_TILE_ROWS), 4) * 4  # keeps pointers aligned
    sizes = [tiles, tiles * SMALL_TILE_ROWS, 1]
    tile_groups, tile_rows, last_tile = topk_ids.new_full([sum(sizes)], -1).split_with_sizes(sizes)
    _group_pairs_by_adapter[groups,](
        tile_groups,
        tile_rows,
        last_tile,
        batch.row_groups,
        topk_ids,
        pairs,
        experts,
        topk_ids.shape[1],
        SMALL_TILE_ROWS,
        _SCAN_PAIRS,
        launch_pdl=USE_PDL,
    )
    tile_rows = tile_rows.view(tiles, SMALL_TILE_ROWS)
    return replace(batch, tile_groups=tile_groups, tile_rows=tile_rows, experts=experts)
