"""`baton bench models`: FP8 against unquantized weights, and experts and MLA against floors."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass, replace

from baton.checkpoint import hub
from baton.checkpoint.config import ModelConfig
from baton.checkpoint.quantization.scheme import FP8_AT_LOAD, QuantScheme
from baton.core.errors import BatonError
from baton.core.settings import EngineSettings, ModelSettings, TopologySettings
from baton.telemetry import logs
from baton_cli.bench.floors import LONG_PROMPT_TOKENS, Measurement, measure, measure_costs
from baton_cli.bench.harness import Report, Skipped, ask_child, column, running_cluster
from baton_cli.bench.timer import Decode, Prefill
from baton_cli.launch import launcher
from baton_cli.launch.launcher import LaunchPlan, ServeConfig

log = logging.getLogger(__name__)


@dataclass
class _Row(Measurement):
    """A measurement, and for FP8 weights its gain over unquantized ones."""

    speed_up: float | None = column("Speed-up", "{:.2f}", default=None)


def run(
    dense: str, experts: str, latent: str, checkpoint: ModelSettings, engine: EngineSettings
) -> Report:
    """Measures each part in turn. A part that fails does not stop the others."""
    logs.configure("bench")
    latent_config = ModelConfig.read(hub.fetch_metadata(latent, None))
    config = ServeConfig(dense, TopologySettings(mixed=1), checkpoint=checkpoint, engine=engine)
    dense_plan, experts_plan = map(launcher.prepare, (config, replace(config, model=experts)))
    long_prefill = Prefill(1, LONG_PROMPT_TOKENS[dense_plan.device_info.device])
    workloads: list[tuple[str, LaunchPlan, list[Decode | Prefill]]] = [
        ("dense", dense_plan, [Decode(1, 1024), long_prefill]),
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
        schemes = {plan.engine.dtype: None, "fp8": plan.config.quant_scheme or FP8_AT_LOAD}
        unquantized, quantized = (
            add(name := f"{kind}, {weights}", _measure(name, plan, scheme, works))
            for weights, scheme in schemes.items()
        )
        for before, row in zip(unquantized, quantized, strict=False):  # either may have failed
            row.speed_up = before.measured_ms / row.measured_ms
    report = Report.of_rows(launcher.describe(dense_plan), rows, skipped=skipped)
    return replace(report, succeeded=not skipped)


async def _measure(
    name: str, plan: LaunchPlan, scheme: QuantScheme | None, works: list[Decode | Prefill]
) -> list[_Row]:
    plan = replace(plan, config=replace(plan.config, quant_scheme=scheme))
    costs = await measure_costs(plan)
    async with running_cluster(plan) as timer:
        found = [await measure(timer, costs, work, f", {name}") for work in works]
    return [_Row(each.work, each.measured_ms, each.floor_ms) for each in found]
