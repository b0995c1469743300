"""The Triton kernels of `baton.kernels.activation`."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.layer_options import SILU, GateActivation

_TILE = 1024


@triton.jit
def apply_gate(gate: tl.tensor, up: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """Computes the `GateActivation` A in float32. NaN passes through the clamps."""
    if A.limit != 0:
        gate = tl.where(gate > A.limit, A.limit, gate)
        up = tl.where(up > A.limit, A.limit, tl.where(up < -A.limit, -A.limit, up))
    if A.up_offset != 0:
        up += A.up_offset
    argument = gate
    if A.beta != 0:
        argument *= A.alpha + A.beta * gate * gate
    elif A.alpha != 1:
        argument *= A.alpha
    return gate * tl.sigmoid(argument) * up


@triton.jit
def _act_and_mul(
    out: tl.tensor, gate_up: tl.tensor, A: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    pdl_wait()
    tiles = tl.cdiv(SIZE, TILE)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    mask = column < SIZE
    gate = tl.load(gate_up + token * 2 * SIZE + column, mask).to(tl.float32)
    up = tl.load(gate_up + token * 2 * SIZE + SIZE + column, mask).to(tl.float32)
    tl.store(out + token * SIZE + column, apply_gate(gate, up, A), mask)


def act_and_mul(gate_up: Tensor, activation: GateActivation = SILU) -> Tensor:
    tokens, size = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, size)
    _act_and_mul[tokens * triton.cdiv(size, _TILE),](
        out, gate_up, activation, size, _TILE, launch_pdl=USE_PDL
    )
    return out


@triton.jit
def _squared_relu(x: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    pdl_wait()
    tiles = tl.cdiv(SIZE, TILE)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    x += (tl.program_id(0) // tiles).to(tl.int64) * SIZE + column
    value = tl.load(x, column < SIZE).to(tl.float32)
    tl.store(x, tl.where(value < 0, 0.0, value * value), column < SIZE)  # NaN passes through


def squared_relu(x: Tensor) -> Tensor:
    assert x.is_contiguous()
    tokens, size = x.shape
    _squared_relu[tokens * triton.cdiv(size, _TILE),](x, size, _TILE, launch_pdl=USE_PDL)
    return x


@triton.jit
def _mul_sigmoid(
    x: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    HAS_ONE_GATE: tl.constexpr,  # for each token
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    tiles = tl.cdiv(SIZE, TILE)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    mask = column < SIZE
    gate += token * gate_stride
    logit = tl.load(gate) if HAS_ONE_GATE else tl.load(gate + column, mask)
    x += token * SIZE + column
    tl.store(x, tl.load(x, mask).to(tl.float32) * tl.sigmoid(logit.to(tl.float32)), mask)


def mul_sigmoid(x: Tensor, gate: Tensor) -> Tensor:
    assert x.is_contiguous()
    tokens, size = x.shape
    _mul_sigmoid[tokens * triton.cdiv(size, _TILE),](
        x, gate, gate.stride(0), gate.shape[1] == 1, size, _TILE, launch_pdl=USE_PDL
    )
    return x
