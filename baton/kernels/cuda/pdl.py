"""Programmatic dependent launch (PDL), which starts a kernel while the one before it still runs.

In a decode step that hides the microseconds between some three hundred short kernels.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

USE_PDL = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
_USE_PDL = tl.constexpr(USE_PDL)


@triton.jit
def pdl_wait() -> None:
    """Waits for the earlier kernels.

    Before this, a kernel may touch only weights, metadata, and a pool's blocks that no other kernel
    of its step writes.
    """
    if _USE_PDL:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Starts to bring each pointer's cache line into L2. It is of use before `pdl_wait`."""
    if _USE_PDL:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
        )


@triton.jit
def pdl_release() -> None:
    """Lets the next kernel start before this one waits. That one must expect it."""
    if _USE_PDL:
        cuda.gdc_launch_dependents()
