"""Asks a child process for the simulated nodes of a model on some hardware."""

import asyncio
from dataclasses import dataclass, replace

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.settings import DEFAULT_TOKEN_BUDGET, DType, EngineSettings
from baton_cli.launch.child_process import query_child
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.specs import Hardware


@dataclass(frozen=True)
class ShapesSpec:
    """Asks for a model's node shapes, at tensor-parallel sizes up to `max_ranks`."""

    hardware: Hardware
    config: ModelConfig
    engine: EngineSettings  # with the dtype decided
    token_budget: int
    max_ranks: int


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
    spec = ShapesSpec(hardware, config, replace(engine, dtype=dtype), budget, max_ranks)
    module = "baton_cli.planner.entrypoints.shapes"
    return asyncio.run(query_child(module, spec, dict[int, NodeShape]))


def shape_on(hardware: Hardware, config: ModelConfig, engine: EngineSettings) -> NodeShape:
    """Returns the node shape for `engine.tensor_parallel_size`."""
    ranks = engine.tensor_parallel_size
    if not (shape := shapes_on(hardware, config, engine, ranks).get(ranks)):
        raise BatonError(f"{ranks} ranks do not divide this model's heads, which is not simulated")
    return shape
