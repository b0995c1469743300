"""The scan of a recurrent layer over a batch's spans, and the gated norm that follows it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from baton import _native
from baton.kernels.buffers import buffer, optional_buffer
from baton.kernels.metadata import AttentionMetadata
from baton.kernels.reference import upcast, uses_reference
from baton.kernels.scan_types import L2_NORM_EPS, GatedNorm, ScanInputs, ScanShape, ScanWeights


def scan(
    inputs: ScanInputs,
    weights: ScanWeights,
    shape: ScanShape,
    cache: Tensor,
    batch: AttentionMetadata,
    norm: GatedNorm | None = None,
) -> Tensor:
    """Continues each span's state, as `StateMetadata` says. Returns [tokens, heads * value_dim].

    `cache` is the layer's part of the pool. `baton.kernels.scan_types` has the formulas.
    """
    if uses_reference():
        out = scan_reference(inputs, weights, shape, cache, batch)
        return gated_norm_reference(out, inputs.gate, norm) if norm else out
    if cache.is_cuda:
        from baton.kernels.cuda import scan

        return scan.scan(inputs, weights, shape, cache, batch, norm)
    assert batch.states
    out = inputs.values.new_empty(inputs.values.shape)
    _native.scan(
        buffer(out),
        buffer(inputs.queries),
        buffer(inputs.keys),
        buffer(inputs.values),
        buffer(inputs.decay),
        optional_buffer(inputs.beta),
        buffer(weights.conv),
        optional_buffer(weights.conv_bias),
        buffer(weights.a_log),
        buffer(weights.dt_bias),
        optional_buffer(weights.skip),
        buffer(cache),
        buffer(batch.block_tables),
        buffer(batch.rows),
        buffer(batch.query_start_loc),
        buffer(batch.seq_lens),
        buffer(batch.states.borders),
        *batch.states[1:],
        shape.key_dim,
        shape.heads_per_key,
        shape.first_head,
        shape.min_step,
        shape.max_step,
    )
    if norm:
        _native.gated_norm(buffer(out), buffer(inputs.gate), buffer(norm.weight), *norm[1:])
    return out


def gated_norm_reference(x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    gate = upcast(gate).sigmoid() if norm.uses_sigmoid else functional.silu(upcast(gate))
    y = upcast(x) * gate if norm.gates_first else upcast(x)
    y = torch.rms_norm(y.unflatten(1, (-1, norm.size)), [norm.size], eps=norm.eps)
    y = (y * norm.weight.view(-1, norm.size)).flatten(1)
    return (y if norm.gates_first else y * gate).to(x.dtype)


class _State(NamedTuple):
    matrix: Tensor  # [heads, key_dim, value_dim]
    window: Tensor  # [heads, conv_width - 1, channels]


class _Entries(NamedTuple):
    """What a log keeps of some positions, each [heads, positions, size]."""

    raw: Tensor
    keys: Tensor
    updates: Tensor
    log_decays: Tensor


def scan_reference(
    inputs: ScanInputs,
    weights: ScanWeights,
    shape: ScanShape,
    cache: Tensor,
    batch: AttentionMetadata,
) -> Tensor:
    """Takes one token at a time, as the formulas do."""
    assert batch.states
    borders, state_blocks, log_blocks, log_tokens = batch.states
    dtype, past = inputs.values.dtype, shape.conv_width - 1
    out = inputs.values.new_zeros(len(inputs.values), shape.heads, shape.value_dim)
    all_raw = _by_head(shape, *inputs[:3])
    starts, seq_lens = batch.query_start_loc.tolist(), batch.seq_lens.tolist()
    for span in range(int(batch.counts[1])):
        tokens, end = slice(starts[span], starts[span + 1]), seq_lens[span]
        start = end - (tokens.stop - tokens.start)
        state_from, state_to = borders[2 * span : 2 * span + 2].tolist()
        table = batch.block_tables[batch.rows[span], : 2 * state_blocks + log_blocks]
        source, target, log_table = table.split([state_blocks, state_blocks, log_blocks])
        state_bytes, log_bytes = _read(cache, source), _read(cache, log_table)
        if not state_from:
            state_bytes.zero_()
        state, log = _state(state_bytes, shape, dtype), _log(log_bytes, shape, dtype, log_tokens)
        slots = torch.arange(state_from, start, device=cache.device) % log_tokens
        logged = _Entries(*(each[:, slots] for each in log))

        raw = torch.cat([state.window, logged.raw, all_raw[:, tokens]], 1)
        queries, keys, values = _convolve(raw[:, start - state_from :], weights, shape)
        steps = upcast(inputs.decay[tokens]) + weights.dt_bias
        steps = functional.softplus(steps).clamp(shape.min_step, shape.max_step)
        steps = steps.unflatten(1, (shape.heads, -1)).transpose(0, 1)
        log_decays = -weights.a_log.exp()[:, None, None] * steps
        keys = keys.to(dtype)

        matrix = state.matrix.to(values.dtype, copy=True)
        for position in range(state_from, end):
            if (i := position - start) < 0:
                key, update = upcast(logged.keys[:, i]), upcast(logged.updates[:, i])
                matrix *= logged.log_decays[:, i, :, None].exp()
            else:
                matrix *= log_decays[:, i, :, None].exp()
                key, value = upcast(keys[:, i]), values[:, i]
                if inputs.beta is None:
                    update = steps[:, i] * value
                else:
                    beta = upcast(inputs.beta[tokens.start + i]).sigmoid()[:, None]
                    update = beta * (value - (key[:, None] @ matrix)[:, 0])
                update = upcast(update.to(dtype))
            matrix += key[:, :, None] * update[:, None]
            if i >= 0:
                output = (queries[:, i, None] @ matrix)[:, 0]
                if weights.skip is not None:
                    output += weights.skip[:, None] * values[:, i]
                out[tokens.start + i] = output
            if position >= max(start, state_to):
                entry = raw[:, past + position - state_from], key, update, log_decays[:, i]
                for stored, each in zip(log, entry, strict=True):
                    stored[:, position % log_tokens] = each
            if position + 1 == state_to:
                state.matrix.copy_(matrix)
                state.window.copy_(raw[:, state_to - state_from :][:, :past])
                _write(cache, target, state_bytes)
        _write(cache, log_table, log_bytes)
    return out.flatten(1)


def _by_head(shape: ScanShape, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Gives each head its q, k and v: [heads, rows, channels]."""
    heads = torch.arange(shape.heads, device=values.device)
    key_heads = (heads + shape.first_head) // shape.heads_per_key
    shared = (x.unflatten(1, (-1, shape.key_dim))[:, key_heads] for x in (queries, keys))
    return torch.cat([*shared, values.unflatten(1, (shape.heads, -1))], 2).transpose(0, 1)


def _convolve(raw: Tensor, weights: ScanWeights, shape: ScanShape) -> tuple[Tensor, ...]:
    """Returns q, k and v for all of `raw` but its first conv_width - 1 positions."""
    key_size = shape.key_heads * shape.key_dim
    ends = [key_size, 2 * key_size]
    taps = upcast(_by_head(shape, *weights.conv.tensor_split(ends, 1)))
    x = (upcast(raw).unfold(1, shape.conv_width, 1) * taps.mT[:, None]).sum(3)
    if weights.conv_bias is not None:
        x += _by_head(shape, *weights.conv_bias[None].tensor_split(ends, 1))
    queries, keys, values = functional.silu(x).tensor_split([shape.key_dim, 2 * shape.key_dim], 2)
    if shape.is_delta:
        queries, keys = (
            each * (each.square().sum(2, keepdim=True) + L2_NORM_EPS).rsqrt()
            for each in (queries, keys)
        )
        queries = queries * shape.key_dim**-0.5
    return queries, keys, values


def _read(cache: Tensor, blocks: Tensor) -> Tensor:
    """Returns a copy of each head's bytes in these blocks: [heads, bytes]."""
    return cache[blocks].transpose(0, 1).flatten(1).contiguous()


def _write(cache: Tensor, blocks: Tensor, data: Tensor) -> None:
    cache[blocks] = data.unflatten(1, (-1, *cache.shape[2:])).transpose(0, 1)


def _views(data: Tensor, *arrays: tuple[int, int, torch.dtype]) -> list[Tensor]:
    """Views each head's bytes as consecutive arrays, given their rows, columns and dtypes."""
    views = []
    for rows, columns, dtype in arrays:
        own, data = data.tensor_split([rows * columns * dtype.itemsize], 1)
        views.append(own.view(dtype).unflatten(1, (rows, columns)))
    return views


def _state(data: Tensor, shape: ScanShape, dtype: torch.dtype) -> _State:
    matrix = shape.key_dim, shape.value_dim, torch.float32
    return _State(*_views(data, matrix, (shape.conv_width - 1, shape.channels, dtype)))


def _log(data: Tensor, shape: ScanShape, dtype: torch.dtype, slots: int) -> _Entries:
    arrays = [(slots, size, dtype) for size in (shape.channels, shape.key_dim, shape.value_dim)]
    return _Entries(*_views(data, *arrays, (slots, shape.decay_dim, torch.float32)))
