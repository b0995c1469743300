"""Scaled e4m3: a product's inputs, and an fp8 pool as `baton.kernels.kv_layout` lays it out."""

import triton
import triton.language as tl

from baton.kernels import kv_layout

FP8_MAX = tl.constexpr(kv_layout.FP8_MAX)
_LEAST_SCALE = tl.constexpr(2.0**-100)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Two pairs of e4m3 become their first halves and their second halves, in float16.
_UNZIP = tl.constexpr("""{
    .reg .b32 sorted;
    .reg .b16 firsts, seconds;
    prmt.b32 sorted, $2, 0, 0x3120;
    mov.b32 {firsts, seconds}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, firsts;
    cvt.rn.f16x2.e4m3x2 $1, seconds;
}""")


@triton.jit
def scale_of(largest: tl.tensor) -> tl.tensor:
    """Cut to a bfloat16. What then exceeds FP8_MAX is near enough to round to it."""
    bits = tl.maximum(largest, _LEAST_SCALE).to(tl.int32, bitcast=True)
    return (bits >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _rounded(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The nearest e4m3, as a float32. A cast would do, but the interpreter's rounds wrongly."""
    size = tl.abs(x) * tl.div_rn(tl.full(scale.shape, FP8_MAX, tl.float32), scale)
    power = (size.to(tl.int32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True)
    large = tl.maximum(power, 2.0**-6) * 2.0**20  # adding it leaves three bits after the first
    size = (size + large) - large
    return tl.where(x < 0, -size, size)


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    if _IS_INTERPRETED:
        x = _rounded(x, tl.full(x.shape, FP8_MAX, tl.float32))
    return x.to(tl.float8e4nv)


@triton.jit
def store(at: tl.tensor, x: tl.tensor, scale: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Returns what the bytes stand for."""
    x = _rounded(x, scale)
    tl.store(at, x.to(tl.float8e4nv).to(tl.uint8, bitcast=True), inside)
    return x * (scale / FP8_MAX)


@triton.jit
def store_token(out: tl.tensor, scales: tl.tensor, x: tl.tensor, SIZE: tl.constexpr) -> None:
    """The program's token, under the power of two that brings its largest between 224 and 448."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, x.shape[0])
    bound = tl.maximum(tl.max(tl.abs(x)) * (2 / FP8_MAX), 2.0**-100)
    scale = (bound.to(tl.int32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True)
    tl.store(scales + token, scale)
    tl.store(out + token * SIZE + column, to_e4m3(x * (1 / scale)), column < SIZE)


@triton.jit
def load_scales(scales: tl.tensor, offset: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Those of each token's key and value, which share a word."""
    both = tl.load(scales.to(tl.pointer_type(tl.int32)) + offset)
    low, high = both << 16, both >> 16 << 16
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def load_pairs(
    at: tl.tensor, inside: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second e4m3 of each int16, unscaled."""
    pairs = tl.load(at, inside, 0)
    if _IS_INTERPRETED:
        first = pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True)
        second = (pairs >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True)
    else:
        first, second = tl.inline_asm_elementwise(
            _UNZIP, "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2
        )
    return first.to(dtype), second.to(dtype)


@triton.jit
def evens_and_odds(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    evens, odds = tl.split(tl.reshape(x, x.shape[0], x.shape[1] // 2, 2))
    return evens, odds
