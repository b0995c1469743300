"""Checks and times tile settings for FP8 products, experts and latent attention, on one GPU.

Its arguments name some of the groups at the end; by default it runs all. Under TRITON_INTERPRET=1
it runs at tiny sizes on the CPU, where only the checks mean anything.
"""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from baton.kernels.cuda.fp8_activations import quantize_per_token
from baton.kernels.cuda.fp8_linear import fp8_linear, torch_scaled_mm
from baton.kernels.cuda.fp8_moe import fp8_fused_moe
from baton.kernels.cuda.gated_linear import fp8_gated_linear, gated_linear
from baton.kernels.cuda.mla import mla_attention
from baton.kernels.cuda.moe import fused_moe
from baton.kernels.fp8_types import E4M3, Fp8Activations, Fp8Weight
from baton.kernels.metadata import AttentionMetadata, TopK
from baton_cli.children.costs import median_s, read_rate

IS_REAL = not triton.knobs.runtime.interpret
DEVICE = torch.device("cuda" if IS_REAL else "cpu")
DTYPE = torch.bfloat16 if IS_REAL else torch.float16  # the interpreter has no bfloat16
LLAMA_8B = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
SHAPES = LLAMA_8B if IS_REAL else {"gate_up": (64, 1024)}  # outputs, inputs
ROTATED_BYTES = 256 << 20 if IS_REAL else 0  # several times L2
CALLS, REPLAYS = 16, 9  # in a graph, and of it
DEFAULT = "default"

Way = Callable[[int], Tensor | Fp8Activations]  # given a turn, which picks the copy of the weights


class Case(NamedTuple):
    name: str
    ways: dict[str, Way]
    expected: Tensor
    tolerance: float = 0.02  # of the worst row's relative error
    size_bytes: int = 0  # that the default has to read
    flops: int = 0  # instead, where those are the cost


def tunings(kernel: Callable[..., Tensor], *candidates: str) -> dict[str, Way]:
    """A candidate replaces fields of the kernel's own tiling."""
    ways: dict[str, Way] = {DEFAULT: kernel}
    for candidate in candidates:
        fields = (field.split("=") for field in candidate.split())
        ways[candidate] = partial(kernel, **{name: int(value) for name, value in fields})
    return ways


def random(*shape: int) -> Tensor:
    """Values that e4m3 holds exactly, so that rounding them hides no error."""
    return torch.randn(shape, device=DEVICE).to(E4M3).to(DTYPE)


def weights(*shape: int) -> tuple[Fp8Weight, Tensor]:
    data = random(*shape)
    scales = (0.5 + torch.rand(*shape[:-2], 1, shape[-2], device=DEVICE)) / shape[-1] ** 0.5
    return Fp8Weight(data.to(E4M3), scales, shape[-1]), (data * scales.mT).to(DTYPE)


def gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return gate * gate.sigmoid() * up


def product(name: str, tokens: int) -> Case:
    """As in a layer, each FP8 product follows a kernel that rounds its inputs."""
    (weight, plain), x = weights(*SHAPES[name]), random(tokens, SHAPES[name][1])
    count = min(ROTATED_BYTES // weight.data.nbytes + 1, CALLS)
    copies = [weight._replace(data=weight.data.clone()) for _ in range(count)]
    plains = [plain.clone() for _ in range(count)]
    ways = tunings(
        lambda turn, **overrides: fp8_linear(x, copies[turn % count], **overrides),
        *("stages=3", "stages=6", "rows=128 stages=3"),
        *("depth=128 stages=8", "depth=512 stages=3"),
        *(f"folds={folds} columns={max(folds * tokens, 16)}" for folds in (1, 2, 4)),
    )
    ways["torch._scaled_mm"] = lambda turn: torch_scaled_mm(
        quantize_per_token(x), copies[turn % count]
    )
    ways["cuBLAS, 16 bits"] = lambda turn: x @ plains[turn % count].T
    expected = x.float() @ plain.float().T
    return Case(f"{name}, batch {tokens}", ways, expected, size_bytes=weight.data.nbytes)


def prefill(name: str) -> Case:
    (weight, plain), x = weights(*SHAPES[name]), random(8192 if IS_REAL else 130, SHAPES[name][1])
    given, expected, flops = (
        quantize_per_token(x),
        x.float() @ plain.float().T,
        2 * len(x) * plain.numel(),
    )
    if name != "gate_up":
        ways = {
            DEFAULT: lambda _: torch_scaled_mm(given, weight),
            "cuBLAS, 16 bits": lambda _: x @ plain.T,
        }
        return Case(f"{name}, prefill", ways, expected, flops=flops)
    ways = {
        DEFAULT: lambda _: quantize_per_token(fp8_gated_linear(given, weight)),
        "torch._scaled_mm, then the gate": lambda _: quantize_per_token(
            torch_scaled_mm(given, weight), gated=True
        ),
        "16 bits": lambda _: gated_linear(x, plain),
    }
    return Case(f"{name} and its gate, prefill", ways, gated(expected), 0.06, flops=flops)


def experts() -> Iterator[Case]:
    """Qwen3-30B-A3B's at batch 32, which are far more than L2 holds."""
    tokens, top_k, count, size, inner = (32, 8, 128, 2048, 768) if IS_REAL else (3, 2, 3, 64, 32)
    (fp8_up, up), (fp8_down, down) = weights(count, 2 * inner, size), weights(count, size, inner)
    x, best = random(tokens, size), torch.rand(tokens, count, device=DEVICE).topk(top_k)
    choices, chosen = TopK(best.indices.int(), best.values), best.indices.unique().tolist()
    expected = sum(
        (best.values * (best.indices == expert)).sum(1, keepdim=True)
        * (gated(x.float() @ up[expert].float().T) @ down[expert].float().T)
        for expert in chosen
    )
    elements = len(chosen) * 3 * size * inner
    ways = tunings(
        lambda _, **overrides: fused_moe(x, up, down, choices, None, **overrides),
        *("stages=3", "stages=6", "inputs=256 stages=3", "outputs=32 inputs=256", "outputs=128"),
        *("outputs=128 inputs=64 stages=6", "outputs=128 inputs=256 warps=8 stages=3"),
    )
    yield Case("experts, 16 bits", ways, expected, size_bytes=2 * elements)
    ways = tunings(
        lambda _, **overrides: fp8_fused_moe(x, fp8_up, fp8_down, choices, None, **overrides),
        *("stages=3", "depth=128 stages=4", "depth=128 stages=6", "rows=128 stages=3"),
    )
    yield Case("experts, fp8", ways, expected, 0.06, size_bytes=elements)


def latent(heads: int, *candidates: str) -> Case:
    """The work of `baton bench models`, at DeepSeek-V3's sizes."""
    spans, length, rank, rotary = (64, 8192, 512, 64) if IS_REAL else (1, 80, 32, 16)
    cache, queries = (
        random(spans * length // 16, 1, 1, 16, rank + rotary),
        random(spans, heads, rank + rotary),
    )
    ints = partial(torch.tensor, dtype=torch.int32, device=DEVICE)
    tables = torch.randperm(len(cache), dtype=torch.int32, device=DEVICE).view(spans, -1)
    starts, lengths, counts = ints(range(spans + 1)), ints([length] * spans), ints([spans] * 2)
    batch = AttentionMetadata(
        lengths - 1, starts, tables, starts, starts, lengths, counts, spans, 1, ()
    )
    keys, scale = cache[tables].view(spans, length, -1).float(), 2 / rank**0.5
    expected = (queries.float() @ keys.mT * scale).softmax(2) @ keys[..., :rank]
    attend = partial(mla_attention, *queries.split(rank, 2), cache, batch, scale)
    ways = tunings(lambda _, **overrides: attend(**overrides), *candidates)
    return Case(f"latent attention, {heads} heads", ways, expected, size_bytes=cache.nbytes)


def latents() -> Iterator[Case]:
    yield latent(16, "programs=528", "warps=8", "keys=16 stages=7", "keys=64 warps=8 programs=132")
    yield latent(128 if IS_REAL else 20, "programs=264", "programs=528")


def error_of(way: Way, expected: Tensor) -> float:
    out = way(0)
    actual = out.data.float() * out.scales if isinstance(out, Fp8Activations) else out.float()
    # The next result may get this memory, and must not pass for what it leaves unwritten.
    out.data.view(torch.uint8).fill_(255)
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def time_s(way: Way) -> float:
    if not IS_REAL:
        return torch.nan
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for turn in range(CALLS):
            way(turn)
    return median_s(graph.replay, DEVICE, REPLAYS) / CALLS


def report(case: Case, ceiling: float) -> bool:
    """Prints the ways, fastest first. Returns whether the default is right."""
    print(f"\n{case.name}")
    right = {}
    for name, way in case.ways.items():
        try:
            error = error_of(way, case.expected)
            if error < case.tolerance:
                right[name] = time_s(way), error
            else:
                print(f"  WRONG by {error:.3f}: {name}")
        except Exception as failure:  # such as too much shared memory
            print(f"  FAILED: {name}: {str(failure).strip()[-200:]}")
    for name, (each_s, error) in sorted(right.items(), key=lambda item: item[1]):
        share = f"{case.size_bytes / each_s / ceiling:.2f}"
        rate = f"{case.flops / each_s / 1e12:,.0f} TFLOP/s" if case.flops else share
        print(f"  {1e6 * each_s:7.1f} us  {rate}  {error:.4f}  {name}", flush=True)
    return DEFAULT in right


def compile_all(cases: list[Case]) -> None:
    """A first call compiles, mostly without the GIL. A failure recurs in `report`."""
    if IS_REAL:
        # Synchronizing gives each thread the device's context.
        with ThreadPoolExecutor(os.cpu_count(), initializer=torch.cuda.synchronize) as threads:
            for case in cases:
                for way in case.ways.values():
                    threads.submit(error_of, way, case.expected)


GROUPS: dict[str, Callable[[], Iterator[Case]]] = {
    "products": lambda: (product(name, tokens) for tokens in (1, 32) for name in SHAPES),
    "prefill": lambda: map(prefill, SHAPES),
    "experts": experts,
    "latent": latents,
}


def main(groups: list[str]) -> bool:
    if not set(groups) <= set(GROUPS):
        sys.exit(f"the groups are {', '.join(GROUPS)}, not {' '.join(groups)}")
    if IS_REAL and not torch.cuda.is_available():
        sys.exit("there is no GPU; TRITON_INTERPRET=1 runs the checks without one")
    ceiling, are_right = read_rate(DEVICE), []
    print(f"Time, share of {ceiling / 1e9:,.0f} GB/s, the worst row's error, and settings")
    for group in groups:
        cases = list(GROUPS[group]())
        compile_all(cases)
        are_right += [report(case, ceiling) for case in cases]
    return all(are_right)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(GROUPS)))
