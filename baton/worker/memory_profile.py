"""Decides how large a node's KV pool is, and so how long a request may be."""

import logging
from dataclasses import replace
from math import ceil

import torch

from baton.core.errors import BatonError
from baton.core.kv import KVLayout
from baton.core.node import Limits
from baton.core.packed_ids import pack
from baton.core.request import Request, SamplingParams
from baton.core.settings import Device, EngineSettings, KVCacheDType
from baton.core.units import GIB, ceil_div, gib
from baton.engine.step import NewSequence, Span, Step
from baton.kernels.kv_layout import view_as_kv_cache
from baton.kernels.metadata import CUDNN_PREFILL_LENGTHS
from baton.kv_cache.tiers.host import SwapPolicy
from baton.models import flops
from baton.models.base import CausalLM, KVSpec
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.model_runner import ModelRunner

log = logging.getLogger(__name__)

CPU_POOL_BYTES = GIB
_CONTEXT_BYTES = 3 * GIB // 2  # the CUDA context, loaded kernels and graphs
_NCCL_BYTES = GIB  # an estimate of a communicator's buffers
# What a device computes while a byte is swapped: an H100 prefills at 580 TFLOP/s and copies 53 GB/s
_FLOPS_PER_BYTE = {Device.CUDA: 10_000, Device.CPU: 10}


def cuda_overhead_bytes(ranks: int) -> int:
    """What torch's allocator does not count, on each rank of a node."""
    return _CONTEXT_BYTES + (_NCCL_BYTES if ranks > 1 else 0)


def kv_layout_of(kv_spec: KVSpec, settings: EngineSettings) -> KVLayout:
    layers, _, kv_heads, head_dim, is_latent = kv_spec
    block_size, dtype = settings.block_size, settings.dtype
    plain = KVLayout(
        layers, kv_heads, head_dim, block_size, dtype.value, dtype.size_bytes, is_latent
    )
    if settings.kv_cache_dtype is not KVCacheDType.FP8:
        return plain
    if is_latent:
        raise BatonError("--kv-cache-dtype fp8 cannot hold a latent cache; leave the flag out")
    return plain.in_fp8()


def size_pool(
    model: CausalLM,
    vocabulary: GrammarCompiler,
    layout: KVLayout,
    limits: Limits,
    settings: EngineSettings,
    budget_bytes: int,
) -> tuple[int, Limits]:
    """Returns the number of blocks, and limits under which every request fits the pool.

    `layout` is this rank's. All ranks call it together, and get the same answer.
    """
    weight = model.output_embeddings
    if weight.is_cuda:
        spare_bytes = budget_bytes - _peak_bytes(model, vocabulary, layout, limits, settings)
        spare_bytes -= cuda_overhead_bytes(model.group.shard.size)
    else:
        spare_bytes = budget_bytes - sum(p.nbytes for p in model.parameters())
    affordable = max(spare_bytes, 0) // layout.block_bytes
    least = layout.blocks_for(settings.max_model_len or 2)
    needed = settings.num_gpu_blocks_override or least
    if affordable < needed:
        remedy = "raise --gpu-memory-utilization, " if weight.is_cuda else ""
        raise BatonError(
            f"too little memory: {needed:,} KV blocks take {gib(needed * layout.block_bytes)}, and "
            f"the model leaves {gib(max(spare_bytes, 0))} of this rank's {gib(budget_bytes)}; "
            f"{remedy}lower --max-model-len or --num-gpu-blocks-override, or run fewer nodes"
        )

    modest = min(
        max(CPU_POOL_BYTES // (layout.block_bytes * model.group.shard.size), least), affordable
    )
    num_blocks = settings.num_gpu_blocks_override or (affordable if weight.is_cuda else modest)
    num_blocks = model.group.min(num_blocks, weight.device)
    capacity = num_blocks * layout.block_size
    if capacity < 2:
        raise BatonError("a pool of one token fits no request; raise --num-gpu-blocks-override")
    if capacity < limits.max_model_len and not model.group.shard.rank:
        log.warning(
            f"the KV pool holds {capacity:,} tokens, so a request is limited to that many and not "
            f"to {limits.max_model_len:,}"
        )
    return num_blocks, replace(limits, max_model_len=min(capacity, limits.max_model_len))


def swap_policy(
    model: CausalLM, layout: KVLayout, limits: Limits, settings: EngineSettings
) -> SwapPolicy:
    """`layout` is this rank's. A step's worth of blocks is kept spare."""
    copies = 1 if settings.enable_prefix_caching else 2  # a cache saves what it evicts anyway
    swap_flops = copies * layout.block_bytes / layout.block_size * _FLOPS_PER_BYTE[settings.device]
    # In a sequence of n tokens, the average one attends to n / 2.
    shortest = 2 * (swap_flops - flops.per_token(model).total()) / flops.per_query_key_pair(model)
    return SwapPolicy(layout.blocks_for(limits.max_num_batched_tokens), max(ceil(shortest), 0))


def _peak_bytes(
    model: CausalLM,
    vocabulary: GrammarCompiler,
    layout: KVLayout,
    limits: Limits,
    settings: EngineSettings,
) -> int:
    """GPU memory at the height of the heaviest step, with a pool of one block."""
    block = model.output_embeddings.new_zeros(layout.block_bytes, dtype=torch.uint8)
    cache = view_as_kv_cache(block, layout)
    runner = ModelRunner(model, cache, limits, vocabulary, settings)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    runner.launch(_heaviest_step(layout, limits)).result()
    runner.warm_up_extensions()
    peak_bytes = torch.cuda.max_memory_reserved()
    del runner
    torch.cuda.empty_cache()
    return peak_bytes


def _heaviest_step(layout: KVLayout, limits: Limits) -> Step:
    """The whole token budget over the most sequences, all of which want a second look."""
    count = min(limits.max_num_seqs, limits.max_num_batched_tokens)
    size = min(ceil_div(limits.max_num_batched_tokens, count), limits.max_model_len)
    return dummy_step(layout, [size] * count)


def dummy_step(layout: KVLayout, sizes: list[int]) -> Step:
    """A step of made-up prompts. They all write to block 0, so the pool must not be in use."""
    params = SamplingParams(
        1,
        1.0,
        top_logprobs=1,
        processed_logprobs=True,
        min_p=0.1,
        repetition_penalty=2.0,
        presence_penalty=1.0,
    )
    return Step(
        tuple(NewSequence(row, Request(pack([0] * n), n, params)) for row, n in enumerate(sizes)),
        tuple(
            Span(row, 0, size, [0] * size, 0, [0] * layout.blocks_for(size), True)
            for row, size in enumerate(sizes)
        ),
    )


def warm_up(runner: ModelRunner, layout: KVLayout, limits: Limits) -> None:
    """Runs each kind of step once, so that no request waits for a kernel to compile or load."""
    longest = min(limits.max_num_batched_tokens, limits.max_model_len)
    widest = min(limits.max_num_batched_tokens, limits.max_num_seqs)
    lengths = {longest >> n for n in range(longest.bit_length())}
    lengths |= {length for length in CUDNN_PREFILL_LENGTHS if length <= longest}
    for sizes in ([1] * widest, *([length] for length in sorted(lengths, reverse=True))):
        runner.launch(dummy_step(layout, sizes)).result()
    runner.warm_up_extensions()
