"""Derives the simulated nodes for a model on some hardware, from the model's config alone."""

import asyncio
from dataclasses import replace

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.settings import (
    DEFAULT_TOKEN_BUDGET,
    DType,
    EngineSettings,
    KVCacheDType,
    TransferSettings,
)
from baton.core.units import gib
from baton_cli.launch.child_process import query_child
from baton_cli.launch.specs import ProbeSpec
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.simulation.profile import CollectiveCost, Profile
from baton_cli.planner.specs import Hardware, RankFootprint, ShardsSpec


def shapes_on(
    hardware: Hardware, config: ModelConfig, engine: EngineSettings, max_ranks: int
) -> dict[int, NodeShape]:
    """Returns a node shape for each tensor-parallel size at which the model fits."""
    dtype = hardware.dtype if engine.dtype is DType.AUTO else engine.dtype
    if dtype.size_bytes != hardware.dtype.size_bytes:
        raise BatonError(
            f"--dtype is {dtype}, but {hardware.device_name} was measured in {hardware.dtype}; "
            f"give --hardware the output of baton bench roofline --dtype {dtype} --json"
        )
    budget = engine.max_num_batched_tokens or DEFAULT_TOKEN_BUDGET[hardware.device]
    probe = ProbeSpec(
        config, replace(engine, dtype=dtype, max_num_batched_tokens=budget), TransferSettings()
    )
    shards = asyncio.run(
        query_child(
            "baton_cli.planner.entrypoints.shards",
            ShardsSpec(probe, hardware, max_ranks),
            list[RankFootprint],
        )
    )
    if not (widest := shards[-1]).blocks:
        remedies = {
            "lower --max-model-len": engine.max_model_len,
            "lower --num-gpu-blocks-override": engine.num_gpu_blocks_override,
            "raise --gpu-memory-utilization": (
                engine.gpu_memory_utilization < EngineSettings.gpu_memory_utilization
            ),
            "raise --gpus and --gpus-per-host": True,
        }
        raise BatonError(
            f"the model does not fit: at tensor-parallel size {widest.ranks}, its weights take "
            f"{gib(widest.weights_bytes)} of each {hardware.device_name}'s "
            f"{gib(hardware.memory_bytes)}, and leave too little for a KV pool; "
            + ", or ".join(remedy for remedy, helps in remedies.items() if helps)
        )
    return {
        shard.ranks: NodeShape(
            _profile(hardware, shard, engine),
            shard.blocks * engine.block_size,
            engine.block_size,
            engine.max_num_seqs,
            budget,
            engine.max_model_len or config.max_positions,
            slo=engine.slo,
        )
        for shard in shards
        if shard.blocks
    }


def shape_on(hardware: Hardware, config: ModelConfig, engine: EngineSettings) -> NodeShape:
    """Returns the node shape for `engine.tensor_parallel_size`."""
    ranks = engine.tensor_parallel_size
    if not (shape := shapes_on(hardware, config, engine, ranks).get(ranks)):
        raise BatonError(f"{ranks} ranks do not divide this model's heads, which is not simulated")
    return shape


def _profile(hardware: Hardware, shard: RankFootprint, engine: EngineSettings) -> Profile:
    costs = shard.costs
    collectives = CollectiveCost.for_ranks(
        shard.ranks, costs.layers, shard.state_bytes, shard.logits_bytes
    )
    profile = Profile(hardware.device_name, costs, collectives)
    return profile.with_fp8_kv() if engine.kv_cache_dtype is KVCacheDType.FP8 else profile
