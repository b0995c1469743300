"""Lets a kernel start while the one before it still runs: programmatic dependent launch.

In a decode step that hides the microseconds between some three hundred short kernels.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

IS_HOPPER_OR_LATER = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
LAUNCHES_EARLY = IS_HOPPER_OR_LATER
_LAUNCHES_EARLY = tl.constexpr(LAUNCHES_EARLY)


@triton.jit
def follow() -> None:
    """Waits for the kernels before this one. Until then, it may only read weights and the batch."""
    if _LAUNCHES_EARLY:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
