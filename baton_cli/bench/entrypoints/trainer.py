"""Stands in for a trainer in `baton bench sleep`: it holds weights, and times the cluster."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPConnection
from itertools import pairwise
from urllib.parse import urlsplit

import psutil
import torch
from torch import Tensor

from baton.client import Cluster
from baton.core.errors import BatonError
from baton.core.settings import Device, LoadFormat
from baton.models.loader import load_model, weight_loaders
from baton_cli.bench.specs import SleepRound, TrainerSpec
from baton_cli.launch.child_process import ParentPipe, run_child

PROMPT = list(range(1, 129))


def used_bytes(device: Device) -> int:
    """By all processes, since memory that one has freed may live on in a peer."""
    if device is Device.CPU:
        memory = psutil.virtual_memory()
        return memory.total - memory.available
    cards = map(torch.cuda.mem_get_info, range(torch.cuda.device_count()))
    return sum(total - free for free, total in cards)


def pause_s(cluster: Cluster, weights: dict[str, Tensor]) -> float:
    """The longest gap in a stream that is kept through an update."""
    connection = HTTPConnection(urlsplit(cluster.url).netloc, timeout=600)
    body = {"prompt": PROMPT, "max_tokens": 1500, "ignore_eos": True, "stream": True}
    connection.request("POST", "/v1/completions", json.dumps(body))
    times_s, before = list[float](), f'"weight_version":"{cluster.weight_version}"'.encode()
    with connection.getresponse() as stream, ThreadPoolExecutor(1) as trainer:
        update = trainer.submit(cluster.update_weights, weights, mode="keep")
        for chunk in (line for line in stream if b"weight_version" in line):
            times_s.append(time.perf_counter())
            if before not in chunk:
                break
        else:
            update.result()
            raise BatonError("the stream was refused, or ended before the update")
        update.result()
    connection.close()
    return max(later - earlier for earlier, later in pairwise(times_s))


def one_round(
    cluster: Cluster, weights: dict[str, Tensor], device: Device, own_bytes: int
) -> SleepRound:
    cluster.generate([PROMPT], max_tokens=8)
    awake_bytes, started_s = used_bytes(device) - own_bytes, time.perf_counter()
    cluster.sleep()
    sleep_s, asleep_bytes = time.perf_counter() - started_s, used_bytes(device) - own_bytes
    started_s = time.perf_counter()
    cluster.wake()
    cluster.generate([PROMPT], max_tokens=1)
    wake_s = time.perf_counter() - started_s
    cluster.generate([PROMPT], max_tokens=8)  # so that the update is not blamed for a capture
    return SleepRound(awake_bytes, asleep_bytes, sleep_s, wake_s, pause_s(cluster, weights))


def main(parent: ParentPipe) -> None:
    spec = parent.receive(TrainerSpec)
    device, dtype = spec.engine.device, getattr(torch, spec.engine.dtype)
    model = load_model(
        replace(spec.config, quant_scheme=None), LoadFormat.DUMMY, 2, dtype, torch.device(device)
    )
    weights = {name: target.parts[0].view for name, target in weight_loaders(model).items()}
    own_bytes = used_bytes(device)
    parent.send(True)
    parent.receive(bool)
    parent.exit_with_parent()
    cluster = Cluster(spec.url)
    parent.send([one_round(cluster, weights, device, own_bytes) for _ in range(spec.rounds)])


if __name__ == "__main__":
    run_child(main)
