"""`baton bench lora`: decode steps with idle slots and with adapters, against the base's."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from baton.core.settings import Device
from baton_cli.bench.harness import Report, ask_child, column, running_cluster
from baton_cli.bench.timer import ClusterTimer, Decode
from baton_cli.launch import launcher
from baton_cli.launch.launcher import LaunchPlan, ServeConfig

_ADAPTERS, _RANK = 8, 16
_WORKLOADS = {
    Device.CUDA: (Decode(64, 2048), Decode(1, 1024)),
    Device.CPU: (Decode(8, 128), Decode(1, 128)),
}


@dataclass
class _Row:
    """One workload in one setting."""

    work: str = column("Work")
    setting: str = column("Setting")
    step_ms: float = column("Step", "{:,.3f} ms")
    speed: float = column("Of the base's speed", "{:.3f}")


def run(config: ServeConfig) -> Report:
    plan = launcher.prepare(config)
    with TemporaryDirectory() as folder:
        return asyncio.run(_measure(plan, Path(folder)))


async def _measure(plan: LaunchPlan, folder: Path) -> Report:
    workloads = _WORKLOADS[plan.device_info.device]
    names = [f"adapter-{index}" for index in range(_ADAPTERS)]
    folders = [folder / name for name in names]
    size_bytes = await ask_child(int, "random_adapters", plan.config, folders, _RANK)

    async def time_ms(timer: ClusterTimer, models: Sequence[str] = ()) -> list[float]:
        return [1e3 * (await timer.time_decode(work, models)).step_s for work in workloads]

    async with running_cluster(plan, enable_lora=False) as timer:
        times_ms = {"Without --enable-lora": (base_ms := await time_ms(timer))}
    slots = {"max_loras": _ADAPTERS, "max_lora_rank": _RANK}
    async with running_cluster(plan, enable_lora=True, **slots) as timer:
        for name, path in zip(names, folders, strict=True):
            body = json.dumps({"lora_name": name, "lora_path": str(path)}).encode()
            await timer.client.record("/v1/load_lora_adapter", body)
        times_ms["No adapter in use"] = await time_ms(timer)
        times_ms["Every stream has an adapter"] = await time_ms(timer, names)
    rows = [
        _Row(str(work), setting, each_ms[index], base_ms[index] / each_ms[index])
        for index, work in enumerate(workloads)
        for setting, each_ms in times_ms.items()
    ]
    caption = f"{_ADAPTERS} adapters of rank {_RANK}, of {size_bytes / 1e6:,.1f} MB each"
    return Report.of_rows(launcher.describe(plan), rows, caption, adapter_bytes=size_bytes)
