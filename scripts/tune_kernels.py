"""Checks and times tile settings for the GEMMs, fused MoE, MLA, LoRA and scans, on one GPU.

Its arguments name some of the groups at the end; by default it runs all. Under TRITON_INTERPRET=1
it runs at tiny sizes on the CPU, where only the checks mean anything. The interpreter cannot run
the kernels for packed weights, so it leaves them out.
"""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from baton.kernels import linear as linear_kernels
from baton.kernels.cuda.activation import act_and_mul
from baton.kernels.cuda.fp8_activations import quantize_per_token
from baton.kernels.cuda.fp8_linear import fp8_linear, torch_scaled_mm
from baton.kernels.cuda.fp8_moe import fp8_fused_moe
from baton.kernels.cuda.gated_linear import fp8_gated_linear, gated_linear
from baton.kernels.cuda.lora import add_lora, add_lora_and_gate
from baton.kernels.cuda.mla import mla_attention
from baton.kernels.cuda.moe import fused_moe
from baton.kernels.cuda.norm import add_rms_norm
from baton.kernels.cuda.packed_codes import Matrix, format_of
from baton.kernels.cuda.packed_linear import dequantize_columns, packed_linear
from baton.kernels.cuda.packed_moe import packed_fused_moe
from baton.kernels.cuda.scan import scan
from baton.kernels.cuda.small_batch_linear import MAX_TOKENS, small_batch_linear
from baton.kernels.fp8_types import E4M3, Fp8Activations, Fp8Weight
from baton.kernels.layer_options import SILU
from baton.kernels.lora_types import LoraLayer, LoraSlots
from baton.kernels.metadata import AttentionMetadata, StateMetadata, TopK
from baton.kernels.moe import fused_moe_reference
from baton.kernels.packed_types import CodeType, PackedSpec, PackedWeight, PlainRows
from baton.kernels.packed_weight import dequantize_reference, write_rows
from baton.kernels.scan import gated_norm_reference, scan_reference
from baton.kernels.scan_types import GatedNorm, ScanInputs, ScanShape, ScanWeights
from baton.worker.lora.tiles import tile_layout
from baton_cli.planner.entrypoints.costs import median_s, read_rate

ON_GPU = not triton.knobs.runtime.interpret
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bfloat16
LLAMA_8B = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
SHAPES = LLAMA_8B if ON_GPU else {"gate_up": (64, 1024)}  # outputs, inputs
ROTATED_BYTES = 256 << 20 if ON_GPU else 0  # several times L2
CALLS, REPLAYS = 16, 9  # in a graph, and of it
DEFAULT = "default"

Variant = Callable[[int], Tensor | Fp8Activations]  # the call's index picks the weights' copy


class Case(NamedTuple):
    """One operation at one size: the variants to time, and the result that they must give."""

    name: str
    variants: dict[str, Variant]
    expected: Tensor
    tolerance: float = 0.02  # of the worst row's relative error
    size_bytes: int = 0  # that the default has to read
    flops: int = 0  # instead, where those are the cost
    baseline: Variant | None = None  # what the operation is added to; it is timed and not checked


def with_overrides(kernel: Callable[..., Tensor], *candidates: str) -> dict[str, Variant]:
    """Returns the kernel, and a variant for each candidate, which overrides its tile config."""
    variants: dict[str, Variant] = {DEFAULT: kernel}
    for candidate in candidates:
        fields = (field.split("=") for field in candidate.split())
        variants[candidate] = partial(kernel, **{name: int(value) for name, value in fields})
    return variants


def random(*shape: int) -> Tensor:
    """Returns values that e4m3 holds exactly, so that quantizing them hides no error."""
    return torch.randn(shape, device=DEVICE).to(E4M3).to(DTYPE)


def weights(*shape: int) -> tuple[Fp8Weight, Tensor]:
    data = random(*shape)
    scales = (0.5 + torch.rand(*shape[:-2], 1, shape[-2], device=DEVICE)) / shape[-1] ** 0.5
    return Fp8Weight(data.to(E4M3), scales, shape[-1]), (data * scales.mT).to(DTYPE)


def gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return gate * gate.sigmoid() * up


def gemm_case(name: str, tokens: int) -> Case:
    """As in a layer, each FP8 GEMM follows a kernel that quantizes its input."""
    (weight, plain), x = weights(*SHAPES[name]), random(tokens, SHAPES[name][1])
    count = min(ROTATED_BYTES // weight.data.nbytes + 1, CALLS)
    copies = [weight._replace(data=weight.data.clone()) for _ in range(count)]
    plains = [plain.clone() for _ in range(count)]
    variants = with_overrides(
        lambda call, **overrides: fp8_linear(x, copies[call % count], **overrides),
        *("stages=3", "stages=6", "rows=128 stages=3"),
        *("depth=128 stages=8", "depth=512 stages=3"),
        *(f"folds={folds} columns={max(folds * tokens, 16)}" for folds in (1, 2, 4)),
    )
    variants["torch._scaled_mm"] = lambda call: torch_scaled_mm(
        quantize_per_token(x), copies[call % count]
    )
    variants["cuBLAS, 16 bits"] = lambda call: x @ plains[call % count].T
    expected = x.float() @ plain.float().T
    return Case(f"{name}, batch {tokens}", variants, expected, size_bytes=weight.data.nbytes)


ONE_TOKEN_TILES = [
    *("rows=2 depth=2048 warps=4", "rows=4 depth=512 warps=4", "rows=4 depth=2048 warps=8"),
    *("rows=1 depth=1024 warps=1", "rows=1 depth=2048 warps=2"),
    *("rows=8 depth=512 warps=4", "rows=8 depth=1024 warps=4", "prefetched=0", "prefetched=4096"),
]
SEVERAL_TOKEN_TILES = [
    *("rows=16 depth=512 warps=2 stages=3", "rows=32 depth=256 warps=4 stages=3"),
    *("rows=32 depth=256 warps=4 stages=6", "rows=64 depth=256 warps=4 stages=4"),
    *("rows=64 depth=128 warps=4 stages=5", "rows=128 depth=64 warps=4 stages=4"),
    *("prefetched=0", "prefetched=2048"),
]


def small_batch_case(name: str, tokens: int) -> Case:
    """As in a layer, each GEMM follows a short kernel, which it may overlap."""
    (_, weight), x = weights(*SHAPES[name]), random(tokens, SHAPES[name][1])
    copies = [weight.clone() for _ in range(min(ROTATED_BYTES // weight.nbytes + 1, CALLS))]
    normed, is_gated = partial(add_rms_norm, x, None, x.new_ones(x.shape[1]), 0), name == "gate_up"

    def ours(call: int, **overrides: int) -> Tensor:
        copy = copies[call % len(copies)]
        return small_batch_linear(
            normed(), copy, None, None, SILU if is_gated else None, **overrides
        )

    def cublas(call: int) -> Tensor:
        product = normed() @ copies[call % len(copies)].T
        return act_and_mul(product) if is_gated else product

    variants = with_overrides(ours, *ONE_TOKEN_TILES if tokens == 1 else SEVERAL_TOKEN_TILES)
    expected = normed().float() @ weight.float().T
    return Case(
        f"{name} in 16 bits, batch {tokens}",
        variants | {"cuBLAS": cublas},
        gated(expected) if is_gated else expected,
        size_bytes=weight.nbytes,
    )


def prefill_case(name: str) -> Case:
    (weight, plain), x = weights(*SHAPES[name]), random(8192 if ON_GPU else 130, SHAPES[name][1])
    given, expected, flops = (
        quantize_per_token(x),
        x.float() @ plain.float().T,
        2 * len(x) * plain.numel(),
    )
    if name != "gate_up":
        variants = {
            DEFAULT: lambda _: torch_scaled_mm(given, weight),
            "cuBLAS, 16 bits": lambda _: x @ plain.T,
        }
        return Case(f"{name}, prefill", variants, expected, flops=flops)
    variants = {
        DEFAULT: lambda _: quantize_per_token(fp8_gated_linear(given, weight)),
        "torch._scaled_mm, then the gate": lambda _: quantize_per_token(
            torch_scaled_mm(given, weight), SILU
        ),
        "16 bits": lambda _: gated_linear(x, plain),
    }
    return Case(f"{name} and its gate, prefill", variants, gated(expected), 0.06, flops=flops)


def moe_cases() -> Iterator[Case]:
    """Uses Qwen3-30B-A3B's experts at batch 32, which are far more than L2 holds."""
    tokens, top_k, count, size, inner = (32, 8, 128, 2048, 768) if ON_GPU else (3, 2, 3, 64, 32)
    (fp8_up, up), (fp8_down, down) = weights(count, 2 * inner, size), weights(count, size, inner)
    x, best = random(tokens, size), torch.rand(tokens, count, device=DEVICE).topk(top_k)
    routed, chosen = TopK(best.indices.int(), best.values), best.indices.unique().tolist()
    expected = sum(
        (best.values * (best.indices == expert)).sum(1, keepdim=True)
        * (gated(x.float() @ up[expert].float().T) @ down[expert].float().T)
        for expert in chosen
    )
    elements = len(chosen) * 3 * size * inner
    variants = with_overrides(
        lambda _, **overrides: fused_moe(x, up, down, routed, None, **overrides),
        *("stages=3", "stages=6", "inputs=256 stages=3", "outputs=32 inputs=256", "outputs=128"),
        *("outputs=128 inputs=64 stages=6", "outputs=128 inputs=256 warps=8 stages=3"),
    )
    yield Case("experts, 16 bits", variants, expected, size_bytes=2 * elements)
    variants = with_overrides(
        lambda _, **overrides: fp8_fused_moe(x, fp8_up, fp8_down, routed, None, **overrides),
        *("stages=3", "depth=128 stages=4", "depth=128 stages=6", "rows=128 stages=3"),
    )
    yield Case("experts, fp8", variants, expected, 0.06, size_bytes=elements)


def mla_case(heads: int, *candidates: str) -> Case:
    """Uses the workload of `baton bench models`, at DeepSeek-V3's sizes."""
    spans, length, rank, rotary = (64, 8192, 512, 64) if ON_GPU else (1, 80, 32, 16)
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
    variants = with_overrides(lambda _, **overrides: attend(**overrides), *candidates)
    return Case(f"latent attention, {heads} heads", variants, expected, size_bytes=cache.nbytes)


def mla_cases() -> Iterator[Case]:
    yield mla_case(
        16, "programs=528", "warps=8", "keys=16 stages=7", "keys=64 warps=8 programs=132"
    )
    yield mla_case(128 if ON_GPU else 20, "programs=264", "programs=528")


LORA_OUTPUTS = {"qkv": (4096, 1024, 1024)}  # of each projection, where they are not equal


def lora_case(name: str, tokens: int) -> Case:
    """Times a layer's norm and product with 8 adapters of rank 16, and without any."""
    (_, weight), x = weights(*SHAPES[name]), random(tokens, SHAPES[name][1])
    (outputs, inputs), is_gated, rank = weight.shape, name == "gate_up", 16
    sizes = LORA_OUTPUTS.get(name, (outputs // (1 + is_gated),) * (1 + is_gated))
    copies = [weight.clone() for _ in range(min(ROTATED_BYTES // weight.nbytes + 1, CALLS))]
    normed = partial(add_rms_norm, x, None, x.new_ones(inputs), 0)
    slots = np.arange(tokens, dtype=np.int32) % 8
    factors = [random(8, rank, size) / 32 for each in sizes for size in (inputs, each)]
    starts = [0, *accumulate(factor[0].numel() for factor in factors)]
    table = [[[starts[2 * i], starts[2 * i + 1], rank] for i in range(len(sizes))]] * 8
    packed, layout = torch.cat([each.flatten(1) for each in factors], 1), tile_layout(tokens, 8)
    tiles = torch.from_numpy(layout.pack(slots)).to(DEVICE)
    batches = [
        layout.view(tiles, LoraSlots(packed.clone(), torch.tensor(table, device=DEVICE), rank))
        for _ in copies
    ]

    def ours(call: int, overlaps: int = 1, **overrides: int) -> Tensor:
        given, layer = normed(), LoraLayer(0, 1, inputs, sizes, bool(overlaps))
        weight, batch = copies[call % len(copies)], batches[call % len(copies)]
        y = small_batch_linear(given, weight) if tokens <= MAX_TOKENS else given @ weight.T
        if is_gated:
            return add_lora_and_gate(y, given, layer, batch, SILU, **overrides)
        return add_lora(y, given, layer, batch, **overrides)

    def base(call: int) -> Tensor:
        return (linear_kernels.gated_linear if is_gated else linear_kernels.linear)(
            normed(), copies[call % len(copies)]
        )

    expected = normed().float() @ weight.float().T
    for slot in range(8):
        rows, pairs = normed()[slot::8].float(), zip(factors[::2], factors[1::2], strict=True)
        expected[slot::8] += torch.cat(
            [rows @ a[slot].float().T @ b[slot].float() for a, b in pairs], 1
        )
    variants = with_overrides(
        ours,
        *("overlaps=0", "splits=2", "splits=4", "splits=16", "depth=64", "depth=256", "stages=2"),
        *(
            "columns=64 warps=2",
            "columns=128 warps=4",
            "columns=256 warps=8",
            "columns=512 warps=8",
        ),
    )
    return Case(
        f"{name} with LoRA, batch {tokens}",
        variants,
        gated(expected) if is_gated else expected,
        size_bytes=weight.nbytes + packed[:tokens].nbytes,
        baseline=base,
    )


def packed_weight(code_type: CodeType, *shape: int) -> tuple[PackedWeight, Tensor]:
    """Returns a random weight in INT4 with groups of 128 or in MXFP4, and its values."""
    (*stack, outputs, inputs), is_fp4 = shape, code_type is CodeType.FP4
    spec = PackedSpec(code_type, 32 if is_fp4 else 128, outputs, range(inputs), inputs)
    tensors = {
        name: torch.empty(size, dtype=dtype or DTYPE, device=DEVICE)
        for name, (size, dtype) in spec.tensor_layouts(*stack).items()
    }
    weight = PackedWeight.of(spec, tensors)._replace(has_gpu_layout=True)
    matrices = [weight.of_expert(each) for each in range(*stack)] if stack else [weight]
    for matrix in matrices:
        codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=DEVICE)
        scales = torch.randint(-4, -1, (outputs, inputs // spec.stored_group_size)).exp2()
        write_rows(matrix, 0, PlainRows(codes, scales, global_scale=inputs**-0.5))
    return weight, torch.stack([dequantize_reference(each, DTYPE) for each in matrices]).view(shape)


def packed_bytes(weight: PackedWeight) -> int:
    return weight.codes.nbytes + weight.scales.nbytes


GEMV_TILES = [
    *("warps=2", "warps=4", "warps=8", "warps=16"),
    *("ahead=2", "ahead=3", "ahead=4", "ahead=6", "rows=16", "rows=32 ahead=2"),
]
GEMM_TILES = ["stages=3", "stages=6", "rows=128 warps=8", "rows=128 warps=4 stages=4"]
LARGE_TILES = ["stages=3", "stages=4", "tokens=64 rows=256 stages=4", "tokens=256 stages=3"]


def packed_case(name: str, tokens: int) -> Case:
    """As in a layer, each product follows a short kernel, which it may overlap."""
    weight, plain = packed_weight(CodeType.INT4, *SHAPES[name])
    x = random(tokens, plain.shape[1])
    count = min(ROTATED_BYTES // packed_bytes(weight) + 1, CALLS) if tokens <= 256 else 1
    copies = [
        weight._replace(codes=weight.codes.clone(), scales=weight.scales.clone())
        for _ in range(count)
    ]
    plains = [plain.clone() for _ in range(count // 4 + 1)]
    normed, is_gated = partial(add_rms_norm, x, None, x.new_ones(x.shape[1]), 0), name == "gate_up"
    multiply = linear_kernels.gated_linear if is_gated else linear_kernels.linear

    def ours(call: int, **overrides: int) -> Tensor:
        activation = SILU if is_gated else None
        return packed_linear(normed(), copies[call % count], None, activation, **overrides)

    if tokens <= 8:
        variants = with_overrides(ours, *GEMV_TILES)
    elif tokens <= 256:
        variants = with_overrides(ours, *GEMM_TILES, *(f"splits={n}" for n in (1, 2, 4, 8)))
    else:
        variants = with_overrides(ours, *LARGE_TILES if tokens <= 2048 else ())
        variants["dequantized first"] = lambda _: multiply(
            normed(), dequantize_columns(Matrix.of(weight), format_of(weight.spec), DTYPE)
        )
    variants["16 bits"] = lambda call: multiply(normed(), plains[call % len(plains)])
    expected = normed().float() @ plain.float().T
    return Case(
        f"{name} in INT4, batch {tokens}",
        variants,
        gated(expected) if is_gated else expected,
        size_bytes=packed_bytes(weight),
        flops=2 * tokens * plain.numel() if tokens > 64 else 0,
    )


def packed_moe_cases(top_k: int = 4, count: int = 32, size: int = 2880) -> Iterator[Case]:
    """Uses gpt-oss-20b's experts. Each call shifts the routing, so that L2 does not hold them."""
    fp4_up, up = packed_weight(CodeType.FP4, count, 2 * size, size)
    fp4_down, down = packed_weight(CodeType.FP4, count, size, size)

    def case(tokens: int, candidates: list[str]) -> Case:
        x, best = random(tokens, size), torch.rand(tokens, count, device=DEVICE).topk(top_k)
        routes = [TopK((best.indices.int() + top_k * n) % count, best.values) for n in range(CALLS)]
        variants = with_overrides(
            lambda call, **tiles: packed_fused_moe(
                x, fp4_up, fp4_down, routes[call], None, **tiles
            ),
            *candidates,
        )
        variants["16 bits"] = lambda call: fused_moe(x, up, down, routes[call], None)
        share = len(best.indices.unique()) / count
        return Case(
            f"experts in MXFP4, batch {tokens}",
            variants,
            fused_moe_reference(x.float(), up, down, routes[0], None),
            size_bytes=round(share * (packed_bytes(fp4_up) + packed_bytes(fp4_down))),
            flops=6 * tokens * top_k * size * size if tokens > 256 else 0,
        )

    yield from (case(tokens, GEMV_TILES) for tokens in (1, 4))
    yield from (case(tokens, [*GEMM_TILES, "tokens=16", "tokens=32"]) for tokens in (64, 256))
    yield case(8192 if ON_GPU else 300, LARGE_TILES)


# Each with the rows of a head that one block holds.
SCANS = {
    "Qwen3.5-9B": (ScanShape(32, 16, 128, 128, 4, 2), 32),
    "Kimi-Linear": (ScanShape(32, 32, 128, 128, 4, 1, decay_dim=128), 9),
    "Nemotron-H-8B": (ScanShape(128, 8, 128, 64, 4, 16, is_delta=False), 8),
}
_LOG_TOKENS, _STATE_AT, _SPAN_START = 32, 16, 25  # so the log is as full as it is on average


def scan_case(name: str, spans: int, size: int) -> Case:
    """Each span continues a prompt. It changes nothing that it reads, so it can be repeated."""
    shape, page_rows = SCANS[name]
    if not ON_GPU:
        shape = shape._replace(heads=1, key_heads=1, heads_per_key=1)
    spec, heads = shape.state_spec(DTYPE.itemsize), shape.heads
    state_blocks = triton.cdiv(spec.rows, page_rows)
    log_blocks = triton.cdiv(_LOG_TOKENS * spec.log_token_bytes, page_rows * spec.row_bytes)
    tables = torch.arange(spans * (2 * state_blocks + log_blocks), device=DEVICE).int()
    cache = tables.new_zeros(len(tables), heads, page_rows, spec.row_bytes, dtype=torch.uint8)
    tables = tables.view(spans, -1)
    key_size, value_size = shape.key_heads * shape.key_dim, heads * shape.value_dim
    sizes = [key_size, key_size, value_size, value_size, heads * shape.decay_dim, heads]
    weights = ScanWeights(
        conv=random(shape.conv_width, sum(sizes[:3])) / 2,
        conv_bias=None,
        a_log=torch.linspace(-5, 1, heads, device=DEVICE),
        dt_bias=random(sizes[4]).float(),
        skip=None if shape.is_delta else random(heads).float(),
    )
    norm = GatedNorm(random(shape.value_dim), 1e-6, shape.value_dim)
    if not shape.is_delta:
        norm = GatedNorm(random(value_size), 1e-6, value_size // shape.key_heads, gates_first=True)

    def step(start: int, end: int, *borders: int) -> tuple[ScanInputs, AttentionMetadata]:
        q, k, v, gate, decay, beta = random(spans * (end - start), sum(sizes)).split(sizes, 1)
        short = spans if end - start <= 16 else 0
        arrays = range(spans), range(0, len(q) + 1, end - start), [end] * spans, [short, spans]
        rows, starts, lengths, counts, at = (
            tables.new_tensor(each) for each in (*arrays, borders * spans)
        )
        chunks = ((end - start, end),) * (spans - short)
        states = StateMetadata(at, state_blocks, log_blocks, _LOG_TOKENS)
        batch = AttentionMetadata(
            rows, rows, tables, rows, starts, lengths, counts, short, 16, chunks, states=states
        )
        return ScanInputs(q, k, v, decay, beta if shape.is_delta else None, gate), batch

    inputs, batch = step(0, _SPAN_START, 0, _STATE_AT)
    scan_reference(inputs, weights, shape, cache, batch)
    tables[:, : 2 * state_blocks] = tables[:, : 2 * state_blocks].roll(state_blocks, 1)
    # A chunk ends at a border and logs nothing.
    end = _SPAN_START + size if size <= 16 else _SPAN_START + size - (_SPAN_START + size) % 16
    inputs, batch = step(_SPAN_START, end, _STATE_AT, _STATE_AT if size <= 16 else end)
    expected = scan_reference(inputs, weights, shape, cache, batch)
    candidates = ["registers=168", "warps=8 registers=128", "warps=8 registers=255"]
    if spans > 1:
        candidates = ["streams=0", "streams=1", "streams=1 keys=8"]
        candidates += ["streams=1 streaming_registers=168"]
    if size > 16:
        candidates = ["tile=64 values=64 stages=2", "values=32", "tile=32", "tile=32 values=32"]
        candidates += ["values=128 warps=8 stages=2", "prepare_warps=8", "conv_warps=16"]
    variants = with_overrides(
        lambda call, **overrides: scan(inputs, weights, shape, cache, batch, norm, **overrides),
        *candidates[: None if ON_GPU else 1],
    )
    return Case(
        f"{name}, {spans} x {end - _SPAN_START} tokens",
        variants,
        gated_norm_reference(expected, inputs.gate, norm).float(),
        tolerance=0.05,
        size_bytes=spans * heads * spec.rows * spec.row_bytes + len(expected) * sum(sizes) * 2,
    )


def scan_cases(*sizes: tuple[int, int]) -> Iterator[Case]:
    """Takes each model through batches of (spans, tokens of each)."""
    return (scan_case(name, *size) for name in SCANS for size in sizes)


def error_of(variant: Variant, expected: Tensor) -> float:
    out = variant(0)
    actual = out.data.float() * out.scales if isinstance(out, Fp8Activations) else out.float()
    # The next result may get this memory, and must not pass for what it leaves unwritten.
    out.data.view(torch.uint8).fill_(255)
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def time_s(variant: Variant) -> float:
    if not ON_GPU:
        return torch.nan
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(CALLS):
            variant(call)
    return median_s(graph.replay, DEVICE, REPLAYS) / CALLS


def report(case: Case, ceiling: float) -> bool:
    """Prints the variants, fastest first. Returns whether the default is correct."""
    print(f"\n{case.name}")
    correct = {}
    for name, variant in case.variants.items():
        try:
            error = error_of(variant, case.expected)
            if error < case.tolerance:
                correct[name] = time_s(variant), error
            else:
                print(f"  WRONG by {error:.3f}: {name}")
        except Exception as failure:  # such as too much shared memory
            print(f"  FAILED: {name}: {str(failure).strip()[-200:]}")
    for name, (each_s, error) in sorted(correct.items(), key=lambda item: item[1]):
        share = f"{case.size_bytes / each_s / ceiling:.2f}"
        rate = f"{case.flops / each_s / 1e12:,.0f} TFLOP/s" if case.flops else share
        print(f"  {1e6 * each_s:7.1f} us  {rate}  {error:.4f}  {name}", flush=True)
    if case.baseline:
        case.baseline(0)
        print(f"  {1e6 * time_s(case.baseline):7.1f} us  without it", flush=True)
    return DEFAULT in correct


def compile_all(cases: list[Case]) -> None:
    """Compiles all variants in threads, mostly without the GIL. A failure recurs in `report`."""
    if ON_GPU:
        # Synchronizing gives each thread the device's context.
        with ThreadPoolExecutor(os.cpu_count(), initializer=torch.cuda.synchronize) as threads:
            for case in cases:
                for variant in case.variants.values():
                    threads.submit(error_of, variant, case.expected)


GROUPS: dict[str, Callable[[], Iterator[Case]]] = {
    "products": lambda: (gemm_case(name, tokens) for tokens in (1, 32) for name in SHAPES),
    "small": lambda: (small_batch_case(name, tokens) for tokens in (1, 16, 64) for name in SHAPES),
    "prefill": lambda: map(prefill_case, SHAPES),
    "experts": moe_cases,
    "latent": mla_cases,
    "scan": lambda: scan_cases((1, 1), (1, 6), (16 if ON_GPU else 2, 1), (64 if ON_GPU else 3, 1)),
    "scan-prefill": lambda: scan_cases((1, 512), (1, 8192)) if ON_GPU else scan_cases((1, 90)),
    "lora": lambda: (
        lora_case(name, n) for n in ((1, 64, 2048) if ON_GPU else (3,)) for name in SHAPES
    ),
}
if ON_GPU:
    GROUPS |= {
        "packed": lambda: (packed_case(name, n) for n in (1, 4, 8, 16, 64) for name in SHAPES),
        "packed-prefill": lambda: (
            packed_case(name, n) for n in (256, 2048, 8192) for name in SHAPES
        ),
        "packed-experts": packed_moe_cases,
    }


def main(groups: list[str]) -> bool:
    if not set(groups) <= set(GROUPS):
        sys.exit(f"the groups are {', '.join(GROUPS)}, not {' '.join(groups)}")
    if ON_GPU and not torch.cuda.is_available():
        sys.exit("there is no GPU; TRITON_INTERPRET=1 runs the checks without one")
    ceiling, results = read_rate(DEVICE), []
    print(f"Time, share of {ceiling / 1e9:,.0f} GB/s, the worst row's error, and settings")
    for group in groups:
        cases = list(GROUPS[group]())
        compile_all(cases)
        results += [report(case, ceiling) for case in cases]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(GROUPS)))
