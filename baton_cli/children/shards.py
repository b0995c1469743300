"""Works out from a model's config what one rank would hold and do, at each tensor-parallel size."""

from dataclasses import replace

import torch

from baton.core.settings import Device, EngineSettings
from baton.engine.sizing import CPU_POOL_BYTES, CUDA_OVERHEAD_BYTES, layout_of
from baton.models.base import CausalModel
from baton.models.deepseek_v3 import DeepseekV3
from baton.models.layers import Linear
from baton.models.loader import outline
from baton_cli.children.costs import count
from baton_cli.children.pipes import Parent, run_child
from baton_cli.children.specs import Costs, Shard, ShardsSpec

_LOGITS_COPIES = 8  # in float32, that rules and log-probabilities make of a step's logits


def shards(spec: ShardsSpec) -> list[Shard]:
    config, engine, hardware = spec.probe.config, spec.probe.engine, spec.hardware
    model = outline(config, engine.max_model_len or config.max_positions, torch.device("cpu"))
    whole = count(spec.probe, hardware.read_bytes_per_s, hardware.flops_per_s, hardware.flops_per_s)
    if isinstance(model, DeepseekV3):  # its kernels work on the latent, and a floor does not
        layers, heads, _, head_dim, _ = model.geometry
        flops = layers * heads * 2 * (head_dim + model.config.kv_lora_rank)
        whole = replace(whole, attention_flops_per_pair=flops)
    heads, kv_heads = model.geometry.heads, model.geometry.kv_heads
    return [
        _shard(spec, model, whole, ranks)
        for ranks in range(1, spec.most_ranks + 1)
        if heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)
    ]


def _shard(spec: ShardsSpec, model: CausalModel, whole: Costs, ranks: int) -> Shard:
    """Weights are divided evenly. So are KV heads, down to one, which ranks then copy."""
    engine, size_bytes = spec.probe.engine, spec.probe.engine.dtype.size_bytes
    geometry = model.geometry._replace(kv_heads=max(model.geometry.kv_heads // ranks, 1))
    layout = layout_of(geometry, engine)
    costs = replace(
        whole,
        step_weight_bytes=whole.step_weight_bytes // ranks,
        expert_bytes=whole.expert_bytes // ranks,
        kv_bytes_per_token=layout.block_bytes // layout.block_size,
        layer_flops_per_token=whole.layer_flops_per_token // ranks,
        head_flops=whole.head_flops // ranks,
        attention_flops_per_pair=whole.attention_flops_per_pair // ranks,
    )
    weights_bytes = sum(weight.numel() for weight in model.parameters()) * size_bytes // ranks
    spare_bytes = spec.hardware.memory_bytes - weights_bytes
    if spec.hardware.device is Device.CUDA:
        spare_bytes -= int((1 - engine.gpu_memory_utilization) * spec.hardware.memory_bytes)
        spare_bytes -= CUDA_OVERHEAD_BYTES + _activation_bytes(model, engine, ranks)
    blocks = max(spare_bytes, 0) // layout.block_bytes
    least = layout.blocks_for(engine.max_model_len or 2)
    if blocks < (engine.num_gpu_blocks_override or least):
        blocks = 0
    elif engine.num_gpu_blocks_override:
        blocks = engine.num_gpu_blocks_override
    elif spec.hardware.device is Device.CPU:
        blocks = min(max(CPU_POOL_BYTES // layout.block_bytes, least), blocks)
    vocab_size, hidden_size = model.output_embeddings.shape
    return Shard(
        ranks, costs, weights_bytes, blocks, hidden_size * size_bytes, vocab_size * size_bytes
    )


def _activation_bytes(model: CausalModel, engine: EngineSettings, ranks: int) -> int:
    """An estimate of what a node measures as it starts: the height of its heaviest step."""
    assert engine.max_num_batched_tokens
    vocab_size, hidden_size = model.output_embeddings.shape
    widest = max(len(m.weight) for m in model.modules() if isinstance(m, Linear))
    token_bytes = (2 * widest // ranks + 4 * hidden_size) * engine.dtype.size_bytes
    logits_bytes = engine.max_num_seqs * vocab_size * 4 * _LOGITS_COPIES
    return engine.max_num_batched_tokens * token_bytes + logits_bytes


def main(parent: Parent) -> None:
    spec = parent.read(ShardsSpec)
    parent.watch()
    parent.report(shards(spec))


if __name__ == "__main__":
    run_child(main)
