"""`baton bench models`: FP8 against unquantized weights, and experts and MLA against floors."""

import asyncio
import logging
from collections.abc import AsyncIterator
from dataclasses import asdict, replace

from baton.checkpoint import hub
from baton.checkpoint.config import ModelConfig
from baton.checkpoint.quantization import Fp8Scheme
from baton.core.errors import BatonError
from baton_cli.bench.floors import LONG_PROMPT_TOKENS, Measurement, Skipped, measure, measure_costs
from baton_cli.bench.harness import Report, make_table, running_cluster
from baton_cli.bench.timer import Decode, Prefill
from baton_cli.launch import launcher
from baton_cli.launch.child_process import query_child
from baton_cli.launch.launcher import LaunchPlan, ServeConfig
from baton_cli.launch.specs import ProbeSpec

log = logging.getLogger(__name__)

_DECODE, _PREFILL = "decode, batch {batch}", "prefill, {prompt_tokens:,} tokens"
_Result = tuple[Measurement | Skipped, float | None]  # with its speed-up over unquantized weights


def run(config: ServeConfig, experts_model: str, mla_model: str) -> Report:
    mla_config = ModelConfig.read(hub.fetch_metadata(mla_model, None))
    dense, experts = (launcher.prepare(c) for c in (config, replace(config, model=experts_model)))
    rows, skipped, cells = list[object](), list[Skipped](), list[tuple[str, ...]]()

    async def collect() -> None:
        async for row, speed_up in _measure_all(dense, experts, mla_config):
            log.info("%s", row)  # an interrupted run still shows what it found
            if isinstance(row, Skipped):
                skipped.append(row)
                cells.append((row.work, f"Failed: {row.reason}"))
            else:
                rows.append(asdict(row) | {"speed_up": speed_up})
                gain = f"{speed_up:.2f}" if speed_up else ""
                cells.append((row.work, f"{row.measured_ms:,.3f} ms", f"{row.share:.2f}", gain))

    asyncio.run(collect())
    cluster = launcher.describe(dense)
    table = make_table(("Work", "Measured", "Floor / measured", "Speed-up"), cells, cluster)
    return Report({"cluster": cluster, "rows": rows, "skipped": skipped}, [table], not skipped)


async def _measure_all(
    dense: LaunchPlan, experts: LaunchPlan, mla_config: ModelConfig
) -> AsyncIterator[_Result]:
    """Yields each result as it is found. A part that fails does not stop the others."""
    spec = ProbeSpec(mla_config, dense.engine, dense.serve_config.transfer)
    try:
        for row in await query_child(
            "baton_cli.bench.entrypoints.mla_decode", spec, list[Measurement]
        ):
            yield row, None
    except BatonError as error:
        yield Skipped("Latent attention", str(error)), None

    long_prefill = Prefill(1, LONG_PROMPT_TOKENS[dense.device_info.device])
    workloads: list[tuple[str, LaunchPlan, dict[str, Decode | Prefill]]] = [
        ("Dense", dense, {_DECODE: Decode(1, 1024), _PREFILL: long_prefill}),
        ("Experts", experts, {_DECODE: Decode(32, 1024)}),
    ]
    for kind, plan, works in workloads:
        unquantized: list[Measurement] = []
        for scheme in (None, plan.config.quant_scheme or Fp8Scheme()):
            name = f"{kind}, {'fp8' if scheme else plan.engine.dtype}"
            variant = replace(plan, config=replace(plan.config, quant_scheme=scheme))
            try:
                costs = await measure_costs(variant)
                async with running_cluster(variant) as timer:
                    rows = [
                        await measure(timer, costs, f"{name}: {k}", v) for k, v in works.items()
                    ]
            except BatonError as error:
                yield Skipped(name, str(error)), None
                continue
            for index, row in enumerate(rows):
                yield row, unquantized[index].measured_ms / row.measured_ms if unquantized else None
            unquantized = rows
