"""Sends each span of a batch to the scan kernel that is fastest for it, and applies the norm."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.cuda.scan_decode import scan_short_spans
from baton.kernels.cuda.scan_prefill import scan_chunks
from baton.kernels.cuda.scan_state import kernel_arguments
from baton.kernels.cuda.span_dispatch import has_chunks, run_spans
from baton.kernels.metadata import AttentionMetadata
from baton.kernels.scan_types import GatedNorm, ScanInputs, ScanShape, ScanWeights

_NORM_ELEMENTS = 2048  # of a program, unless a group has more


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    USES_SIGMOID: tl.constexpr,
    SKIPS_SHORT_SPANS: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    first = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]) * SIZE
    mask = (first < WIDTH) & (d < SIZE)
    if SKIPS_SHORT_SPANS:
        mask &= tl.broadcast_to(token, first.shape) >= tl.load(starts + tl.load(counts))
    scale = tl.load(weight + first % WEIGHTS + d, mask, 0.0).to(tl.float32)
    pdl_wait()
    at = x + token * WIDTH + first + d
    y = tl.load(at, mask, 0.0).to(tl.float32)
    z = tl.load(gate + token * GATE_STRIDE + first + d, mask, 0.0).to(tl.float32)
    gated = y * (tl.sigmoid(z) if USES_SIGMOID else z * tl.sigmoid(z))
    if GATES_FIRST:
        y = gated
    tl.store(at, gated * tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / SIZE + EPS) * scale, mask)


def _apply_norm(
    x: Tensor, gate: Tensor, norm: GatedNorm, batch: AttentionMetadata, skips_short_spans: bool
) -> None:
    (tokens, width), padded = x.shape, triton.next_power_of_2(norm.size)
    groups = max(_NORM_ELEMENTS // padded, 1)
    _gated_norm[tokens, triton.cdiv(width, groups * norm.size)](
        *(x, gate, norm.weight, batch.query_start_loc, batch.counts),
        *(gate.stride(0), width, len(norm.weight), *norm[1:], skips_short_spans, groups, padded),
        num_warps=min(groups * padded // 512, 16),
        launch_pdl=USE_PDL,
    )


def scan(
    inputs: ScanInputs,
    weights: ScanWeights,
    shape: ScanShape,
    cache: Tensor,
    batch: AttentionMetadata,
    norm: GatedNorm | None = None,
    **overrides: int,
) -> Tensor:
    """Implements `baton.kernels.scan.scan`. `overrides` are for a batch with one kind of span."""
    out = inputs.values.new_empty(inputs.values.shape)
    operands, compiled = kernel_arguments(inputs, weights, shape, cache, batch)
    is_by_head = bool(norm and not norm.gates_first and len(norm.weight) == shape.value_dim)
    fused_norm = norm if is_by_head else None
    run_spans(
        out,
        batch,
        lambda: scan_short_spans(out, operands, compiled, batch, fused_norm, **overrides),
        lambda: scan_chunks(out, operands, compiled, batch, **overrides),
    )
    if norm and (not is_by_head or has_chunks(out, batch)):
        _apply_norm(out, inputs.gate, norm, batch, is_by_head)
    return out
