"""The Triton kernel of `baton.kernels.logits`."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.pdl import USE_PDL, pdl_wait

_TILE = 2048


@triton.jit
def _scale_logits(
    logits: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    logits += tl.program_id(0).to(tl.int64) * SIZE + column
    pdl_wait()
    x = tl.load(logits, column < SIZE, 0.0).to(tl.float32) * SCALE
    if SOFTCAP is not None:
        capped = SOFTCAP * (2 * tl.sigmoid(x * (2 / SOFTCAP)) - 1)
        x = tl.where(tl.abs(x) < float("inf"), capped, float("nan"))
    tl.store(logits, x, column < SIZE)


def scale_logits(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    tokens, size = logits.shape
    _scale_logits[tokens, triton.cdiv(size, _TILE)](
        logits, scale, softcap, size, _TILE, launch_pdl=USE_PDL
    )
    return logits
