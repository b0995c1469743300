"""A scan in steps, with its state and log in a pool, gives what one pass over the sequence does."""

from importlib.util import find_spec

import pytest
import torch
from torch.nn import functional

from baton.kernels import scan as scan_kernels
from baton.kernels.scan_types import ScanShape
from tests.support.scans import (
    REAL_SCANS,
    StatePool,
    StateSpan,
    input_sizes,
    random_weights,
    split_inputs,
)

SHAPES = {
    "delta": ScanShape(2, 2, 16, 24, 4, heads_per_key=2, first_head=1),
    "kda": ScanShape(1, 1, 24, 16, 3, heads_per_key=1, decay_dim=24),
    "mamba": ScanShape(2, 1, 16, 8, 4, 2, is_delta=False, min_step=0.1, max_step=2.0),
}
# Of a token. Where the terms of a head's output cancel, the norm magnifies their rounding.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}


def in_one_pass(projected, weights, norm, shape):
    """Computes one whole sequence in float64, head by head."""
    inputs = split_inputs(shape, projected.cpu().double())
    conv, bias, a_log, dt_bias, skip = (None if x is None else x.cpu().double() for x in weights)
    raw = functional.pad(torch.cat(inputs[:3], 1).T, (shape.conv_width - 1, 0))
    mixed = functional.silu(functional.conv1d(raw, conv.T[:, None], bias, groups=len(raw))).T
    q, k, v = mixed.split(input_sizes(shape)[:3], 1)
    q, k = (x.unflatten(1, (-1, shape.key_dim)) for x in (q, k))
    if shape.is_delta:
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q = q / shape.key_dim**0.5
    steps = functional.softplus(inputs.decay + dt_bias).clamp(shape.min_step, shape.max_step)
    v, steps = (x.unflatten(1, (shape.heads, -1)) for x in (v, steps))
    out = torch.empty_like(v)
    for head in range(shape.heads):
        shared = (head + shape.first_head) // shape.heads_per_key
        state = v.new_zeros(shape.value_dim, shape.key_dim)
        for t in range(len(v)):
            state = state * torch.exp(-a_log[head].exp() * steps[t, head])
            if shape.is_delta:
                update = inputs.beta[t, head].sigmoid() * (v[t, head] - state @ k[t, shared])
            else:
                update = steps[t, head] * v[t, head]
            state = state + torch.outer(update, k[t, shared])
            out[t, head] = state @ q[t, shared] + (0 if skip is None else skip[head] * v[t, head])
    gate = inputs.gate.sigmoid() if norm.uses_sigmoid else functional.silu(inputs.gate)
    before, after = (gate, 1) if norm.gates_first else (1, gate)
    groups = (out.flatten(1) * before).unflatten(1, (-1, norm.size))
    groups = groups / (groups.square().mean(2, keepdim=True) + norm.eps).sqrt()
    return (groups * norm.weight.cpu().view(-1, norm.size)).flatten(1) * after


# Each span is (row, start, end, state_to, wrong): its last `wrong` tokens are rejected drafts.
# Blocks have 8 tokens, so the log has 24.
STEPS = [
    [(0, 0, 1, 0, 0), (1, 0, 11, 8, 0), (2, 0, 83, 72, 0)],
    [(0, 1, 2, 0, 0), (1, 11, 17, 8, 3), (2, 83, 103, 80, 0)],  # a chunk's border is in its log
    [(1, 14, 15, 8, 0), (2, 103, 108, 96, 2), (0, 2, 24, 0, 0)],
    [(0, 24, 26, 24, 0), (2, 106, 107, 104, 0), (1, 15, 40, 40, 0)],  # a full log; an empty one
    [(0, 26, 27, 24, 0), (1, 40, 41, 40, 0), (2, 107, 121, 112, 1)],
    [(1, 41, 42, 40, 0), (2, 120, 121, 120, 0), (0, 27, 45, 24, 0)],
    [(0, 45, 46, 24, 0), (1, 42, 43, 40, 0), (2, 121, 123, 120, 0)],  # a token after a long log
]


@pytest.fixture(autouse=True)
def large_batches(monkeypatch):
    """Makes the GPU's kernels treat three spans as a large batch, so that both of them run."""
    if find_spec("triton"):
        monkeypatch.setattr("baton.kernels.cuda.scan_decode._RESIDENT_PROGRAMS", 1)


def check_steps(scan, shape, device, dtype, rows_per_block=5):
    weights, norm = random_weights(shape, device, dtype)
    pool = StatePool(shape.state_spec(dtype.itemsize), 3, device, 8, rows_per_block)
    size = sum(input_sizes(shape))
    sequences = [torch.randn(length, size).to(device, dtype) for length in (46, 43, 123)]
    expected = [in_one_pass(each, weights, norm, shape) for each in sequences]

    borders = [0, 0, 0]
    for index, step in enumerate(STEPS):
        spans = [StateSpan(row, start, end, borders[row], to) for row, start, end, to, _ in step]
        parts = [sequences[row][start:end].clone() for row, start, end, *_ in step]
        for part, (*_, wrong) in zip(parts, step, strict=True):
            part[len(part) - wrong :] = torch.nan
        # The last step has a mixed graph's form, with padding.
        form = {"short_span_len": 1, "padding": 2} if index == len(STEPS) - 1 else {}
        padding = parts[0].new_zeros(form.get("padding", 0), size)
        inputs = split_inputs(shape, torch.cat([*parts, padding]))
        out = scan(inputs, weights, shape, pool.cache, pool.batch(spans, **form), norm)

        for (row, start, end, state_to, wrong), own in zip(
            step, out.split([*map(len, parts), len(padding)]), strict=False
        ):
            wanted = expected[row][start : end - wrong]
            errors = (own[: len(wanted)].cpu() - wanted).norm(dim=1) / wanted.norm(dim=1)
            assert errors.max() < TOLERANCES[dtype], (index, row)
            if state_to > borders[row]:
                borders[row] = state_to
                pool.read_target(row)


@pytest.mark.parametrize("rule", SHAPES)
def test_steps_continue_a_state_through_chunks_decodes_and_rejected_drafts(backend, rule):
    if backend.is_interpreted and rule != "delta":
        pytest.skip("`make test-hybrids` runs it")
    check_steps(backend.kernel("scan", "scan"), SHAPES[rule], backend.device, backend.dtype)


@pytest.mark.hybrids
@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels are compiled here")
@pytest.mark.parametrize("rule", ["kda", "mamba"])
def test_the_other_rules_in_tritons_interpreter(rule):
    torch.manual_seed(0)
    kernels = pytest.importorskip("baton.kernels.cuda.scan")
    check_steps(kernels.scan, SHAPES[rule], "cpu", torch.float32)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model", REAL_SCANS)
def test_heads_of_real_sizes_in_real_blocks(model, device):
    torch.manual_seed(0)
    shape, rows_per_block = REAL_SCANS[model]
    shape = shape._replace(heads=2 * shape.heads_per_key, key_heads=2)
    check_steps(scan_kernels.scan, shape, device, torch.bfloat16, rows_per_block)
