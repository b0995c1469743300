"""What `baton bench roofline` times on a GPU, checked without one."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from baton.core.node import NodeRole
from baton.core.settings import Device
from baton_cli.bench import roofline
from baton_cli.bench.harness import Skipped
from baton_cli.bench.timer import Decode, DecodeTiming, DoesNotFitError, Prefill
from baton_cli.planner.simulation.profile import ModelCosts


class FakeTimer:
    """A cluster on which a step takes 5 ms, a prompt token 1 ms, and a batch of 64 has no room."""

    max_model_len = 4097

    def __init__(self):
        self.workloads, self.idle_shares = [], []

    async def time_prefill(self, work):
        self.workloads.append(work)
        return work.prompt_tokens / 1e3

    async def time_decode(self, work):
        self.workloads.append(work)
        if work.batch == 64:
            raise DoesNotFitError("no room")
        self.idle_shares.append(work.batch / 1000)
        return DecodeTiming(0.005, work.batch * work.prompt_tokens)


def test_a_gpu_gets_the_documented_workloads_and_one_that_does_not_fit_is_skipped(monkeypatch):
    timers, nodes = [], [SimpleNamespace(role=NodeRole.PREFILL)]
    device_info = SimpleNamespace(device=Device.CUDA)
    plan = SimpleNamespace(device_info=device_info, assignments=nodes, serve_config=None)

    @asynccontextmanager
    async def running_cluster(_):
        timers.append(FakeTimer())
        yield timers[-1]

    monkeypatch.setattr(roofline, "running_cluster", running_cluster)
    monkeypatch.setattr(roofline, "with_mixed_nodes", lambda _: plan)
    monkeypatch.setattr(roofline.launcher, "prepare", lambda _: plan)
    results = asyncio.run(roofline.time_clusters(plan, ModelCosts(*[1] * 9)))

    mixed, pair = (timer.workloads for timer in timers)
    assert mixed == [Prefill(1, 4096, runs=5), Decode(256, 1024, temperature=0.8, top_p=0.95)]
    assert pair[:4] == [Decode(1, 1024), Prefill(1, 4096), Decode(64, 2048), Prefill(16, 512)]
    assert pair[4:] == [Prefill(1, 128, runs=21)]
    assert Skipped("Decode, batch 64, after 2,048 tokens", "no room") in results
    figures = {each.json_key: each.value for each in results[-4:-1]}
    expected = {"hand_off": 1, "first_token_steps": 128 / 5, "idle_share": 0.256}
    assert figures == pytest.approx(expected)
