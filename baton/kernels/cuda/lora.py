"""The Triton kernels of `baton.kernels.lora`.

Two kernels follow a layer's own product, for all its merged projections and all adapters. The
*shrink* computes x @ A.T, split along the inputs so that a few tokens still fill the GPU. The
*expand* sums those splits, multiplies by B, adds the layer's output and may apply a gate. A program
takes one tile of rows, so it reads one adapter, and only as many rows of it as its rank.

In a small batch the shrink runs beside the layer's product. That kernel lets it start only once x
is complete, so the shrink waits for nothing until it has to store its result.

Sizes are arguments and not constants, so that all layers share a few compiled kernels.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.activation import apply_gate
from baton.kernels.cuda.pdl import IS_HOPPER, USE_PDL, pdl_release, pdl_wait, prefetch
from baton.kernels.cuda.small_batch_linear import MAX_TOKENS
from baton.kernels.fp8_types import Activations, Fp8Activations
from baton.kernels.layer_options import GateActivation
from baton.kernels.lora_types import (
    ENTRY_FIELDS,
    FACTOR_ALIGNMENT,
    SMALL_TILE_ROWS,
    LoraBatch,
    LoraLayer,
)

_ENTRY_FIELDS, _ALIGNMENT = tl.constexpr(ENTRY_FIELDS), tl.constexpr(FACTOR_ALIGNMENT)
_LINE = tl.constexpr(64)  # the elements in a cache line
_PREFETCHED_LINES = tl.constexpr(32)  # of each row of A
_MAX_PROJECTIONS = 3  # of one launch
_UNSPECIALIZED = ["first_row", "rows", "first_entry", "slot_entries", "experts", "projections"]


class _TileConfig(NamedTuple):
    """The work of one program of each kernel, and the launch options."""

    splits: int  # of the inputs, in the shrink
    depth: int  # the inputs in one iteration of the shrink
    stages: int
    columns: int  # the outputs of one program of the expand
    warps: int  # of the expand


def _tile_config(x: Tensor, layer: LoraLayer, batch: LoraBatch) -> _TileConfig:
    """A small batch's shrink takes little shared memory, to fit beside the layer's product."""
    config = _TileConfig(4, 128, 3, 128, 8)
    if batch.tile_rows.shape[1] == SMALL_TILE_ROWS:
        splits = 4 if len(layer.output_sizes) == 1 else 2  # more would slow that product
        config = _TileConfig(splits, 128, 3, 256 if batch.slots.max_rank <= 16 else 128, 4)
    if x.dtype is torch.float32:  # without tensor cores, larger tiles would spill registers
        config = config._replace(depth=32, columns=64)
    if x.ndim != 2:  # a lookup has nothing to split, and heads are programs enough
        return config._replace(splits=1)
    return config._replace(splits=4) if batch.experts > 1 else config


@triton.jit
def _rows_of_tile(
    tile_rows: tl.tensor, tile: tl.tensor, first_row: tl.tensor, rows: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's rows, and a mask of those that exist."""
    row = tl.load(tile_rows + tile * TILE + tl.arange(0, TILE), cache_modifier=".cg") - first_row
    return row.to(tl.int64), (row >= 0) & (row < rows)


@triton.jit
def _factor(
    weights: tl.tensor,
    slot_size: tl.tensor,
    entries: tl.tensor,  # the projection's entry in slot 0
    slot_entries: tl.tensor,
    group: tl.tensor,
    experts: tl.tensor,
    size: tl.tensor,
    FIELD: tl.constexpr,  # 0 for A, and 1 for B
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the factor [rank, size] of a group and of the program's head, and its rank."""
    slot = (tl.maximum(group, 0) // experts).to(tl.int64)
    entry = entries + slot * slot_entries * _ENTRY_FIELDS
    start = tl.load(entry + FIELD, group >= 0, 0, cache_modifier=".cg")
    rank = tl.load(entry + 2, group >= 0, 0, cache_modifier=".cg")
    matrix = tl.maximum(group, 0) % experts + tl.program_id(1)
    start = slot * slot_size + start // _ALIGNMENT * _ALIGNMENT  # tells the compiler its alignment
    return weights + start + matrix * rank * size, rank.to(tl.int32)


@triton.jit
def _leave_early() -> None:
    """One program of a kernel with no work still waits, so that the kernels end in order."""
    if tl.program_id(0) + tl.program_id(1) == 0:
        pdl_wait()


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "rows_per_input"])
def _lora_shrink(
    shrunk: tl.tensor,  # [tiles, heads, projections, SPLITS, TILE, PADDED_RANK] float32
    x: tl.tensor,
    x_scales: tl.tensor,  # if x is e4m3
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    rows_per_input: tl.tensor,
    inputs: tl.tensor,
    weights: tl.tensor,
    slot_size: tl.tensor,
    table: tl.tensor,
    slot_entries: tl.tensor,
    first_entry: tl.tensor,
    projections: tl.tensor,
    tile_groups: tl.tensor,
    tile_rows: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    RANKS: tl.constexpr,  # of one program
    DEPTH: tl.constexpr,
    IS_LOOKUP: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    if OVERLAPS:
        pdl_release()
    BLOCKS: tl.constexpr = PADDED_RANK // RANKS
    block, index = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS
    projection, split = index % projections, index // projections % SPLITS
    tile, head = index // projections // SPLITS, tl.program_id(1)
    group = tl.load(tile_groups + tile, cache_modifier=".cg")
    row, is_real = _rows_of_tile(tile_rows, tile, first_row, rows, TILE)
    entries = table + (first_entry + projection) * _ENTRY_FIELDS
    a, rank = _factor(weights, slot_size, entries, slot_entries, group, experts, inputs, 0)
    if (block * RANKS >= rank) | (tl.max(is_real.to(tl.int32)) == 0):
        _leave_early()
        return

    r = block * RANKS + tl.arange(0, RANKS)
    a += tl.minimum(r, rank - 1).to(tl.int64) * inputs
    row = row.to(tl.int32) // rows_per_input
    x += row.to(tl.int64) * row_stride + head.to(tl.int64) * head_stride
    if IS_LOOKUP:
        pdl_wait()
        index_of_row = tl.load(x, is_real, -1)[:, None]
        is_local = (index_of_row >= 0) & (index_of_row < inputs)
        acc = tl.load(a[None, :] + index_of_row, is_local, 0.0).to(tl.float32)
    else:
        length = tl.cdiv(inputs, SPLITS * DEPTH) * DEPTH
        start, stop = split * length, tl.minimum((split + 1) * length, inputs)
        if TILE == 16:
            lines = tl.minimum(start + tl.arange(0, _PREFETCHED_LINES) * _LINE, stop - 1)
            prefetch(a[:, None] + lines[None, :])
        if not OVERLAPS:
            pdl_wait()
        acc, k = tl.zeros([TILE, RANKS], tl.float32), tl.arange(0, DEPTH)[None, :]
        for first in range(start, stop, DEPTH):
            mask = first + k < inputs
            # Without a wait, this multiprocessor's own cache may hold what was at x before.
            x_tile = tl.load(
                x[:, None] + first + k, is_real[:, None] & mask, 0.0, cache_modifier=".cg"
            )
            a_tile = tl.load(a[:, None] + first + k, (r < rank)[:, None] & mask, 0.0)
            if x_scales is None:
                a_tile = a_tile.to(x_tile.dtype)  # a gate may compute in float32
            else:
                x_tile = x_tile.to(tl.float16).to(a_tile.dtype)
            acc = tl.dot(x_tile, tl.trans(a_tile), acc, input_precision="ieee")
        if x_scales is not None:
            acc *= tl.load(x_scales + row, is_real, 0.0, cache_modifier=".cg")[:, None]
        if OVERLAPS:
            pdl_wait()  # `shrunk` may be memory that the layer's product still uses
    part = ((tile * tl.num_programs(1) + head) * projections + projection) * SPLITS + split
    shrunk += part.to(tl.int64) * TILE * PADDED_RANK + tl.arange(0, TILE)[:, None] * PADDED_RANK
    tl.store(shrunk + r[None, :], acc, is_real[:, None])


@triton.jit
def _prefetch_b(
    b: tl.tensor,
    rank: tl.tensor,
    size: tl.tensor,
    first_column: tl.tensor,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r = tl.maximum(tl.minimum(tl.arange(0, RANKS), rank - 1), 0)
    lines = tl.minimum(first_column + tl.arange(0, COLUMNS // _LINE) * _LINE, size - 1)
    prefetch(b + r[:, None] * size + lines[None, :])


@triton.jit
def _updated(
    y: tl.tensor,  # [TILE, COLUMNS] pointers
    shrunk: tl.tensor,  # [SPLITS, TILE, PADDED_RANK]
    b: tl.tensor,
    rank: tl.tensor,
    size: tl.tensor,
    column: tl.tensor,
    is_real: tl.tensor,
    SPLITS: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of one projection's output plus its update, in float32."""
    TILE: tl.constexpr = y.shape[0]
    before = tl.load(y, is_real[:, None] & (column < size)[None, :], 0.0)
    acc = tl.zeros(y.shape, tl.float32)
    shrunk += tl.arange(0, TILE)[:, None] * PADDED_RANK
    for first in range(0, rank, RANKS):
        r, total = first + tl.arange(0, RANKS), tl.zeros([TILE, RANKS], tl.float32)
        for split in tl.static_range(SPLITS):
            total += tl.load(
                shrunk + split * TILE * PADDED_RANK + r[None, :], is_real[:, None], 0.0
            )
        mask = (r < rank)[:, None] & (column < size)[None, :]
        b_tile = tl.load(b + r[:, None] * size + column[None, :], mask, 0.0).to(before.dtype)
        acc = tl.dot(total.to(before.dtype), b_tile, acc, input_precision="ieee")
    return before.to(tl.float32) + acc


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "column_tiles"])
def _lora_expand(
    gated: tl.tensor,  # [rows, size_0] with an activation. Without one, y is changed in place
    y: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    shrunk: tl.tensor,
    size_0: tl.tensor,
    size_1: tl.tensor,
    size_2: tl.tensor,
    column_tiles: tl.tensor,
    weights: tl.tensor,
    slot_size: tl.tensor,
    table: tl.tensor,
    slot_entries: tl.tensor,
    first_entry: tl.tensor,
    projections: tl.tensor,
    tile_groups: tl.tensor,
    tile_rows: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    RANKS: tl.constexpr,  # of one iteration
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    tile, index = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    # Each projection starts a new tile of columns. A gate's tiles are all of the first.
    tiles_0, tiles_1 = tl.cdiv(size_0, COLUMNS), tl.cdiv(size_1, COLUMNS)
    past_0, past_1 = (index >= tiles_0).to(tl.int32), (index >= tiles_0 + tiles_1).to(tl.int32)
    projection = past_0 + past_1
    size = (1 - past_0) * size_0 + (past_0 - past_1) * size_1 + past_1 * size_2
    first_column = (index - past_0 * tiles_0 - past_1 * tiles_1) * COLUMNS

    group = tl.load(tile_groups + tile, cache_modifier=".cg")
    row, is_real = _rows_of_tile(tile_rows, tile, first_row, rows, TILE)
    entries = table + (first_entry + projection) * _ENTRY_FIELDS
    b, rank = _factor(weights, slot_size, entries, slot_entries, group, experts, size, 1)
    is_idle = tl.max(is_real.to(tl.int32)) == 0
    if ACTIVATION is None:
        is_idle |= rank == 0
    else:
        entries += _ENTRY_FIELDS
        up_b, up_rank = _factor(weights, slot_size, entries, slot_entries, group, experts, size, 1)
    if is_idle:
        _leave_early()
        return
    if TILE == 16:
        _prefetch_b(b, rank, size, first_column, RANKS, COLUMNS)
        if ACTIVATION is not None:
            _prefetch_b(up_b, up_rank, size, first_column, RANKS, COLUMNS)
    pdl_wait()

    PART: tl.constexpr = SPLITS * TILE * PADDED_RANK
    head, column = tl.program_id(1).to(tl.int64), first_column + tl.arange(0, COLUMNS)
    shrunk += ((tile * tl.num_programs(1) + head) * projections + projection) * PART
    y += head * head_stride + past_0 * size_0 + past_1 * size_1
    y += row[:, None] * row_stride + column[None, :]
    mask = is_real[:, None] & (column < size)[None, :]
    result = _updated(y, shrunk, b, rank, size, column, is_real, SPLITS, PADDED_RANK, RANKS)
    if ACTIVATION is None:
        tl.store(y, result, mask)
    else:
        y, shrunk = y + size, shrunk + PART
        up = _updated(y, shrunk, up_b, up_rank, size, column, is_real, SPLITS, PADDED_RANK, RANKS)
        gated += row[:, None] * size + column[None, :]
        tl.store(gated, apply_gate(result, up, ACTIVATION), mask)


def add_lora(
    out: Tensor, x: Activations, layer: LoraLayer, batch: LoraBatch, **overrides: int
) -> Tensor:
    """Implements `baton.kernels.lora.add_lora`. `overrides` replaces fields of the tile config."""
    own, others = layer.output_sizes[:_MAX_PROJECTIONS], layer.output_sizes[_MAX_PROJECTIONS:]
    _launch(
        None, out, x, layer._replace(output_sizes=own) if others else layer, batch, None, overrides
    )
    if others:
        first_entry = layer.first_entry + len(own)
        rest = layer._replace(first_entry=first_entry, output_sizes=others, follows_linear=False)
        add_lora(out[..., sum(own) :], x, rest, batch, **overrides)
    return out


def add_lora_and_gate(
    gate_up: Tensor,
    x: Activations,
    layer: LoraLayer,
    batch: LoraBatch,
    activation: GateActivation,
    **overrides: int,
) -> Tensor:
    gated = gate_up.new_empty(len(gate_up), layer.output_sizes[0])
    _launch(gated, gate_up, x, layer, batch, activation, overrides)
    return gated


def _launch(
    gated: Tensor | None,
    y: Tensor,
    x: Activations,
    layer: LoraLayer,
    batch: LoraBatch,
    activation: GateActivation | None,
    overrides: dict[str, int],
) -> None:
    data, x_scales = (x.data, x.scales) if isinstance(x, Fp8Activations) else (x, None)
    assert y.stride(-1) == 1
    assert data.ndim == 1 or data.stride(-1) == 1
    config = _tile_config(data, layer, batch)._replace(**overrides)
    (weights, table, max_rank), (tiles, tile) = batch.slots, batch.tile_rows.shape
    heads, projections = y.shape[1] if y.ndim == 3 else 1, len(layer.output_sizes)
    ranks = 16 if max_rank <= 16 else 32
    padded_rank = triton.cdiv(max_rank, ranks) * ranks
    shrunk = y.new_empty(
        tiles, heads, projections, config.splits, tile, padded_rank, dtype=torch.float32
    )
    shared = (
        *(weights, weights.stride(0), table, table.shape[1], layer.first_entry, projections),
        *(batch.tile_groups, batch.tile_rows, batch.first_row, len(y), batch.experts),
        *(tile, config.splits, padded_rank, ranks),
    )
    # Only then is the product one of Baton's kernels, which wait before they release the next.
    is_small = tile == SMALL_TILE_ROWS and len(y) <= MAX_TOKENS and y.element_size() == 2
    _lora_shrink[tiles * config.splits * projections * (padded_rank // ranks), heads](
        shrunk,
        data,
        x_scales,
        *_strides(data),
        len(y) // len(data),
        layer.inputs,
        *shared,
        config.depth,
        data.ndim == 1,
        IS_HOPPER and layer.follows_linear and is_small and data.is_contiguous(),
        num_stages=config.stages,
        launch_pdl=USE_PDL,
    )
    sizes = layer.output_sizes[:1] if activation else layer.output_sizes
    column_tiles = sum(triton.cdiv(size, config.columns) for size in sizes)
    _lora_expand[tiles * column_tiles, heads](
        gated,
        y,
        *_strides(y),
        shrunk,
        *(*sizes, 0, 0)[:3],
        column_tiles,
        *shared,
        config.columns,
        activation,
        num_warps=config.warps,
        num_stages=1,
        launch_pdl=USE_PDL,
    )


def _strides(x: Tensor) -> tuple[int, int]:
    """Returns the strides of its rows and of its heads."""
    return x.stride(0), x.stride(1) if x.ndim == 3 else 0
