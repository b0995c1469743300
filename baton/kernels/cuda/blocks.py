"""The scatter kernel of `baton.kernels.blocks`."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    at = tl.program_id(1) * TILE + tl.arange(0, TILE)
    source += tl.load(sources + tl.program_id(0)).to(tl.int64) * WORDS
    target += tl.load(targets + tl.program_id(0)).to(tl.int64) * WORDS
    tl.store(target + at, tl.load(source + at, at < WORDS), at < WORDS)


def copy_blocks(source: Tensor, target: Tensor, sources: Tensor, targets: Tensor) -> None:
    source, target = source.view(torch.int32), target.view(torch.int32)
    words = source.shape[1]
    tile = min(4096, triton.next_power_of_2(words))
    _copy[len(sources), triton.cdiv(words, tile)](source, target, sources, targets, words, tile)
