"""The Triton kernel of `gated_linear`: a persistent GEMM with the gate as its epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels.cuda.activation import apply_gate
from baton.kernels.fp8_types import Fp8Activations, Fp8Weight
from baton.kernels.layer_options import SILU, GateActivation

# In bfloat16, as fast on an H100 as cuBLAS's GEMM alone. It takes 180 KB of shared memory.
_TOKENS, _OUTPUTS, _INPUT_BYTES = 128, 128, 128
_WARPS, _STAGES = 8, 3
_GROUP_M = 16  # tiles of tokens that reuse a tile of weights while it is in L2
_MIN_TOKENS = 769  # with fewer, too many multiprocessors idle in the last round of tiles


@triton.jit(do_not_specialize=["tokens"])
def _gated_linear(
    out: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,  # [2, outputs, inputs]
    x_scales: tl.tensor,  # this and `scales` are None unless the operands are e4m3
    scales: tl.tensor,
    tokens: tl.tensor,
    ACTIVATION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = (OUTPUTS + N - 1) // N  # of tiles
    rows = tl.cdiv(tokens, M)
    for tile in tl.range(tl.program_id(0), rows * COLUMNS, tl.num_programs(0), flatten=True):
        first_row, in_group = tile // (GROUP_M * COLUMNS) * GROUP_M, tile % (GROUP_M * COLUMNS)
        group_rows = tl.minimum(rows - first_row, GROUP_M)
        token, output = (first_row + in_group % group_rows) * M, in_group // group_rows * N
        gate_up = tl.zeros([M, 2 * N], tl.float32)
        for k in range(0, INPUTS, K):
            gate_up = tl.dot(
                x.load([token, k]), weight.load([0, output, k]).reshape(2 * N, K).T, gate_up
            )
        gate, up = gate_up.reshape(M, 2, N).permute(0, 2, 1).split()
        if scales is not None:
            row, column = token + tl.arange(0, M)[:, None], output + tl.arange(0, N)[None, :]
            token_scale = tl.load(x_scales + row, row < tokens)
            gate *= token_scale * tl.load(scales + column, column < OUTPUTS)
            up *= token_scale * tl.load(scales + OUTPUTS + column, column < OUTPUTS)
        out.store([token, output], apply_gate(gate, up, ACTIVATION).to(out.dtype))


def should_fuse(x: Tensor, weight: Tensor) -> bool:
    """Returns whether this kernel supports the operands, and beats a GEMM and `act_and_mul`."""
    return (
        len(x) >= _MIN_TOKENS
        and x.element_size() <= 2
        and len(weight) % 16 == x[0].nbytes % 16 == 0  # rows begin at multiples of 16 bytes
        and torch.cuda.get_device_properties(x.device).major == 9
    )


def gated_linear(x: Tensor, weight: Tensor, activation: GateActivation = SILU) -> Tensor:
    return _launch(x, weight, None, None, activation, x.dtype)


def fp8_gated_linear(
    x: Fp8Activations, weight: Fp8Weight, activation: GateActivation = SILU
) -> Tensor:
    """Computes `gated_linear` for an FP8 weight with one scale per row."""
    return _launch(x.data, weight.data, x.scales, weight.scales, activation, x.dtype)


def _launch(
    x: Tensor,
    weight: Tensor,
    x_scales: Tensor | None,
    scales: Tensor | None,
    activation: GateActivation,
    dtype: torch.dtype,
) -> Tensor:
    (tokens, inputs), outputs = x.shape, len(weight) // 2
    out, depth = x.new_empty(tokens, outputs, dtype=dtype), _INPUT_BYTES // x.element_size()
    programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    _gated_linear[programs,](
        TensorDescriptor.from_tensor(out, [_TOKENS, _OUTPUTS]),
        TensorDescriptor.from_tensor(x, [_TOKENS, depth]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, _OUTPUTS, depth]),
        x_scales,
        scales,
        tokens,
        activation,
        outputs,
        inputs,
        _TOKENS,
        _OUTPUTS,
        depth,
        _GROUP_M,
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    return out
