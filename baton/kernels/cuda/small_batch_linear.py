"""The Triton kernel of `linear` and `gated_linear` for a few tokens, which only streams weights.

Unlike cuBLAS, it takes part in programmatic dependent launch: a program starts to fetch its weights
while the kernel before it still runs. It also applies a gate's activation to its own results.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.activation import apply_gate
from baton.kernels.cuda.pdl import IS_HOPPER, USE_PDL, pdl_wait, prefetch
from baton.kernels.layer_options import GateActivation

# With more tokens, cuBLAS is faster. A wide gated layer has enough rows for larger tiles.
MAX_TOKENS, MAX_GATED_TOKENS = 64, 128
_MULTIPROCESSORS = 132
_WIDE_ROWS = 64 * _MULTIPROCESSORS
_PADDED_TOKENS = 1, 16, 64, 128  # 32 would miss the faster instructions, which take 64 rows
_LINE = tl.constexpr(64)  # the elements in a cache line


class _TileConfig(NamedTuple):
    """The part of the weight that one program reads, and the launch options."""

    rows: int
    depth: int  # the inputs in one iteration
    warps: int
    stages: int
    prefetched: int  # the inputs of each row that are fetched before the wait


def _tile_config(tokens: int, rows: int, inputs: int, gated: bool) -> _TileConfig:
    """These gave the fastest decode steps of Llama, Qwen3, Gemma 3 and gpt-oss shapes on an H200.

    `scripts/tune_kernels.py small` finds candidates. Time a whole step with each, since tiles that
    were nearly as fast alone made it a fifth slower.
    """
    if tokens == 1:
        return _one_token_tile(rows, inputs, gated)
    if tokens > 64:
        return _TileConfig(128, 64, 4, 3, 256)
    if rows > _WIDE_ROWS:
        if tokens > 16:
            return _TileConfig(128, 64, 4, 4, 256)
        return _TileConfig(16, 512, 2, 3, 512) if gated else _TileConfig(32, 256, 4, 3, 512)
    # Few programs each take over half of the shared memory, so that no two share a multiprocessor.
    if rows > 32 * _MULTIPROCESSORS:
        return _TileConfig(64, 128, 4, 5, 512) if tokens > 16 else _TileConfig(64, 256, 4, 4, 512)
    if rows > 16 * _MULTIPROCESSORS:
        return _TileConfig(32, 256, 4, 4 if tokens > 16 else 6, 512)
    return _TileConfig(16, 256, 4, 4, 512) if tokens > 16 else _TileConfig(16, 512, 2, 3, 512)


def _one_token_tile(rows: int, inputs: int, gated: bool) -> _TileConfig:
    """A tile of one or two warps is up to twice as slow if its last iteration needs a mask."""
    if inputs > rows:
        if inputs % 2048 or gated:
            return _TileConfig(2, 2048, 4, 1, 1024)
        return _TileConfig(1, 2048, 2, 1, 1024)
    if inputs % 4096 and inputs != 1024:
        return _TileConfig(8, 512, 4, 1, 1024)
    if inputs == 4096 and rows <= _WIDE_ROWS and not gated:
        return _TileConfig(1, 1024, 1, 1, 1024)
    return _TileConfig(4, 1024, 2, 1, 512 if gated else 1024)


@triton.jit(do_not_specialize=["tokens"])
def _small_batch_linear(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,  # with one, the weight has 2 * outputs rows, which are taken in pairs
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCHED: tl.constexpr,
) -> None:
    PAIR: tl.constexpr = 1 if ACTIVATION is None else 2
    index, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, :]
    row = tl.minimum(index // PAIR, outputs - 1) + index % PAIR * outputs
    rows, token = weight + row[:, None].to(tl.int64) * INPUTS, tl.arange(0, TOKENS)[:, None]
    if PREFETCHED:
        prefetch(rows + tl.minimum(tl.arange(0, PREFETCHED // _LINE) * _LINE, INPUTS - 1)[None, :])
    pdl_wait()

    # One token is multiplied element by element, since tensor cores need a detour by shared memory.
    acc = tl.zeros([ROWS, DEPTH] if TOKENS == 1 else [TOKENS, ROWS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        mask = k < (INPUTS - first if INPUTS % DEPTH else DEPTH)
        weight_tile = tl.load(rows + first + k, mask, 0.0, eviction_policy="evict_first")
        x_tile = tl.load(x + token * INPUTS + first + k, (token < tokens) & mask, 0.0)
        if TOKENS == 1:
            acc += weight_tile.to(tl.float32) * x_tile.to(tl.float32)
        else:
            acc = tl.dot(x_tile, tl.trans(weight_tile), acc)
    result = tl.sum(acc, 1)[None, :] if TOKENS == 1 else acc

    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        gate, up = result.reshape(TOKENS, ROWS // 2, 2).split()
        result = apply_gate(gate, up, ACTIVATION)
    at = tl.program_id(0) * (ROWS // PAIR) + tl.arange(0, ROWS // PAIR)[None, :]
    tl.store(out + token * outputs + at, result, (token < tokens) & (at < outputs))


def is_faster(x: Tensor, weight: Tensor, gated: bool = False) -> bool:
    """Returns whether this kernel supports the operands, and beats cuBLAS on them."""
    return (
        IS_HOPPER
        and len(x) <= (MAX_GATED_TOKENS if gated and len(weight) > _WIDE_ROWS else MAX_TOKENS)
        and x.element_size() == 2
        and x.is_contiguous()
        and weight.is_contiguous()
    )


def small_batch_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    activation: GateActivation | None = None,
    **overrides: int,
) -> Tensor:
    """Computes `linear`, or `gated_linear` with an `activation`. `overrides` changes the tiles."""
    gated = activation is not None
    (tokens, inputs), outputs = x.shape, len(weight) // (1 + gated)
    padded_tokens = next(size for size in _PADDED_TOKENS if size >= tokens)
    config = _tile_config(padded_tokens, len(weight), inputs, gated)._replace(**overrides)
    out = x.new_empty(tokens, outputs) if out is None else out
    _small_batch_linear[triton.cdiv(len(weight), config.rows),](
        out,
        x,
        weight,
        bias,
        tokens,
        outputs,
        inputs,
        activation,
        padded_tokens,
        config.rows,
        min(config.depth, max(triton.next_power_of_2(inputs), 16)),
        config.prefetched,
        num_warps=config.warps,
        num_stages=config.stages,
        launch_pdl=USE_PDL,
    )
    return out
