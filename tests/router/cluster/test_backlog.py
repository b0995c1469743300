"""Envelopes are handled at once, unless the router is behind."""

import asyncio
from types import SimpleNamespace

import pytest

from router.cluster import backlog


@pytest.mark.parametrize(
    ("work_s", "pause_s", "expected"),
    [
        pytest.param(0.005, 0.0, [[1], [2, 3]], id="behind"),
        pytest.param(0.005, 0.01, [[1], [2], [3]], id="keeping-up"),
        pytest.param(0.0001, 0.0, [[1], [2], [3]], id="small-steps"),
    ],
)
def test_only_envelopes_that_were_waiting_behind_much_work_are_batched(
    monkeypatch, work_s, pause_s, expected
):
    clock = SimpleNamespace(now_s=1.0)
    clock.monotonic = clock.thread_time = lambda: clock.now_s
    monkeypatch.setattr(backlog, "time", clock)

    async def run():
        batches, has_all = [], asyncio.Event()

        def handle(items):
            batches.append(items)
            clock.now_s += work_s
            if 3 in items:
                has_all.set()

        queue = backlog.Backlog(handle)
        queue.add(1)
        await asyncio.sleep(0)
        clock.now_s += pause_s
        queue.add(2)
        queue.add(3)
        await has_all.wait()
        return batches

    assert asyncio.run(run()) == expected
