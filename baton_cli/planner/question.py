"""Checks what `baton plan` was asked, and reads the model, the hardware and the workload."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import count
from math import ceil
from typing import Self

from baton.checkpoint import hub
from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.settings import Device, EngineSettings, ModelSettings
from baton.core.slo import Slo
from baton_cli.planner.output_files import check_plot
from baton_cli.planner.settings import LoadSettings, PlanSettings, WorkloadSettings
from baton_cli.planner.simulation.hardware import find_hardware
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.simulation.shapes import shapes_on
from baton_cli.planner.specs import Hardware
from baton_cli.planner.traces import TracedRequest
from baton_cli.planner.workload import TOKENS_PER_PREFIX_ID, Workload

_FIXED_REQUESTS = 10_000  # arrivals to draw for fixed lengths
_NOT_SIMULATED = (
    "swap_space",
    "speculative_config",
    "enforce_eager",
    "enable_expert_parallel",
    "distributed_backend",
)


@dataclass(frozen=True)
class Question:
    model: str
    wanted: PlanSettings
    checkpoint: ModelSettings
    engine: EngineSettings
    gpus: int
    hardware: Hardware
    slo: Slo
    trace: list[TracedRequest]
    shapes: dict[int, NodeShape]  # by tensor-parallel size

    @classmethod
    def of(
        cls,
        model: str,
        wanted: PlanSettings,
        workload: WorkloadSettings,
        checkpoint: ModelSettings,
        engine: EngineSettings,
    ) -> Self:
        if not (wanted.gpus and wanted.hardware and wanted.slo):
            missing = [name for name in ("gpus", "hardware", "slo") if not getattr(wanted, name)]
            raise BatonError(
                f"--{missing[0]} is needed, as in --gpus 8 --hardware h100 --slo ttft=1s,tpot=15ms"
            )
        for name in _NOT_SIMULATED:
            if getattr(engine, name) != getattr(EngineSettings, name):
                raise BatonError(f"--{name.replace('_', '-')} is not simulated; leave it out")
        if engine.tensor_parallel_size > 1:
            raise BatonError("a plan chooses --tensor-parallel-size; cap it with --gpus-per-host")
        slo, hardware = Slo.parse(wanted.slo), find_hardware(wanted.hardware)
        if engine.device not in (Device.AUTO, hardware.device):
            raise BatonError(f"--device is {engine.device}, but --hardware is not; leave it out")
        engine = replace(engine, slo=None)  # a layout says whether its nodes get it
        trace = _trace(workload, engine.enable_prefix_caching)
        folder = hub.fetch_metadata(model, checkpoint.revision)
        config = ModelConfig.read(folder, checkpoint.hf_overrides, checkpoint.quantization)
        config.check_max_model_len(engine.max_model_len)
        check_plot(wanted.plot)

        gpus, per_host = wanted.gpus, wanted.gpus_per_host
        most_ranks = min(gpus, per_host) if hardware.device is Device.CUDA else 1
        shapes = shapes_on(hardware, config, engine, most_ranks)
        # Any other size would leave GPUs over on each host.
        even = {ranks: shape for ranks, shape in shapes.items() if per_host % ranks == 0}
        shapes = even if gpus > per_host and even else shapes
        return cls(model, wanted, checkpoint, engine, gpus, hardware, slo, trace, shapes)


def _trace(wanted: WorkloadSettings, caches_prefixes: bool) -> list[TracedRequest]:
    """What `baton bench serve` would send with the same flags."""
    load = LoadSettings(
        wanted.trace, limit=wanted.limit, scale=wanted.scale, request_rate=1, seed=0
    )
    if wanted.input_len and wanted.output_len and not wanted.trace:
        lengths = replace(load, input_len=wanted.input_len, output_len=wanted.output_len)
        return Workload(replace(lengths, limit=wanted.limit or _FIXED_REQUESTS)).requests
    if wanted.input_len or wanted.output_len or not wanted.trace:
        raise BatonError("give either --trace FILE, or both --input-len and --output-len")

    numbers = defaultdict[tuple[int, int], int](count().__next__)

    def prefix_ids(request: TracedRequest) -> tuple[int, ...]:
        """One for each piece of the scaled prompt, after the id of the stretch that it ends in."""
        ids = request.prefix_ids if caches_prefixes else ()
        tokens = min(request.prompt_tokens, len(ids) * wanted.scale * TOKENS_PER_PREFIX_ID)
        pieces = range(1, ceil(tokens / TOKENS_PER_PREFIX_ID) + 1)
        return tuple(numbers[ids[min(ceil(n / wanted.scale), len(ids)) - 1], n] for n in pieces)

    return [replace(request, prefix_ids=prefix_ids(request)) for request in Workload(load).requests]
