"""What the kernels for packed weights share: reading codes, and making 16-bit floats of them.

`baton.kernels.packed_gpu` describes the layout. A *chunk* is four adjacent words of a row.
At the speed of an H200's memory there are fewer than four instructions for each 4-bit code, so
codes become floats two at a time, by moving their bits. The results are rounded like the reference.

These functions take index tensors that broadcast to [..., chunks, 4], and choose no layouts. So
both Triton and Gluon kernels can call them.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.activation import apply_gate
from baton.kernels.packed_gpu import FP4_SIGN_BITS
from baton.kernels.packed_types import BLOCK_COLUMNS, CodeType, PackedSpec, PackedWeight

BLOCK = tl.constexpr(BLOCK_COLUMNS)
_FP4_SIGN_BITS = tl.constexpr(FP4_SIGN_BITS)
_TWICE = tl.constexpr(0x10001)  # a factor that repeats a word's lower half in its upper
_SIGNS = tl.constexpr(0x80008000)
_HEADROOM = tl.constexpr(16)
_FMA_BF16 = tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")
_FMA_FP16 = tl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")


class Format(NamedTuple):
    """What a kernel needs of a `PackedSpec`."""

    is_fp4: bool
    bits: int
    has_zero_points: bool
    group_size: int
    groups_per_word: int  # of scales
    covered: int  # the columns whose scales are in one word
    outputs: int
    rows: int
    blocks: int
    inputs: int  # in a row of the activations, after any gathering


class Matrix(NamedTuple):
    """The tensors of a weight or of a stack of them, which a kernel sees as pointers."""

    codes: Tensor
    scales: Tensor
    row_scales: Tensor | None
    bias: Tensor | None

    @classmethod
    def of(cls, weight: PackedWeight, bias: Tensor | None = None) -> "Matrix":
        return cls(weight.codes, weight.scales, weight.row_scales, bias)


@cache
def format_of(spec: PackedSpec) -> Format:
    is_fp4 = spec.code_type is CodeType.FP4
    groups_per_word = 4 if is_fp4 else 1 if spec.has_zero_points else 2
    return Format(
        is_fp4,
        spec.code_type.bits,
        spec.has_zero_points,
        spec.stored_group_size,
        groups_per_word,
        groups_per_word * spec.stored_group_size,
        spec.outputs,
        spec.rows,
        spec.columns // BLOCK_COLUMNS,
        spec.columns if needs_gathering(spec) else len(spec.inputs),
    )


def needs_gathering(spec: PackedSpec) -> bool:
    """Returns whether activations must be copied to their columns, in rows of whole 16 bytes."""
    return spec.has_activation_order or spec.first_column > 0 or len(spec.inputs) % 8 > 0


@triton.jit
def row_of(index: tl.tensor, F: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Returns the row at an index of the tiles. Indices past the end repeat the last row.

    Eight gate rows alternate with their eight up rows, so that one thread gets both results.
    """
    if ACTIVATION is None:
        row = tl.minimum(index, F.outputs - 1)
    else:
        HALF: tl.constexpr = F.outputs // 2
        row = tl.minimum((index >> 4 << 3) + (index & 7), HALF - 1) + (index >> 3 & 1) * HALF
    return row


@triton.jit
def code_pointers(
    matrix: Matrix, expert: tl.tensor, row: tl.tensor, block: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """Returns where a row's words of a block begin."""
    WORDS: tl.constexpr = 4 * F.bits
    codes = matrix.codes + tl.cast(expert, tl.int64) * (F.blocks * F.rows * WORDS)
    return codes + row * WORDS + block * (F.rows * WORDS)


@triton.jit
def scale_pointers(
    matrix: Matrix,
    expert: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    chunk: tl.tensor,
    F: tl.constexpr,
) -> tl.tuple:
    """Returns a tuple of the one or two words that hold a chunk's scales."""
    CHUNK: tl.constexpr = BLOCK // F.bits
    WORDS: tl.constexpr = (F.blocks * BLOCK + F.covered - 1) // F.covered
    scales = matrix.scales.to(tl.pointer_type(tl.int32))
    scales += tl.cast(expert, tl.int64) * (WORDS * F.rows) + row
    if F.covered >= BLOCK:
        scales += block // (F.covered // BLOCK) * F.rows
    else:
        scales += (block * (BLOCK // F.covered) + chunk * CHUNK // F.covered) * F.rows
    return (scales, scales + F.rows) if F.covered < CHUNK else (scales,)


@triton.jit
def load_block(
    matrix: Matrix,
    expert: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    chunk: tl.tensor,
    word: tl.tensor,
    F: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """Returns the words of codes and of scales."""
    words = code_pointers(matrix, expert, row, block, F) + (4 * chunk + word)
    scales = [tl.load(each) for each in scale_pointers(matrix, expert, row, block, chunk, F)]
    return tl.load(words, eviction_policy="evict_first"), scales


@triton.jit
def convert_block(
    words: tl.tensor,
    scales: tl.tuple,
    block: tl.tensor,
    chunk: tl.tensor,
    F: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Converts what `load_block` returns to pairs of floats [rows, BLOCK / 2], as words.

    They must still be multiplied by the scales of `load_row_terms`.
    """
    CHUNK: tl.constexpr = BLOCK // F.bits
    group = block * (BLOCK // F.group_size)
    if F.group_size < BLOCK:
        group += chunk * CHUNK // F.group_size
    even = _convert_pair(words, scales[0], group, 0, F, DTYPE)
    odd = _convert_pair(words, scales[0], group, 1, F, DTYPE)
    if F.bits == 4:
        group += CHUNK // 2 // F.group_size
        even = tl.join(even, _convert_pair(words, scales[len(scales) - 1], group, 2, F, DTYPE))
        odd = tl.join(odd, _convert_pair(words, scales[len(scales) - 1], group, 3, F, DTYPE))
    pairs = tl.join(even, odd).reshape(words.numel // 4, 4, 16 // F.bits).permute(0, 2, 1)
    return pairs.reshape(2 * pairs.numel // BLOCK, BLOCK // 2)


@triton.jit
def load_row_terms(
    matrix: Matrix, expert: tl.tensor, row: tl.tensor, F: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the rows' scales and biases. Load them early, so that the loop hides the latency."""
    scale, bias = 2.0**_HEADROOM if _is_one_step(F, DTYPE) else 1.0, 0.0
    if F.is_fp4:
        scale = tl.load(matrix.row_scales + expert * F.rows + row)
    if matrix.bias is not None:
        bias = tl.load(matrix.bias + expert * F.outputs + row)
    return scale, bias


@triton.jit
def finish_rows(products: tl.tensor, row_terms: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tensor:
    """[rows as `row_of` orders them, tokens] -> [outputs, tokens]"""
    scale, bias = row_terms
    result = products * scale + bias
    if ACTIVATION is not None:
        ROWS: tl.constexpr = products.shape[0]
        TOKENS: tl.constexpr = products.shape[1]
        gate, up = result.reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1).split()
        result = apply_gate(gate, up, ACTIVATION).reshape(ROWS // 2, TOKENS)
    return result


@triton.jit
def halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns the two floats in each word: [..., 2]."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def _convert_pair(
    words: tl.tensor,
    scales: tl.tensor,
    group: tl.tensor,
    PAIR: tl.constexpr,
    F: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns the values of one pair of each word, as a word."""
    words, scales = words.to(tl.uint32), scales.to(tl.uint32)
    scale = scales >> ((group & (F.groups_per_word - 1)) * (32 // F.groups_per_word))
    if F.is_fp4:
        pairs = _convert_fp4(words, scale & 0xFF, PAIR, DTYPE)
    else:
        pairs = _convert_integers(words, scale & 0xFFFF, scales >> 16, PAIR, F, DTYPE)
    return pairs


@triton.jit
def _convert_fp4(
    words: tl.tensor, scale: tl.tensor, PAIR: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Makes a magnitude the lowest bits of a float's exponent and the highest of its mantissa.

    It is then 2 ** (bias - 1) times too small, so the scale is made as much too large.
    """
    MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
    LEFT: tl.constexpr = MANTISSA - 1 - 3 * PAIR
    magnitudes = (words << LEFT if LEFT >= 0 else words >> -LEFT) & (_TWICE * 7 << (MANTISSA - 1))
    signs = (words << (15 - _FP4_SIGN_BITS[PAIR])) & _SIGNS
    exponent = _TWICE * (2 * DTYPE.exponent_bias - 30) << MANTISSA
    return _times(magnitudes | signs, scale * (_TWICE << (MANTISSA - 3)) + exponent, DTYPE)


@triton.jit
def _convert_integers(
    words: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    PAIR: tl.constexpr,
    F: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Takes a code in the lower byte of a float as it is: a multiple of the smallest float."""
    BIT: tl.constexpr = F.bits * PAIR % 8
    codes = (words >> (F.bits * PAIR - BIT)) & (_TWICE * ((1 << F.bits) - 1) << BIT)
    UNIT: tl.constexpr = 1 - DTYPE.exponent_bias - DTYPE.fp_mantissa_width  # of the lowest bit
    scale *= _TWICE
    if _is_one_step(F, DTYPE):
        factor = _times(scale, _power_of_two(-_HEADROOM - UNIT - BIT, DTYPE), DTYPE)
        offset = _times(scale, _SIGNS | _power_of_two(F.bits - 1 - _HEADROOM, DTYPE), DTYPE)
        pairs = _fma(codes, factor, offset, DTYPE)
    else:
        # No float is large enough to make the unit 1. So the scale is 64 or 512 times too large.
        SMALL: tl.constexpr = UNIT + DTYPE.exponent_bias
        if F.has_zero_points:
            offset = _times(zero_point * _TWICE, _SIGNS | _power_of_two(SMALL, DTYPE), DTYPE)
        else:
            offset = _SIGNS | _power_of_two(F.bits - 1 + SMALL, DTYPE)
        steps = _fma(codes, _power_of_two(DTYPE.exponent_bias - BIT, DTYPE), offset, DTYPE)
        pairs = _times(steps, _times(scale, _power_of_two(-SMALL, DTYPE), DTYPE), DTYPE)
    return pairs


@triton.constexpr_function
def _is_one_step(weight: Format, dtype: tl.dtype) -> bool:
    """Returns whether code * scale - zero point * scale is exact before it is rounded.

    The scale that undoes the code's unit would overflow, so values come out 2 ** _HEADROOM times
    too small. Only bfloat16 has the range for that.
    """
    return dtype.is_bf16() and not weight.is_fp4 and not weight.has_zero_points


@triton.constexpr_function
def _power_of_two(exponent: int, dtype: tl.dtype) -> int:
    """Returns a word that holds 2 ** exponent twice."""
    return int(0x10001 * (exponent + dtype.exponent_bias) << dtype.fp_mantissa_width)


@triton.jit
def _times(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _fma(a, b, _SIGNS, DTYPE)  # adds -0, since only Hopper has a packed bfloat16 product


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns a * b + c for both halves of the words. It keeps subnormal numbers."""
    CODE: tl.constexpr = _FMA_BF16 if DTYPE.is_bf16() else _FMA_FP16
    operands = [a, tl.cast(b, tl.uint32), tl.cast(c, tl.uint32)]
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", operands, tl.uint32, True, 1)
