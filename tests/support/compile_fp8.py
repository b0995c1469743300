"""Compiles the kernels of FP8 weights at real sizes, with no GPU, and launches none.

Its argument is a compute capability: 90 for Hopper, 89 for Ada. It fails if a kernel does not
compile, needs more shared memory than that card has, or multiplies off the e4m3 tensor cores.
"""

import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.kernels.batch import Choices
from baton.kernels.matrix import E4M3, Fp8Matrix

SHARED_BYTES = {89: 99 << 10, 90: 227 << 10}


def pretend(capability):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            shared_bytes, ptx = kernel.metadata.shared, kernel.asm["ptx"]
            products = set(re.findall(r"\b\w*mma\w*\.\S*m\d+n\d+k\d+\S*", ptx))
            print(f"{kernel.name}: {grid} programs, {shared_bytes:,} shared bytes", *products)
            assert shared_bytes <= SHARED_BYTES[capability]
            assert "product" not in kernel.name or any("e4m3" in each for each in products)

    triton.JITFunction.run = compile_only

    from baton.kernels.cuda import early_launch

    early_launch.LAUNCHES_EARLY = capability >= 90
    early_launch._LAUNCHES_EARLY = triton.language.constexpr(capability >= 90)


def matrix(*shape, width):
    *stack, outputs, inputs = shape
    scales = torch.empty(*stack, -(-inputs // (width or inputs)), outputs, dtype=torch.float32)
    return Fp8Matrix(torch.empty(shape, dtype=E4M3), scales, width or inputs)


def compile_all():
    from baton.kernels.cuda import fp8_experts, fp8_inputs, fp8_linear

    fp8_linear._suits_torch = lambda x, weight: False
    x, gain = torch.empty(1, 4096), torch.empty(4096)
    fp8_inputs.add_rms_norm(x, None, gain, 1e-5)
    fp8_inputs.add_rms_norm(x, x, gain, 1e-5)
    fp8_inputs.rounded(torch.empty(1, 2 * 14336), gated=True)
    fp8_linear.fp8_linear(torch.empty(1, 200).half(), matrix(37, 200, width=32), gain.half())
    for width in (None, 128):
        fp8_linear.fp8_linear(x, matrix(2 * 14336, 4096, width=width))
        for tokens in (1, 32, 128, 8192):  # Llama-3.1-8B's down_proj
            fp8_linear.fp8_linear(torch.empty(tokens, 14336), matrix(4096, 14336, width=width))
        weights = matrix(128, 2 * 768, 2048, width=width), matrix(128, 2048, 768, width=width)
        for tokens in (32, 512, 8192):  # Qwen3-30B-A3B's experts
            chosen = (torch.empty(tokens, 8, dtype=each) for each in (torch.int32, torch.float32))
            fp8_experts.mix_fp8_experts(torch.empty(tokens, 2048), *weights, Choices(*chosen), None)


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device("meta")
    compile_all()
