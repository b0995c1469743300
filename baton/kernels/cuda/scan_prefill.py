"""The scan of a batch's chunks, as products of tiles of tokens.

For a tile that starts from the state S, let c_i be the decay from its start to token i. Then

    U = T (V - (c K) S)       T = inverse(I + A) diag(beta), and for Mamba-2 diag(step)
    output = (c Q) S + P U    P_ij = q_i . k_j c_i / c_j for j <= i
    S = c_last S + (K c_last / c)' U

where A_ij = beta_i k_i . k_j c_i / c_j for j < i. T and P do not depend on S. So one kernel
convolves, one finds T and P for all tiles at once, one carries S from tile to tile, and the last
writes the log.

A chunk's tiles start anew at the border where its state is written. The kernels read the chunks'
sizes on the device, so their grids are estimates and each program loops. Such a loop
mostly runs once, so moving its invariants out (LICM) would only spill registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import pdl
from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.cuda.scan_state import (
    KEYS,
    LOG_TILE,
    QUERIES,
    VALUES,
    KernelShape,
    Operands,
    Span,
    activate,
    dot,
    first_channel,
    load_beta,
    load_decay,
    load_input,
    load_past,
    load_span,
    log_input,
    log_update,
    padded_size,
    part_size,
    restore_matrix,
    store_matrix,
    store_window,
)
from baton.kernels.metadata import AttentionMetadata

_TYPICAL_CHUNKS = 4  # in a mixed graph
_MIN_LOG_DECAY = tl.constexpr(-100.0)  # a decay of 0, whose log float16 still holds


class PrefillConfig(NamedTuple):
    tile: int  # tokens
    values: int  # the rows of a head's state that one program carries
    warps: int
    stages: int
    prepare_warps: int
    conv_warps: int = 8


class Scratch(NamedTuple):
    """What the kernels pass on to each other."""

    mixed: tl.tensor  # [tokens, all q | all k | all v]. A logged token's u replaces its v
    products: tl.tensor  # [tokens, heads, P | T], with a column for each token of the tile
    # [tiles, heads, c | c_last / c], or with a decay for each key [tiles, heads, c_last]
    decays: tl.tensor
    decayed: tl.tensor  # only with a decay for each key: [tokens, heads, c q | c k | k c_last / c]


# Tiles.


@triton.jit
def _cut(span: Span) -> tl.tensor:
    """Returns the first position that is logged."""
    return tl.maximum(span.start, span.state_to)


@triton.jit
def _tiles_of(span: Span, TILE: tl.constexpr) -> tl.tensor:
    return tl.cdiv(_cut(span) - span.start, TILE) + tl.cdiv(span.end - _cut(span), TILE)


@triton.jit
def _tiles_before(ops: Operands, end: tl.tensor, S: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Returns the number of tiles in the chunks before the span with the index `end`."""
    tiles = 0
    for index in range(tl.load(ops.counts), end):
        tiles += _tiles_of(load_span(ops, index, S), TILE)
    return tiles


@triton.jit
def _find_tile(
    ops: Operands, tile: tl.tensor, S: tl.constexpr, TILE: tl.constexpr
) -> tuple[Span, tl.tensor, tl.tensor]:
    """Returns a tile's span, its first position, and the end of its part of the span."""
    index = tl.load(ops.counts)
    tiles = _tiles_of(load_span(ops, index, S), TILE)
    while tile >= tiles:
        tile -= tiles
        index += 1
        tiles = _tiles_of(load_span(ops, index, S), TILE)
    span = load_span(ops, index, S)
    before_cut = tl.cdiv(_cut(span) - span.start, TILE)
    first = tl.where(tile < before_cut, span.start, _cut(span) - before_cut * TILE) + tile * TILE
    return span, first, tl.where(tile < before_cut, _cut(span), span.end)


@triton.jit
def _mixed(
    scratch: Scratch,
    head: tl.tensor,
    token: tl.tensor,
    d: tl.tensor,
    PART: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    return scratch.mixed + token.to(tl.int64) * S.all_channels + first_channel(head, PART, S) + d


@triton.jit
def _of_head(head: tl.tensor, row: tl.tensor, SIZE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Returns offsets in a tensor [rows, heads, SIZE]."""
    return (tl.cast(row, tl.int64) * S.heads + head) * SIZE


# The convolution.


@triton.jit
def _convolve_rows(
    scratch: Scratch,
    ops: Operands,
    span: Span,
    position: tl.tensor,
    is_real: tl.tensor,
    head: tl.tensor,
    HAS_PAST: tl.constexpr,
    PART: tl.constexpr,
    S: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = S.conv_width
    d = tl.arange(0, padded_size(PART, S))[None, :]
    weights, has_channel = ops.conv + first_channel(head, PART, S) + d, d < part_size(PART, S)
    sums = 0.0
    for tap in tl.static_range(WIDTH):
        earlier = position - (WIDTH - 1) + tap
        x = load_input(ops, span, head, earlier, is_real, d, PART, S)
        if HAS_PAST and tap < WIDTH - 1:
            x += load_past(ops, span, head, earlier, is_real, d, PART, S)
        sums += x * tl.load(weights + tap * S.all_channels, has_channel, 0.0).to(tl.float32)
    at = _mixed(scratch, head, span.token_offset + position, d, PART, S)
    tl.store(at, activate(sums, ops, head, d, PART, S), is_real & has_channel)


@triton.jit
def _convolve_part(
    scratch: Scratch,
    ops: Operands,
    span: Span,
    first: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    PART: tl.constexpr,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A span's first tokens read inputs from before it, which takes many more registers."""
    end_of_first = tl.minimum(span.start + S.conv_width - 1, span.end)
    if first == span.start:
        firsts = first + tl.arange(0, S.padded_width)[:, None]
        _convolve_rows(scratch, ops, span, firsts, firsts < end_of_first, head, True, PART, S)
    position = first + tl.arange(0, TILE)[:, None]
    is_real = (position >= end_of_first) & (position < end)
    _convolve_rows(scratch, ops, span, position, is_real, head, False, PART, S)


@triton.jit
def _scan_convolve(scratch: Scratch, ops: Operands, S: tl.constexpr, TILE: tl.constexpr) -> None:
    """A program takes the queries or the keys of a key head, or the values of a head."""
    index, tiles = tl.program_id(0), _tiles_before(ops, tl.load(ops.counts + 1), S, TILE)
    head = tl.maximum(index % S.key_heads * S.heads_per_key - S.first_head, 0)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), disable_licm=True):
        span, first, end = _find_tile(ops, tile, S, TILE)
        pdl_wait()
        if index < S.key_heads:
            _convolve_part(scratch, ops, span, first, end, head, QUERIES, S, TILE)
        elif index < 2 * S.key_heads:
            _convolve_part(scratch, ops, span, first, end, head, KEYS, S, TILE)
        else:
            _convolve_part(scratch, ops, span, first, end, index - 2 * S.key_heads, VALUES, S, TILE)
    pdl_wait()


# T and P. A pair of tokens j < i is of *level* n if the highest bit in which they differ is n. So
# they lie in the two halves of a run of 2 << n tokens.


@triton.constexpr_function
def _levels(tile: int) -> int:
    return tile.bit_length() - 1


@triton.jit
def _precise(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Rounds small numbers for a product. float16 has three more bits than bfloat16."""
    return x.to(tl.float16) if S.element_bytes == 2 else x


@triton.jit
def _extend_inverse(inverse: tl.tensor, pairs: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Takes the inverse of I + A's lower levels, and adds the next level of A."""
    rounded = _precise(inverse, S)
    return dot(-dot(rounded, _precise(pairs, S)), rounded, inverse)


@triton.jit
def _prepare_tile(
    scratch: Scratch,
    ops: Operands,
    head: tl.tensor,
    tile: tl.tensor,
    token: tl.tensor,  # [TILE]
    is_real: tl.tensor,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index, d = tl.arange(0, TILE), tl.arange(0, S.padded_key_dim)[None, :]
    i, j, mask = index[:, None], index[None, :], is_real[:, None] & (d < S.key_dim)
    q = tl.load(_mixed(scratch, head, token[:, None], d, QUERIES, S), mask, 0.0)
    k = tl.load(_mixed(scratch, head, token[:, None], d, KEYS, S), mask, 0.0)
    inverse = tl.where(i == j, 1.0, 0.0)
    if S.is_delta:
        beta = load_beta(ops, head, token, is_real, S)

    if S.decay_dim == 1:
        steps, log_decays = load_decay(ops, head, token, is_real, 0 * index, S)
        sums = tl.cumsum(log_decays, 0)
        to_end = tl.exp(tl.sum(tl.where(index == TILE - 1, sums, 0.0)) - sums)
        decays = tl.exp(tl.where(j <= i, sums[:, None] - sums[None, :], -float("inf")))
        scores = dot(q, tl.trans(k)) * decays
        if S.is_delta:
            pairs = tl.where(j < i, dot(k, tl.trans(k)) * decays * beta[:, None], 0.0)
            inverse -= tl.where(i ^ j == 1, pairs, 0.0)
            for level in range(1, _levels(TILE)):
                inverse = _extend_inverse(inverse, tl.where((i ^ j) >> level == 1, pairs, 0.0), S)
        else:
            scores = scores * steps[None, :] + inverse * tl.load(ops.skip + head)
            to_end *= steps
        at_decays = scratch.decays + _of_head(head, tile, 2 * TILE, S) + index
        tl.store(at_decays, tl.exp(sums))
        tl.store(at_decays + TILE, to_end)
    else:
        _, log_decays = load_decay(ops, head, token[:, None], is_real[:, None], d, S)
        log_decays = tl.maximum(log_decays, _MIN_LOG_DECAY)
        sums, total = tl.cumsum(log_decays, 0), tl.sum(log_decays, 0, keep_dims=True)
        at_decayed = scratch.decayed + _of_head(head, token[:, None], 3 * S.key_dim, S) + d
        tl.store(at_decayed, q * tl.exp(sums), mask)
        tl.store(at_decayed + S.key_dim, k * tl.exp(sums), mask)
        tl.store(at_decayed + 2 * S.key_dim, k * tl.exp(total - sums), mask)
        tl.store(scratch.decays + _of_head(head, tile, S.padded_key_dim, S) + d, tl.exp(total))
        # 1 / c_j could overflow. So a pair's decay is split at the middle of its run of tokens,
        # into two factors below 1.
        rounded = _precise(log_decays, S)
        scores = inverse * dot(q, tl.trans(k))
        for level in range(_levels(TILE)):
            middle = ((i >> level) | 1) << level
            is_between = ((middle <= j) & (j <= i)) | ((i < j) & (j < middle))
            factors = tl.exp(dot(tl.where(is_between, 1.0, 0.0), rounded))
            scaled, in_level = (k * factors).to(k.dtype), ((i ^ j) >> level == 1) & (j < i)
            scores += tl.where(in_level, dot(q * factors, tl.trans(scaled)), 0.0)
            pairs = tl.where(in_level, dot(scaled, tl.trans(scaled)) * beta[:, None], 0.0)
            inverse = _extend_inverse(inverse, pairs, S)

    at = scratch.products + _of_head(head, token[:, None], (1 + S.is_delta) * TILE, S) + j
    tl.store(at, scores, is_real[:, None])
    if S.is_delta:
        tl.store(at + TILE, inverse * beta[None, :], is_real[:, None])


@triton.jit
def _scan_prepare(scratch: Scratch, ops: Operands, S: tl.constexpr, TILE: tl.constexpr) -> None:
    tiles = _tiles_before(ops, tl.load(ops.counts + 1), S, TILE)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), disable_licm=True):
        span, first, end = _find_tile(ops, tile, S, TILE)
        position = first + tl.arange(0, TILE)
        token = span.token_offset + position
        pdl_wait()
        _prepare_tile(scratch, ops, tl.program_id(0), tile, token, position < end, S, TILE)
    pdl_wait()


# The state. It is transposed, so that the result of each product is the left side of the next, and
# stays in registers.


@triton.jit
def _carry(
    state: tl.tensor,
    out: tl.tensor,
    scratch: Scratch,
    head: tl.tensor,
    value: tl.tensor,
    first_tile: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    IS_LOGGED: tl.constexpr,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Takes some rows of a state through consecutive tiles, and writes those outputs."""
    index, d = tl.arange(0, TILE), tl.arange(0, S.padded_key_dim)[None, :]
    for step in range(tl.cdiv(end_token - first_token, TILE)):
        token, tile = first_token + step * TILE + index, first_tile + step
        row, column = token[:, None], token[None, :]
        has_key = (row < end_token) & (d < S.key_dim)
        has_value = (column < end_token) & (value[:, None] < S.value_dim)
        if S.decay_dim == 1:
            q = tl.load(_mixed(scratch, head, row, d, QUERIES, S), has_key, 0.0)
            k = tl.load(_mixed(scratch, head, row, d, KEYS, S), has_key, 0.0)
            at_decays = scratch.decays + _of_head(head, tile, 2 * TILE, S)
            from_start = tl.load(at_decays + index)[None, :]
            to_end, whole = tl.load(at_decays + TILE + index), tl.load(at_decays + TILE - 1)
        else:
            at_decayed = scratch.decayed + _of_head(head, row, 3 * S.key_dim, S) + d
            q, k = tl.load(at_decayed, has_key, 0.0), tl.load(at_decayed + S.key_dim, has_key, 0.0)
            k_to_end = tl.load(at_decayed + 2 * S.key_dim, has_key, 0.0)
            from_start = 1.0
            whole = tl.load(scratch.decays + _of_head(head, tile, S.padded_key_dim, S) + d)
        at = scratch.products + _of_head(head, row, (1 + S.is_delta) * TILE, S) + index[None, :]
        scores = tl.load(at, row < end_token, 0.0)
        at_values = _mixed(scratch, head, column, value[:, None], VALUES, S)
        updates = tl.load(at_values, has_value, 0.0)

        rounded = state.to(q.dtype)
        if S.is_delta:
            mixing = tl.load(at + TILE, row < end_token, 0.0)
            updates = dot(updates - dot(rounded, tl.trans(k)) * from_start, tl.trans(mixing))
            if IS_LOGGED:
                tl.store(at_values, updates, has_value)
        y = dot(updates, tl.trans(scores), dot(rounded, tl.trans(q)) * from_start)
        tl.store(out + _of_head(head, column, S.value_dim, S) + value[:, None], y, has_value)
        if S.decay_dim == 1:
            state = dot(updates * to_end[None, :], k, state * whole)
        else:
            state = dot(updates, k_to_end, state * whole)
    return state


@triton.jit
def _scan_tiles(
    out: tl.tensor,
    scratch: Scratch,
    ops: Operands,
    S: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    value, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    first_index, spans = tl.load(ops.counts) + tl.program_id(2), tl.load(ops.counts + 1)
    for index in tl.range(first_index, spans, tl.num_programs(2), disable_licm=True):
        span, tile = load_span(ops, index, S), _tiles_before(ops, index, S, TILE)
        state = restore_matrix(ops, span, head, value, S)
        pdl_wait()
        first, cut = span.token_offset + span.start, span.token_offset + _cut(span)
        state = _carry(state, out, scratch, head, value, tile, first, cut, False, S, TILE)
        if cut > first:
            store_matrix(state, ops, span, head, value, S)
        tile, end = tile + tl.cdiv(cut - first, TILE), span.token_offset + span.end
        _carry(state, out, scratch, head, value, tile, cut, end, True, S, TILE)
    pdl_wait()


@triton.jit
def _scan_log(scratch: Scratch, ops: Operands, S: tl.constexpr) -> None:
    """Writes what the programs of one head share: the target's last inputs, and the log."""
    head, first_index = tl.program_id(0), tl.load(ops.counts) + tl.program_id(1)
    key, value = tl.arange(0, S.padded_key_dim), tl.arange(0, S.padded_value_dim)
    pdl_wait()
    for index in range(first_index, tl.load(ops.counts + 1), tl.num_programs(1)):
        span = load_span(ops, index, S)
        store_window(ops, span, head, S)
        for first in range(_cut(span), span.end, LOG_TILE):
            position = first + tl.arange(0, LOG_TILE)[:, None]
            token, is_real = span.token_offset + position, position < span.end
            for part in tl.static_range(3):
                channel = tl.arange(0, padded_size(part, S))
                x = load_input(ops, span, head, position, is_real, channel, part, S)
                log_input(x, ops, span, head, position, is_real, channel, part, S)
            d = tl.arange(0, S.padded_decay_dim)
            steps, log_decays = load_decay(ops, head, token, is_real, d, S)
            keys = tl.load(_mixed(scratch, head, token, key, KEYS, S), is_real & (key < S.key_dim))
            at = _mixed(scratch, head, token, value, VALUES, S)
            updates = tl.load(at, is_real & (value < S.value_dim))
            scaled = updates if S.is_delta else updates * steps
            log_update(keys, scaled, log_decays, ops, span, head, position, is_real, S)


def _default_config(shape: KernelShape) -> PrefillConfig:
    if shape.element_bytes == 4:  # its products run without tensor cores
        return PrefillConfig(16, 16, 4, 1, 4)
    tile = 64 if pdl.IS_HOPPER and shape.padded_key_dim <= 128 else 32
    by_key = shape.decay_dim > 1
    values = min(shape.padded_value_dim, tile)
    return PrefillConfig(tile, values, 4, 2 if by_key else 3, 8 if by_key else 4)


def scan_chunks(
    out: Tensor, operands: Operands, shape: KernelShape, batch: AttentionMetadata, **overrides: int
) -> None:
    """Fills `out` for the batch's chunks, without a norm."""
    config = _default_config(shape)._replace(**overrides)
    tokens, heads, tile, by_key = len(out), shape.heads, config.tile, shape.decay_dim > 1
    if batch.chunks is None:
        chunks, max_chunks, tiles = _TYPICAL_CHUNKS, len(batch.rows), tokens // tile + 2
    else:
        chunks = max_chunks = len(batch.chunks)
        tiles = sum(size // tile + 2 for size, _ in batch.chunks)
    decays = tokens // tile + 2 * max_chunks, heads, shape.padded_key_dim if by_key else 2 * tile
    scratch = Scratch(
        out.new_empty(tokens, shape.all_channels),
        out.new_empty(tokens, heads, (1 + shape.is_delta) * tile),
        out.new_empty(decays, dtype=torch.float32),
        out.new_empty(tokens, heads, 3 * shape.key_dim) if by_key else out,
    )
    work = scratch, operands, shape
    _scan_convolve[2 * shape.key_heads + heads, tiles](
        *work, tile, num_warps=config.conv_warps, num_stages=1, maxnreg=128, launch_pdl=USE_PDL
    )
    _scan_prepare[heads, tiles](
        *work, tile, num_warps=config.prepare_warps, num_stages=1, launch_pdl=USE_PDL
    )
    _scan_tiles[triton.cdiv(shape.value_dim, config.values), heads, chunks](
        out,
        *work,
        tile,
        config.values,
        num_warps=config.warps,
        num_stages=config.stages,
        launch_pdl=USE_PDL,
    )
    _scan_log[heads, chunks](*work, num_stages=1, launch_pdl=USE_PDL)
