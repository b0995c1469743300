"""A child process that sizes a model's ranks from its config, at each tensor-parallel size."""

from dataclasses import replace

import torch

from baton.core.kv import KVLayout
from baton.core.settings import Device
from baton.core.shard import Shard
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.layers.linear import Linear
from baton.models import flops
from baton.models.base import CausalLM
from baton.models.loader import build_on_meta, weight_size_bytes
from baton.worker.memory_profile import CPU_POOL_BYTES, cuda_overhead_bytes
from baton_cli.launch.child_process import ParentPipe, run_child
from baton_cli.launch.specs import ProbeSpec
from baton_cli.planner.entrypoints.costs import count_costs, layout_on
from baton_cli.planner.specs import RankFootprint, ShardsSpec

_LOGITS_COPIES = 8  # float32 copies made by logits processors and log-probabilities


def shards(spec: ShardsSpec) -> list[RankFootprint]:
    """Returns a footprint for each size that divides the heads evenly.

    At other sizes a node would wait for its slowest rank, which is not simulated.
    """
    config = spec.probe.config
    max_len = spec.probe.engine.max_model_len or config.max_positions
    _, heads, kv_heads, *_ = build_on_meta(config, max_len, torch.device("cpu")).kv_spec
    return [
        _footprint(spec, Shard(0, ranks))
        for ranks in range(1, spec.max_ranks + 1)
        if heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)
    ]


def _footprint(spec: ShardsSpec, shard: Shard) -> RankFootprint:
    config, engine, hardware = spec.probe.config, spec.probe.engine, spec.hardware
    model = build_on_meta(config, 1, torch.device("cpu"), TensorParallelGroup(shard))
    rates = hardware.read_bytes_per_s, hardware.flops_per_s, hardware.flops_per_s
    costs, dtype = count_costs(spec.probe, *rates, shard), getattr(torch, engine.dtype)
    costs = replace(costs, attention_flops_per_pair=flops.executed_per_query_key_pair(model))
    weights_bytes = weight_size_bytes(model, dtype)
    blocks = _blocks(spec, model, weights_bytes, layout_on(shard, model, engine))
    state_bytes = model.output_embeddings.shape[1] * dtype.itemsize
    return RankFootprint(
        shard.size, costs, weights_bytes, blocks, state_bytes, config.vocab_size * dtype.itemsize
    )


def _blocks(spec: ShardsSpec, model: CausalLM, weights_bytes: int, layout: KVLayout) -> int:
    """Returns the size of a rank's KV pool in blocks, or 0 if the node would not start."""
    engine = spec.probe.engine
    spare_bytes = spec.hardware.memory_bytes - weights_bytes
    if spec.hardware.device is Device.CUDA:
        spare_bytes -= int((1 - engine.gpu_memory_utilization) * spec.hardware.memory_bytes)
        spare_bytes -= cuda_overhead_bytes(model.group.shard.size)
        spare_bytes -= _activation_bytes(spec.probe, model)
    blocks = max(spare_bytes, 0) // layout.block_bytes
    min_blocks = layout.blocks_for(engine.max_model_len or 2)
    if blocks < (engine.num_gpu_blocks_override or min_blocks):
        return 0
    if spec.hardware.device is Device.CPU:
        blocks = min(max(CPU_POOL_BYTES // layout.block_bytes, min_blocks), blocks)
    return engine.num_gpu_blocks_override or blocks


def _activation_bytes(spec: ProbeSpec, model: CausalLM) -> int:
    """Estimates the peak activation memory that a node measures when it starts."""
    engine, hidden_size = spec.engine, model.output_embeddings.shape[1]
    assert engine.max_num_batched_tokens
    widest = max(len(m.weight) for m in model.modules() if isinstance(m, Linear))
    token_bytes = (2 * widest + 4 * hidden_size) * engine.dtype.size_bytes
    logits_bytes = engine.max_num_seqs * spec.config.vocab_size * 4 * _LOGITS_COPIES
    return engine.max_num_batched_tokens * token_bytes + logits_bytes


def main(parent: ParentPipe) -> None:
    spec = parent.receive(ShardsSpec)
    parent.exit_with_parent()
    parent.send(shards(spec))


if __name__ == "__main__":
    run_child(main)
