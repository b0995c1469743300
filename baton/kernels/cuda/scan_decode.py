"""The scan of short spans: the convolution, the recurrence and a head's norm.

In the general kernel, a program keeps one head's state in registers. It reads that and replays the
log while the projection before it still runs, and then takes the span's tokens one by one.

A multiprocessor has room for only two such programs, which mostly wait. So in a large batch, a
second kernel takes the *streamed* spans: single tokens that write no state. Such a token needs only
the state's products with its key and its query. One warp computes those as it reads the state.

Most loops here run once. Moving their invariants out (LICM) would only spill registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.cuda.scan_state import (
    KEYS,
    QUERIES,
    VALUES,
    KernelShape,
    Operands,
    Span,
    activate,
    as_row,
    first_channel,
    load_beta,
    load_decay,
    load_input,
    load_log,
    load_matrix,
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
from baton.kernels.scan_types import GatedNorm

_RESIDENT_PROGRAMS = 2 * 132  # of the general kernel, on an H200
_STREAMING_ROUNDS = 3  # of those programs, from which a second kernel pays
_STREAMED_ENTRIES = tl.constexpr(8)  # of the log, at a time


class DecodeConfig(NamedTuple):
    """The launch options of both kernels."""

    warps: int
    registers: int  # of a thread
    streams: int  # whether the second kernel runs
    keys: int = 16  # the state's rows that it reads at a time
    streaming_registers: int = 128


@triton.jit
def _first_window(
    ops: Operands, span: Span, head: tl.tensor, PART: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Returns a ring of the convolution's inputs, with those before the span in its first rows."""
    row, d = tl.arange(0, S.padded_width)[:, None], tl.arange(0, padded_size(PART, S))[None, :]
    position = span.start - (S.conv_width - 1) + row
    return load_past(ops, span, head, position, row < S.conv_width - 1, d, PART, S)


@triton.jit
def _next_token(
    window: tl.tensor,
    ops: Operands,
    span: Span,
    head: tl.tensor,
    position: tl.tensor,
    PART: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Puts a token's input into the ring. Returns the ring, and the token's q, k or v."""
    row, d = tl.arange(0, S.padded_width)[:, None], tl.arange(0, padded_size(PART, S))
    tap = (row + (position - span.start) * (S.conv_width - 1)) % S.conv_width
    is_new = (tap == S.conv_width - 1) & (row < S.conv_width)
    at = ops.conv + tap * S.all_channels + first_channel(head, PART, S) + d
    weights = tl.load(at, (row < S.conv_width) & (d < part_size(PART, S)), 0.0)
    new = load_input(ops, span, head, position + 0 * row, is_new, d, PART, S)
    window = tl.where(is_new, new, window)
    sums = tl.sum(window.to(tl.float32) * weights.to(tl.float32), 0)
    return window, activate(sums, ops, head, d, PART, S)


@triton.jit
def _store_output(
    y: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    ops: Operands,
    head: tl.tensor,
    token: tl.tensor,
    S: tl.constexpr,
    EPS: tl.constexpr,
    USES_SIGMOID: tl.constexpr,
) -> None:
    """Adds Mamba-2's skip connection to `y` = q @ S, and applies the norm if there is one."""
    if not S.is_delta:
        y += tl.load(ops.skip + head) * v
    if EPS is not None:
        gate = gate.to(tl.float32)
        y *= tl.rsqrt(tl.sum(y * y) / S.value_dim + EPS) * scale * tl.sigmoid(gate)
        if not USES_SIGMOID:
            y *= gate
    value = tl.arange(0, S.padded_value_dim)
    tl.store(
        out + (token.to(tl.int64) * S.heads + head) * S.value_dim + value, y, value < S.value_dim
    )


@triton.jit
def _load_gate(
    norm_weight: tl.tensor, ops: Operands, head: tl.tensor, token: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the norm's gate and its weight. Load them early, to hide the latency."""
    gate, scale = 0.0, 0.0
    if norm_weight is not None:
        value = tl.arange(0, S.padded_value_dim)
        at = ops.gate + token.to(tl.int64) * S.gate_stride + head * S.value_dim + value
        gate = tl.load(at, value < S.value_dim, 0.0)
        scale = tl.load(norm_weight + value, value < S.value_dim, 0.0)
    return gate, scale


@triton.jit
def _log_token(
    k: tl.tensor,
    update: tl.tensor,
    log_decay: tl.tensor,
    ops: Operands,
    span: Span,
    head: tl.tensor,
    position: tl.tensor,
    S: tl.constexpr,
) -> None:
    log_update(k, update, log_decay, ops, span, head, position, True, S)
    for part in tl.static_range(3):
        channel = tl.arange(0, padded_size(part, S))
        x = load_input(ops, span, head, position, True, channel, part, S)
        log_input(x, ops, span, head, position, True, channel, part, S)


@triton.jit
def _scan_span(
    out: tl.tensor,
    norm_weight: tl.tensor,
    ops: Operands,
    span: Span,
    head: tl.tensor,
    S: tl.constexpr,
    EPS: tl.constexpr,
    USES_SIGMOID: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    value, d = tl.arange(0, S.padded_value_dim), tl.arange(0, S.padded_decay_dim)
    past_queries = _first_window(ops, span, head, QUERIES, S)
    past_keys = _first_window(ops, span, head, KEYS, S)
    past_values = _first_window(ops, span, head, VALUES, S)
    state = restore_matrix(ops, span, head, value, S)
    pdl_wait()
    store_window(ops, span, head, S)

    for position in tl.range(span.start, span.end, disable_licm=True):
        token = span.token_offset + position
        gate, scale = _load_gate(norm_weight, ops, head, token, S)
        step, log_decay = load_decay(ops, head, token, True, d, S)
        strength = load_beta(ops, head, token, True, S) if S.is_delta else step
        past_queries, q = _next_token(past_queries, ops, span, head, position, QUERIES, S)
        past_keys, k = _next_token(past_keys, ops, span, head, position, KEYS, S)
        past_values, v = _next_token(past_values, ops, span, head, position, VALUES, S)

        # The log has keys and updates in the model's dtype, so this token uses them so too.
        k = k.to(DTYPE)
        key = as_row(k.to(tl.float32))
        state *= as_row(tl.exp(log_decay))
        error = v - tl.sum(state * key, 1) if S.is_delta else v
        update = (strength * error).to(DTYPE)
        state += update.to(tl.float32)[:, None] * key
        y = tl.sum(state * as_row(q), 1)
        _store_output(y, v, out, gate, scale, ops, head, token, S, EPS, USES_SIGMOID)

        if position >= span.state_to:
            _log_token(k, update, log_decay, ops, span, head, position, S)
        elif position + 1 == span.state_to:
            store_matrix(state, ops, span, head, value, S)


@triton.jit
def _is_streamed(ops: Operands, index: tl.tensor, exists: tl.tensor) -> tl.tensor:
    size = tl.load(ops.starts + index + 1, exists, 0) - tl.load(ops.starts + index, exists, 0)
    borders = ops.borders + 2 * index
    return (size == 1) & (tl.load(borders, exists, 0) == tl.load(borders + 1, exists, 0))


@triton.jit
def _count_unstreamed(ops: Operands, MAX_SPANS: tl.constexpr) -> tl.tensor:
    """Returns, for each span, how many up to and including it are left to the general kernel."""
    index = tl.arange(0, MAX_SPANS)
    exists = index < tl.load(ops.counts)
    return tl.cumsum((exists & ~_is_streamed(ops, index, exists)).to(tl.int32))


@triton.jit
def _scan_short_spans(
    out: tl.tensor,
    norm_weight: tl.tensor,
    ops: Operands,
    S: tl.constexpr,
    EPS: tl.constexpr,
    USES_SIGMOID: tl.constexpr,
    MAX_SPANS: tl.constexpr,  # 0 if no span is streamed
) -> None:
    spans = tl.max(_count_unstreamed(ops, MAX_SPANS)) if MAX_SPANS else tl.load(ops.counts)
    for number in tl.range(tl.program_id(1), spans, tl.num_programs(1), disable_licm=True):
        index = number
        if MAX_SPANS:
            index = tl.sum((_count_unstreamed(ops, MAX_SPANS) <= number).to(tl.int32))
        span = load_span(ops, index, S)
        _scan_span(out, norm_weight, ops, span, tl.program_id(0), S, EPS, USES_SIGMOID)
    pdl_wait()  # so that the kernels end in order, even if this one has no work


@triton.jit
def _scan_streamed_spans(
    out: tl.tensor,
    norm_weight: tl.tensor,
    ops: Operands,
    S: tl.constexpr,
    EPS: tl.constexpr,
    USES_SIGMOID: tl.constexpr,
    scratch: tl.tensor,  # [spans, heads, 2, padded_key_dim] float32
    KEYS_AT_A_TIME: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    head, index = tl.program_id(0), tl.program_id(1)
    if not _is_streamed(ops, index, index < tl.load(ops.counts)):
        if head + index == 0:  # so that the kernels end in order
            pdl_wait()
        return
    span = load_span(ops, index, S)
    position, token = span.start, span.token_offset + span.start
    value, d = tl.arange(0, S.padded_value_dim), tl.arange(0, S.padded_decay_dim)
    past_queries = _first_window(ops, span, head, QUERIES, S)
    past_keys = _first_window(ops, span, head, KEYS, S)
    past_values = _first_window(ops, span, head, VALUES, S)
    pdl_wait()
    gate, scale = _load_gate(norm_weight, ops, head, token, S)
    step, log_decay = load_decay(ops, head, token, True, d, S)
    strength = load_beta(ops, head, token, True, S) if S.is_delta else step
    _, q = _next_token(past_queries, ops, span, head, position, QUERIES, S)
    _, k = _next_token(past_keys, ops, span, head, position, KEYS, S)
    _, v = _next_token(past_values, ops, span, head, position, VALUES, S)
    k = k.to(DTYPE)

    # Going back through the log, q and k take on the decay that the state would.
    query, key = (q * tl.exp(log_decay))[None, :], (k * tl.exp(log_decay))[None, :]
    by_query, by_key = tl.zeros(value.shape, tl.float32), tl.zeros(value.shape, tl.float32)
    stop = span.start
    while stop > span.state_from:
        keys, updates, later, total = load_log(
            ops, span, head, span.state_from, stop, value, _STREAMED_ENTRIES, S
        )
        decayed = keys * tl.exp(later)
        by_query += tl.sum(updates * tl.sum(decayed * query, 1)[None, :], 1)
        by_key += tl.sum(updates * tl.sum(decayed * key, 1)[None, :], 1)
        query, key, stop = query * tl.exp(total), key * tl.exp(total), stop - _STREAMED_ENTRIES

    # Triton cannot slice q and k, so they pass through memory.
    scratch += (index * S.heads + head) * 2 * S.padded_key_dim
    tl.store(scratch + tl.arange(0, S.padded_key_dim)[None, :], query)
    tl.store(scratch + S.padded_key_dim + tl.arange(0, S.padded_key_dim)[None, :], key)
    tl.debug_barrier()
    for first in range(0, S.padded_key_dim, KEYS_AT_A_TIME):
        row = first + tl.arange(0, KEYS_AT_A_TIME)[:, None]
        rows = load_matrix(ops, span, head, row, value[None, :], S)
        by_query += tl.sum(rows * tl.load(scratch + row), 0)
        by_key += tl.sum(rows * tl.load(scratch + S.padded_key_dim + row), 0)

    update = (strength * (v - by_key if S.is_delta else v)).to(DTYPE)
    y = by_query + tl.sum(q * k) * update
    _store_output(y, v, out, gate, scale, ops, head, token, S, EPS, USES_SIGMOID)
    _log_token(k, update, log_decay, ops, span, head, position, S)


def scan_short_spans(
    out: Tensor,
    operands: Operands,
    shape: KernelShape,
    batch: AttentionMetadata,
    norm: GatedNorm | None,
    **overrides: int,
) -> None:
    """Fills `out` for the batch's short spans. A `norm` must be of each head, before the gate."""
    # A multiprocessor has the registers for two states of 128 x 128.
    warps = max(shape.padded_key_dim * shape.padded_value_dim // 4096, 4)
    spans, at_once = batch.max_short_spans, max(_RESIDENT_PROGRAMS // shape.heads, 1)
    streams = spans >= _STREAMING_ROUNDS * at_once
    config = DecodeConfig(warps, min(2048 // warps, 255), streams)._replace(**overrides)
    weight, eps, uses_sigmoid = (norm.weight, norm.eps, norm.uses_sigmoid) if norm else (None,) * 3
    shared = out, weight, operands, shape, eps, uses_sigmoid
    _scan_short_spans[shape.heads, min(spans, at_once)](
        *shared,
        triton.next_power_of_2(len(batch.block_tables)) if config.streams else 0,
        num_warps=config.warps,
        num_stages=1,
        maxnreg=config.registers,
        launch_pdl=USE_PDL,
    )
    if config.streams:
        _scan_streamed_spans[shape.heads, spans](
            *shared,
            out.new_empty(spans, shape.heads, 2, shape.padded_key_dim, dtype=torch.float32),
            config.keys,
            num_warps=1,
            num_stages=1,
            maxnreg=config.streaming_registers,
            launch_pdl=USE_PDL,
        )
