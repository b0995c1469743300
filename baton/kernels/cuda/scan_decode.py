"""The scan of short spans: one kernel for the convolution, the recurrence and a head's norm.

A program keeps one head's state in registers. It reads that and replays the log while the
projection before it still runs, and then takes the span's tokens one by one.

Most loops here run once. Moving their invariants out (LICM) would only spill registers.
"""

from typing import NamedTuple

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

# A mixed graph may have many more spans than decodes. Its programs each take several spans, since
# even a program with no work takes the room of a state to start.
_MIXED_PROGRAMS = 2048


class DecodeConfig(NamedTuple):
    warps: int
    registers: int  # of a thread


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
    has_value = value < S.value_dim
    past_queries = _first_window(ops, span, head, QUERIES, S)
    past_keys = _first_window(ops, span, head, KEYS, S)
    past_values = _first_window(ops, span, head, VALUES, S)
    state = restore_matrix(ops, span, head, value, S)
    pdl_wait()
    store_window(ops, span, head, S)

    for position in tl.range(span.start, span.end, disable_licm=True):
        token = span.token_offset + position
        column = head * S.value_dim + value
        if norm_weight is not None:
            gate = tl.load(ops.gate + token.to(tl.int64) * S.gate_stride + column, has_value, 0.0)
            scale = tl.load(norm_weight + value, has_value, 0.0)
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
        if not S.is_delta:
            y += tl.load(ops.skip + head) * v
        if norm_weight is not None:
            gate = gate.to(tl.float32)
            y *= tl.rsqrt(tl.sum(y * y) / S.value_dim + EPS) * scale * tl.sigmoid(gate)
            if not USES_SIGMOID:
                y *= gate
        tl.store(out + token.to(tl.int64) * S.heads * S.value_dim + column, y, has_value)

        if position >= span.state_to:
            log_update(k, update, log_decay, ops, span, head, position, True, S)
            for part in tl.static_range(3):
                channel = tl.arange(0, padded_size(part, S))
                x = load_input(ops, span, head, position, True, channel, part, S)
                log_input(x, ops, span, head, position, True, channel, part, S)
        elif position + 1 == span.state_to:
            store_matrix(state, ops, span, head, value, S)


@triton.jit
def _scan_short_spans(
    out: tl.tensor,
    norm_weight: tl.tensor,
    ops: Operands,
    S: tl.constexpr,
    EPS: tl.constexpr,
    USES_SIGMOID: tl.constexpr,
) -> None:
    spans = tl.load(ops.counts)
    for index in tl.range(tl.program_id(1), spans, tl.num_programs(1), disable_licm=True):
        span = load_span(ops, index, S)
        _scan_span(out, norm_weight, ops, span, tl.program_id(0), S, EPS, USES_SIGMOID)
    pdl_wait()  # so that the kernels end in order, even if this one has no work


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
    config = DecodeConfig(warps, min(2048 // warps, 255))._replace(**overrides)
    spans = batch.max_short_spans
    if batch.chunks is None:
        spans = min(spans, triton.cdiv(_MIXED_PROGRAMS, shape.heads))
    weight, eps, uses_sigmoid = (norm.weight, norm.eps, norm.uses_sigmoid) if norm else (None, 0, 0)
    _scan_short_spans[shape.heads, spans](
        out,
        weight,
        operands,
        shape,
        eps,
        uses_sigmoid,
        num_warps=config.warps,
        num_stages=1,
        maxnreg=config.registers,
        launch_pdl=USE_PDL,
    )
