"""What the scan's kernels share: reading and writing a head's state and log, which lie in blocks.

`baton.kernels.scan_types` has the layout. A kernel holds a state transposed, as [values, keys].
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.metadata import AttentionMetadata
from baton.kernels.scan_types import L2_NORM_EPS, ScanInputs, ScanShape, ScanWeights

# The parts of a head's channels.
QUERIES, KEYS, VALUES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
LOG_TILE = tl.constexpr(16)  # the entries that one product replays
_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)


class KernelShape(NamedTuple):
    """What the kernels are compiled for. It begins with the fields of `ScanShape`."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    heads_per_key: int
    first_head: int
    is_delta: bool
    decay_dim: int
    min_step: float
    max_step: float
    # Powers of two.
    padded_key_dim: int
    padded_value_dim: int
    padded_decay_dim: int
    padded_width: int
    # The elements from one token to the next.
    query_stride: int
    key_stride: int
    value_stride: int
    decay_stride: int
    beta_stride: int
    gate_stride: int
    has_bias: bool
    element_bytes: int
    channels: int  # of one head
    all_channels: int
    page_bytes: int  # of one head in one block
    block_stride: int  # in bytes
    table_stride: int
    state_blocks: int
    log_tokens: int


class Operands(NamedTuple):
    """The tensors of a scan. Another stands in for each that the rule lacks."""

    raw_queries: tl.tensor
    raw_keys: tl.tensor
    raw_values: tl.tensor
    decay: tl.tensor
    beta: tl.tensor
    gate: tl.tensor
    conv: tl.tensor
    conv_bias: tl.tensor
    a_log: tl.tensor
    dt_bias: tl.tensor
    skip: tl.tensor
    cache: tl.tensor
    tables: tl.tensor
    rows: tl.tensor
    starts: tl.tensor
    lengths: tl.tensor
    borders: tl.tensor
    counts: tl.tensor


class Span(NamedTuple):
    """One span's positions, and the blocks of its states and its log."""

    token_offset: tl.tensor  # a position plus this is its token's index in the batch
    start: tl.tensor
    end: tl.tensor
    state_from: tl.tensor
    state_to: tl.tensor
    source: tl.tensor
    target: tl.tensor
    log: tl.tensor


def kernel_arguments(
    inputs: ScanInputs,
    weights: ScanWeights,
    shape: ScanShape,
    cache: Tensor,
    batch: AttentionMetadata,
) -> tuple[Operands, KernelShape]:
    assert batch.states
    beta = inputs.decay if inputs.beta is None else inputs.beta
    operands = Operands(
        raw_queries=inputs.queries,
        raw_keys=inputs.keys,
        raw_values=inputs.values,
        decay=inputs.decay,
        beta=beta,
        gate=inputs.gate,
        conv=weights.conv,
        conv_bias=weights.conv if weights.conv_bias is None else weights.conv_bias,
        a_log=weights.a_log,
        dt_bias=weights.dt_bias,
        skip=weights.a_log if weights.skip is None else weights.skip,
        cache=cache,
        tables=batch.block_tables,
        rows=batch.rows,
        starts=batch.query_start_loc,
        lengths=batch.seq_lens,
        borders=batch.states.borders,
        counts=batch.counts,
    )
    padded_key_dim = max(triton.next_power_of_2(shape.key_dim), 16)
    return operands, KernelShape(
        *shape,
        padded_key_dim=padded_key_dim,
        padded_value_dim=max(triton.next_power_of_2(shape.value_dim), 16),
        padded_decay_dim=padded_key_dim if shape.decay_dim > 1 else 1,
        padded_width=triton.next_power_of_2(shape.conv_width),
        query_stride=inputs.queries.stride(0),
        key_stride=inputs.keys.stride(0),
        value_stride=inputs.values.stride(0),
        decay_stride=inputs.decay.stride(0),
        beta_stride=beta.stride(0),
        gate_stride=inputs.gate.stride(0),
        has_bias=weights.conv_bias is not None,
        element_bytes=inputs.values.itemsize,
        channels=shape.channels,
        all_channels=weights.conv.shape[1],
        page_bytes=cache.stride(1),
        block_stride=cache.stride(0),
        table_stride=batch.block_tables.stride(0),
        state_blocks=batch.states.state_blocks,
        log_tokens=batch.states.log_tokens,
    )


@triton.jit
def load_span(ops: Operands, index: tl.tensor, S: tl.constexpr) -> Span:
    first, stop = tl.load(ops.starts + index), tl.load(ops.starts + index + 1)
    end = tl.load(ops.lengths + index)
    table = ops.tables + tl.load(ops.rows + index).to(tl.int64) * S.table_stride
    state_from, state_to = tl.load(ops.borders + 2 * index), tl.load(ops.borders + 2 * index + 1)
    target, log = table + S.state_blocks, table + 2 * S.state_blocks
    return Span(stop - end, end - (stop - first), end, state_from, state_to, table, target, log)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """Multiplies in b's dtype."""
    return tl.dot(a.to(b.dtype), b, acc, input_precision="ieee")


@triton.jit
def as_row(x: tl.tensor) -> tl.tensor:
    """Broadcasts against a state. With `x[None, :]`, Triton moves the state into x's layout."""
    return tl.trans(x[:, None])


# A head's channels.


@triton.constexpr_function
def part_size(part: int, S: KernelShape) -> int:
    return S.value_dim if part == VALUES.value else S.key_dim


@triton.constexpr_function
def padded_size(part: int, S: KernelShape) -> int:
    return S.padded_value_dim if part == VALUES.value else S.padded_key_dim


@triton.jit
def key_head_of(head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return (head + S.first_head) // S.heads_per_key


@triton.jit
def first_channel(head: tl.tensor, PART: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Returns where a head's part begins among all queries, keys and values."""
    own = head * S.value_dim if PART == VALUES else key_head_of(head, S) * S.key_dim
    return PART * S.key_heads * S.key_dim + own


@triton.jit
def load_input(
    ops: Operands,
    span: Span,
    head: tl.tensor,
    position: tl.tensor,
    is_real: tl.tensor,
    d: tl.tensor,
    PART: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Loads the convolution's inputs at positions in the span, and 0 before it."""
    token = (span.token_offset + position).to(tl.int64)
    if PART == QUERIES:
        at = ops.raw_queries + token * S.query_stride + key_head_of(head, S) * S.key_dim
    elif PART == KEYS:
        at = ops.raw_keys + token * S.key_stride + key_head_of(head, S) * S.key_dim
    else:
        at = ops.raw_values + token * S.value_stride + head * S.value_dim
    return tl.load(at + d, is_real & (position >= span.start) & (d < part_size(PART, S)), 0.0)


@triton.jit
def activate(
    x: tl.tensor, ops: Operands, head: tl.tensor, d: tl.tensor, PART: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Turns a convolution's sums into q, k or v. `d` is along the last axis."""
    if S.has_bias:
        bias = ops.conv_bias + first_channel(head, PART, S) + d
        x += tl.load(bias, d < part_size(PART, S), 0.0).to(tl.float32)
    x *= tl.sigmoid(x)
    if S.is_delta and PART != VALUES:
        scale = tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_NORM_EPS)
        x *= scale * S.key_dim**-0.5 if PART == QUERIES else scale
    return x


@triton.jit
def load_decay(
    ops: Operands,
    head: tl.tensor,
    token: tl.tensor,
    is_real: tl.tensor,
    d: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the steps and the logs of the decays. Both are 0 for padding."""
    at, mask = head * S.decay_dim + d, is_real & (d < S.decay_dim)
    x = tl.load(ops.decay + token.to(tl.int64) * S.decay_stride + at, mask, 0.0).to(tl.float32)
    x += tl.load(ops.dt_bias + at, d < S.decay_dim, 0.0)
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3)))  # 1 + small would lose its digits
    step = tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
    step = tl.where(mask, tl.minimum(tl.maximum(step, S.min_step), S.max_step), 0.0)
    return step, -tl.exp(tl.load(ops.a_log + head)) * step


@triton.jit
def load_beta(
    ops: Operands, head: tl.tensor, token: tl.tensor, is_real: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    at = ops.beta + token.to(tl.int64) * S.beta_stride + head
    return tl.sigmoid(tl.load(at, is_real, 0.0).to(tl.float32))


# Arrays in blocks. Each function takes rows and columns that broadcast against each other.


@triton.constexpr_function
def _pages_of_a_row(first_byte: int, row_bytes: int, page_bytes: int) -> int:
    latest_start = page_bytes - math.gcd(first_byte, row_bytes, page_bytes)
    return (latest_start + row_bytes - 1) // page_bytes + 1


@triton.jit
def _addresses(
    cache: tl.tensor,  # the pool, as the array's dtype
    table: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    is_real: tl.tensor,
    column: tl.tensor,
    FIRST_BYTE: tl.constexpr,
    COLUMNS: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Returns pointers into an array of one head. It looks up blocks by row, not by element."""
    SIZE: tl.constexpr = cache.dtype.element_ty.primitive_bitwidth // 8
    PAGE: tl.constexpr = S.page_bytes // SIZE
    STRIDE: tl.constexpr = S.block_stride // SIZE
    PAGES: tl.constexpr = _pages_of_a_row(FIRST_BYTE, COLUMNS * SIZE, S.page_bytes)
    first = FIRST_BYTE // SIZE + row * COLUMNS
    offset = first - first // PAGE * PAGE  # after %, Triton would not know that it is aligned
    pages = table + first // PAGE
    base = tl.load(pages, is_real, 0).to(tl.int64) * STRIDE
    for i in tl.static_range(1, PAGES):
        block = tl.load(pages + i, is_real & (offset + COLUMNS > i * PAGE), 0)
        base = tl.where(offset + column >= i * PAGE, block.to(tl.int64) * STRIDE - i * PAGE, base)
    at = base + (offset + column)
    if PAGES > 1:  # Triton cannot tell that a row changes blocks only at multiples of 16 bytes
        RUN: tl.constexpr = 16 // SIZE
        if len(at.shape) == 1:
            at = tl.max_contiguous(tl.multiple_of(at, RUN), RUN)
        elif column.shape[-1] > 1:
            at = tl.max_contiguous(tl.multiple_of(at, [1, RUN]), [1, RUN])
        else:
            at = tl.max_contiguous(tl.multiple_of(at, [RUN, 1]), [RUN, 1])
    return cache + head * PAGE + at


@triton.jit
def _as_float32(ops: Operands) -> tl.tensor:
    return ops.cache.to(tl.pointer_type(tl.float32))


@triton.jit
def _as_elements(ops: Operands) -> tl.tensor:
    return ops.cache.to(tl.pointer_type(ops.raw_values.dtype.element_ty))


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Bypasses this multiprocessor's cache, which may be stale before `pdl_wait`."""
    return tl.load(pointers, mask, 0.0, cache_modifier=".cg")


@triton.jit
def _matrix(
    ops: Operands,
    table: tl.tensor,
    head: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    at = _addresses(_as_float32(ops), table, head, key, key < S.key_dim, value, 0, S.value_dim, S)
    return at, (key < S.key_dim) & (value < S.value_dim)


@triton.jit
def _raw(
    ops: Operands,
    table: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    is_real: tl.tensor,
    d: tl.tensor,
    PART: tl.constexpr,
    IN_LOG: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns pointers to a part of the convolution's inputs, in a log or else in a state."""
    FIRST: tl.constexpr = 0 if IN_LOG else 4 * S.key_dim * S.value_dim
    column = PART * S.key_dim + d
    at = _addresses(_as_elements(ops), table, head, row, is_real, column, FIRST, S.channels, S)
    return at, is_real & (d < part_size(PART, S))


@triton.jit
def _logged(
    ops: Operands,
    span: Span,
    head: tl.tensor,
    position: tl.tensor,
    is_real: tl.tensor,
    d: tl.tensor,
    PART: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns pointers to the log's keys, or for VALUES to its updates."""
    FIRST: tl.constexpr = S.log_tokens * (S.channels + (PART - KEYS) * S.key_dim) * S.element_bytes
    SIZE: tl.constexpr = part_size(PART, S)
    slot = position % S.log_tokens
    at = _addresses(_as_elements(ops), span.log, head, slot, is_real, d, FIRST, SIZE, S)
    return at, is_real & (d < SIZE)


@triton.jit
def _logged_decays(
    ops: Operands,
    span: Span,
    head: tl.tensor,
    position: tl.tensor,
    is_real: tl.tensor,
    d: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    FIRST: tl.constexpr = S.log_tokens * (S.channels + S.key_dim + S.value_dim) * S.element_bytes
    slot = position % S.log_tokens
    at = _addresses(_as_float32(ops), span.log, head, slot, is_real, d, FIRST, S.decay_dim, S)
    return at, is_real & (d < S.decay_dim)


@triton.jit
def load_past(
    ops: Operands,
    span: Span,
    head: tl.tensor,
    position: tl.tensor,
    is_real: tl.tensor,
    d: tl.tensor,
    PART: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Loads the convolution's inputs at positions before the span, and 0 in it."""
    in_log = is_real & (position >= span.state_from) & (position < span.start)
    at, mask = _raw(ops, span.log, head, position % S.log_tokens, in_log, d, PART, True, S)
    logged = _load(at, mask)
    in_state = is_real & (position >= 0) & (position < span.state_from)
    row = position - span.state_from + S.conv_width - 1
    at, mask = _raw(ops, span.source, head, row, in_state, d, PART, False, S)
    return tl.where(in_log, logged, _load(at, mask))


@triton.jit
def store_matrix(
    state: tl.tensor, ops: Operands, span: Span, head: tl.tensor, value: tl.tensor, S: tl.constexpr
) -> None:
    at, mask = _matrix(
        ops, span.target, head, tl.arange(0, S.padded_key_dim)[None, :], value[:, None], S
    )
    tl.store(at, state, mask)


@triton.jit
def load_matrix(
    ops: Operands, span: Span, head: tl.tensor, key: tl.tensor, value: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Returns some of the source's matrix, which is zeros at a sequence's start."""
    source, in_matrix = _matrix(ops, span.source, head, key, value, S)
    return _load(source, in_matrix & (tl.broadcast_to(span.state_from, key.shape) > 0))


@triton.jit
def load_log(
    ops: Operands,
    span: Span,
    head: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    value: tl.tensor,
    ENTRIES: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Loads the log's entries before `stop`, latest first, with zeros for those before `first`.

    Returns keys [entries, keys], updates [values, entries], the log of the decay from each entry to
    `stop`, and that of all entries as a row.
    """
    key, position = tl.arange(0, S.padded_key_dim)[None, :], stop - 1 - tl.arange(0, ENTRIES)
    row, column = position[:, None], position[None, :]
    at, mask = _logged(ops, span, head, row, row >= first, key, KEYS, S)
    keys = _load(at, mask)
    at, mask = _logged(ops, span, head, column, column >= first, value[:, None], VALUES, S)
    updates = _load(at, mask)
    if S.decay_dim == 1:  # Triton cannot compile a cumulative sum of one column
        at, mask = _logged_decays(ops, span, head, column, column >= first, 0 * column, S)
        log_decays = _load(at, mask)
        later = tl.sum(tl.where(column > row, log_decays, 0.0), 1, keep_dims=True)
        total = tl.sum(log_decays)
    else:
        at, mask = _logged_decays(ops, span, head, row, row >= first, key, S)
        log_decays = _load(at, mask)
        later = tl.cumsum(log_decays, 0) - log_decays
        total = as_row(tl.sum(log_decays, 0))
    return keys, updates, later, total


@triton.jit
def restore_matrix(
    ops: Operands, span: Span, head: tl.tensor, value: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Returns some rows of the state at the span's start, and writes a target before that."""
    state = load_matrix(ops, span, head, tl.arange(0, S.padded_key_dim)[None, :], value[:, None], S)
    first = span.state_from
    while first < span.start:
        limit = tl.where(first < span.state_to, tl.minimum(span.state_to, span.start), span.start)
        stop = tl.minimum(first + LOG_TILE, limit)
        keys, updates, later, total = load_log(ops, span, head, first, stop, value, LOG_TILE, S)
        state = dot(updates, (keys * tl.exp(later)).to(keys.dtype), state * tl.exp(total))
        if stop == span.state_to:
            store_matrix(state, ops, span, head, value, S)
        first = stop
    return state


@triton.jit
def store_window(ops: Operands, span: Span, head: tl.tensor, S: tl.constexpr) -> None:
    """Writes the target's last inputs, if there is a target.

    It comes after the reads of the source's inputs, and before the writes to the log. A block is
    longer than the window, so all of these inputs are in the span or in the log.
    """
    tl.debug_barrier()
    if span.state_to > span.state_from:
        row = tl.arange(0, S.padded_width)[:, None]
        position, is_real = span.state_to - (S.conv_width - 1) + row, row < S.conv_width - 1
        slot, in_log = position % S.log_tokens, is_real & (position < span.start)
        for part in tl.static_range(3):
            d = tl.arange(0, padded_size(part, S))[None, :]
            at, mask = _raw(ops, span.log, head, slot, in_log, d, part, True, S)
            new = load_input(ops, span, head, position, is_real, d, part, S)
            window = tl.where(in_log, _load(at, mask), new)
            at, mask = _raw(ops, span.target, head, row, is_real, d, part, False, S)
            tl.store(at, window, mask)
        tl.debug_barrier()


@triton.jit
def log_input(
    x: tl.tensor,
    ops: Operands,
    span: Span,
    head: tl.tensor,
    position: tl.tensor,
    is_real: tl.tensor,
    d: tl.tensor,
    PART: tl.constexpr,
    S: tl.constexpr,
) -> None:
    at, mask = _raw(ops, span.log, head, position % S.log_tokens, is_real, d, PART, True, S)
    tl.store(at, x, mask)


@triton.jit
def log_update(
    keys: tl.tensor,
    updates: tl.tensor,
    log_decays: tl.tensor,
    ops: Operands,
    span: Span,
    head: tl.tensor,
    position: tl.tensor,
    is_real: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Logs what these positions do to the state. The last axis of each is a head's dimension."""
    key, value = tl.arange(0, S.padded_key_dim), tl.arange(0, S.padded_value_dim)
    at, mask = _logged(ops, span, head, position, is_real, key, KEYS, S)
    tl.store(at, keys, mask)
    at, mask = _logged(ops, span, head, position, is_real, value, VALUES, S)
    tl.store(at, updates, mask)
    d = tl.arange(0, S.padded_decay_dim)
    at, mask = _logged_decays(ops, span, head, position, is_real, d, S)
    tl.store(at, log_decays, mask)
