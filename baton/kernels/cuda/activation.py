"""The Triton kernel of `baton.kernels.activation`."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.pdl import USE_PDL, pdl_wait

_TILE = 1024


@triton.jit
def _silu_mul(out: tl.tensor, gate_up: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    pdl_wait()
    tiles = tl.cdiv(SIZE, TILE)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    mask = column < SIZE
    gate = tl.load(gate_up + token * 2 * SIZE + column, mask).to(tl.float32)
    up = tl.load(gate_up + token * 2 * SIZE + SIZE + column, mask).to(tl.float32)
    tl.store(out + token * SIZE + column, gate * tl.sigmoid(gate) * up, mask)


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens, size = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, size)
    _silu_mul[tokens * triton.cdiv(size, _TILE),](out, gate_up, size, _TILE, launch_pdl=USE_PDL)
    return out
