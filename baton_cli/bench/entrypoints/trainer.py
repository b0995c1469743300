"""The mock trainer of `baton bench sleep`: it holds weights, and times the cluster."""

import asyncio
import json
import time
from dataclasses import replace
from itertools import pairwise

import psutil
import torch
from torch import Tensor

import baton.client.tensors  # noqa: F401  (the first update would import it during a timed stream)
from baton.checkpoint.config import ModelConfig
from baton.client import Cluster
from baton.core.errors import BatonError
from baton.core.settings import Device, EngineSettings, LoadFormat
from baton.models.loader import load_model
from baton.models.weight_names import weight_loaders
from baton_cli.api_client import COMPLETIONS, ApiClient
from baton_cli.bench.sleep import ROUNDS, SleepRound
from baton_cli.flags import ServerSettings
from baton_cli.launch.child_process import ParentPipe

PROMPT = list(range(1, 129))


def used_bytes(device: Device) -> int:
    """Returns the memory in use by all processes: a peer may keep alive what one has freed."""
    if device is Device.CPU:
        memory = psutil.virtual_memory()
        return memory.total - memory.available
    gpus = map(torch.cuda.mem_get_info, range(torch.cuda.device_count()))
    return sum(total - free for free, total in gpus)


async def pause_s(cluster: Cluster, weights: dict[str, Tensor]) -> float:
    """Updates the weights under a running stream, and returns the stream's longest gap."""
    body = {"prompt": PROMPT, "max_tokens": 1500, "ignore_eos": True, "stream": True}
    old_version, times_s = cluster.weight_version, []
    async with (
        ApiClient(ServerSettings(cluster.url)) as client,
        client.stream(COMPLETIONS, json.dumps(body).encode()) as chunks,
    ):
        update = asyncio.create_task(
            asyncio.to_thread(cluster.update_weights, weights, mode="keep")
        )
        version: str | None = old_version
        async for chunk in chunks:
            times_s.append(time.perf_counter())
            if (version := chunk.weight_version) != old_version:
                break
        await update
    if version == old_version:
        raise BatonError("the stream ended before the update")
    return max(later - earlier for earlier, later in pairwise(times_s))


def measure_round(
    cluster: Cluster, weights: dict[str, Tensor], device: Device, own_bytes: int
) -> SleepRound:
    """Times a sleep, a wake and an update. `own_bytes` were in use before the cluster started."""
    cluster.generate([PROMPT], max_tokens=8)
    awake_bytes, started_s = used_bytes(device) - own_bytes, time.perf_counter()
    cluster.sleep()
    sleep_s, asleep_bytes = time.perf_counter() - started_s, used_bytes(device) - own_bytes
    started_s = time.perf_counter()
    cluster.wake()
    cluster.generate([PROMPT], max_tokens=1)
    wake_s = time.perf_counter() - started_s
    cluster.generate([PROMPT], max_tokens=8)  # keeps graph capture out of the update's pause
    gap_s = asyncio.run(pause_s(cluster, weights))
    return SleepRound(awake_bytes, asleep_bytes, sleep_s, wake_s, gap_s)


def main(parent: ParentPipe, config: ModelConfig, engine: EngineSettings) -> None:
    device, dtype = engine.device, getattr(torch, engine.dtype)
    model = load_model(
        replace(config, quant_scheme=None), LoadFormat.DUMMY, 2, dtype, torch.device(device)
    )
    weights = {name: loader.parts[0].view for name, loader in weight_loaders(model).items()}
    own_bytes = used_bytes(device)
    parent.send(True)
    cluster = Cluster(parent.receive(str))
    parent.exit_with_parent()
    parent.send([measure_round(cluster, weights, device, own_bytes) for _ in range(ROUNDS)])
