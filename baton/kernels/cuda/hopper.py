"""What the Gluon kernels for Hopper share: layouts of shared memory, copies and barriers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))

# The fallbacks are the names in Triton 3.6.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    allocated = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(allocated.index(index), ARRIVALS)
    return allocated


@gluon.jit
def arrive(barrier: gl.shared_memory_descriptor) -> None:
    """Arrives once for the whole warp group, when all of its warps are here."""
    sync_warps()
    mbarrier.arrive(barrier)
