"""`baton bench models`: quantized against plain weights, and experts and MLA against floors."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass, replace

from baton.checkpoint import hub
from baton.checkpoint.config import ModelConfig
from baton.checkpoint.quantization.formats import Layout, NumberType, PackedFormat
from baton.checkpoint.quantization.scheme import FP8_AT_LOAD, QuantScheme, for_all_modules
from baton.core.errors import BatonError
from baton.core.settings import Device, EngineSettings, LoadFormat, ModelSettings, TopologySettings
from baton.telemetry import logs
from baton_cli.bench.floors import LONG_PROMPT_TOKENS, Measurement, measure, measure_costs
from baton_cli.bench.harness import Report, Skipped, ask_child, column, running_cluster
from baton_cli.bench.timer import Decode, Prefill
from baton_cli.launch import launcher
from baton_cli.launch.launcher import LaunchPlan, ServeConfig

log = logging.getLogger(__name__)

_W4A16 = QuantScheme((for_all_modules(PackedFormat(Layout.GPTQ, NumberType.INT4, 128)),))


@dataclass
class _Row(Measurement):
    """A measurement, and for quantized weights its gain over unquantized ones."""

    speed_up: float | None = column("Speed-up", "{:.2f}", default=None)


def run(
    dense: str, experts: str, latent: str, checkpoint: ModelSettings, engine: EngineSettings
) -> Report:
    """Measures each part in turn. A part that fails does not stop the others."""
    logs.configure("bench")
    latent_config = ModelConfig.read(hub.fetch_metadata(latent, None))
    config = ServeConfig(dense, TopologySettings(mixed=1), checkpoint=checkpoint, engine=engine)
    dense_plan, experts_plan = map(launcher.prepare, (config, replace(config, model=experts)))
    device = dense_plan.device_info.device
    batch = [Decode(64, 2048)] if device is Device.CUDA else []
    workloads: list[tuple[str, LaunchPlan, list[Decode | Prefill]]] = [
        ("dense", dense_plan, [Decode(1, 1024), *batch, Prefill(1, LONG_PROMPT_TOKENS[device])]),
        ("experts", experts_plan, [Decode(32, 1024)]),
    ]
    rows, skipped = list[_Row](), list[Skipped]()

    def add(name: str, part: Coroutine[None, None, list[_Row]]) -> list[_Row]:
        try:
            found = asyncio.run(part)
        except BatonError as error:
            skipped.append(Skipped(name, str(error)))
            found = []
        log.info("%s", found or skipped[-1])  # an interrupted run still shows what it found
        rows.extend(found)
        return found

    add("latent attention", ask_child(list[_Row], "mla_decode", latent_config, dense_plan.engine))
    for kind, plan, works in workloads:
        unquantized = add(name := f"{kind}, {plan.engine.dtype}", _measure(name, plan, None, works))
        for scheme in _schemes(plan):
            quantized = add(name := f"{kind}, {scheme.name}", _measure(name, plan, scheme, works))
            for before, row in zip(unquantized, quantized, strict=False):  # either may have failed
                row.speed_up = before.measured_ms / row.measured_ms
    report = Report.of_rows(launcher.describe(dense_plan), rows, skipped=skipped)
    return replace(report, succeeded=not skipped)


def _schemes(plan: LaunchPlan) -> list[QuantScheme]:
    """Returns the checkpoint's own scheme, or else FP8. Only random weights can be made INT4."""
    if plan.config.quant_scheme:
        return [plan.config.quant_scheme]
    is_random = plan.serve_config.checkpoint.load_format is LoadFormat.DUMMY
    return [FP8_AT_LOAD, _W4A16] if is_random else [FP8_AT_LOAD]


async def _measure(
    name: str, plan: LaunchPlan, scheme: QuantScheme | None, works: list[Decode | Prefill]
) -> list[_Row]:
    plan = replace(plan, config=replace(plan.config, quant_scheme=scheme))
    costs = await measure_costs(plan)
    async with running_cluster(plan) as timer:
        found = [await measure(timer, costs, work, f", {name}") for work in works]
    return [_Row(each.work, each.measured_ms, each.floor_ms) for each in found]
