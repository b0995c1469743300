"""Triton helpers that write and read e4m3, for activations and for the FP8 KV cache."""

import triton
import triton.language as tl

from baton.kernels import fp8_types

FP8_MAX = tl.constexpr(fp8_types.FP8_MAX)
_MIN_SCALE = tl.constexpr(fp8_types.MIN_SCALE)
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
def kv_scale(amax: tl.tensor) -> tl.tensor:
    """Truncates `amax` to bfloat16. What then exceeds FP8_MAX is near enough to round to it."""
    bits = tl.maximum(amax, _MIN_SCALE).to(tl.int32, bitcast=True)
    return (bits >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _round_to_e4m3(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Returns the nearest e4m3 as a float32. A cast would do, but the interpreter's is wrong."""
    magnitude = tl.abs(x) * tl.div_rn(tl.full(scale.shape, FP8_MAX, tl.float32), scale)
    power = (magnitude.to(tl.int32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True)
    large = tl.maximum(power, 2.0**-6) * 2.0**20  # adding it leaves three bits after the first
    magnitude = (magnitude + large) - large
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    if _IS_INTERPRETED:
        x = _round_to_e4m3(x, tl.full(x.shape, FP8_MAX, tl.float32))
    return x.to(tl.float8e4nv)


@triton.jit
def kv_bytes(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Returns the bytes that an FP8 cache holds for `x`."""
    return _round_to_e4m3(x, scale).to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def store_quantized_token(
    out: tl.tensor, scales: tl.tensor, x: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Stores the program's token, scaled by a power of two to an amax between 224 and 448."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, x.shape[0])
    bound = tl.maximum(tl.max(tl.abs(x)) * (2 / FP8_MAX), 2.0**-100)
    scale = (bound.to(tl.int32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True)
    tl.store(scales + token, scale)
    tl.store(out + token * SIZE + column, to_e4m3(x * (1 / scale)), column < SIZE)


@triton.jit
def load_scales(scales: tl.tensor, offset: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Loads the scales of each token's key and value, which share a 32-bit word."""
    both = tl.load(scales.to(tl.pointer_type(tl.int32)) + offset)
    low, high = both << 16, both >> 16 << 16
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def load_pairs(at: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Loads the first and the second e4m3 of each int16, unscaled."""
    pairs = tl.load(at, mask, 0)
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
