"""Asks for memory to be brought into L2, and does not wait for it. Before Hopper, does nothing."""

import triton
import triton.language as tl

from baton.kernels.cuda.early_launch import IS_HOPPER_OR_LATER

_IS_POSSIBLE = tl.constexpr(IS_HOPPER_OR_LATER)
# A vector that is shorter than its program has threads is repeated. Only the first copy asks.
_ASK = tl.constexpr("""{
    .reg .pred asks;
    mov.u32 $0, %tid.x;
    setp.lt.u32 asks, $0, $2;
    @asks cp.async.bulk.prefetch.L2.global [$1], $3;
}""")


@triton.jit
def prefetch(starts: tl.tensor, BYTES: tl.constexpr) -> None:
    """BYTES from each of a vector of pointers. Both must be multiples of 16."""
    if _IS_POSSIBLE:
        count, size = tl.full([], starts.shape[0], tl.int32), tl.full([], BYTES, tl.int32)
        tl.inline_asm_elementwise(
            _ASK, "=&r,l,r,r", [starts.to(tl.int64), count, size], tl.int32, is_pure=False, pack=1
        )
