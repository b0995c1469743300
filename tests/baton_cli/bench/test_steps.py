import json

import pytest
from typer.testing import CliRunner

from baton.core.errors import BatonError
from baton.core.slo import Slo
from baton.engine.step_cost import StepLoad
from baton_cli.bench import steps
from baton_cli.bench.load import RequestTiming
from baton_cli.main import app
from baton_cli.planner.simulation.profile import LLAMA_8B_ON_H100
from baton_cli.planner.simulation.shapes import NodeShape
from baton_cli.planner.traces import TracedRequest
from tests.support.checkpoints import LLAMA_8B


@pytest.fixture
def bench(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    shape = NodeShape(LLAMA_8B_ON_H100, 400_000, block_size=512)
    monkeypatch.setattr(steps, "shape_on", lambda *_: shape)  # it takes seconds

    def run(flags):
        words = f"bench steps {tmp_path} --hardware h100 --limit 12 --output-len 32 {flags}".split()
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    return run


@pytest.mark.model
def test_each_row_is_measured_with_its_own_step_size(bench):
    found = json.loads(bench("--chunk-sizes 128,8192 --json"))
    sized, small, whole = found["rows"]
    assert found["simulated"]
    assert found["gap_within_target"]
    assert small["p99_gap_ms"] < sized["p99_gap_ms"] <= 15
    prompt_ms = 1e3 * LLAMA_8B_ON_H100.predict_s(StepLoad().plus(0, 8192))
    assert whole["p99_gap_ms"] == pytest.approx(prompt_ms, rel=0.02)


@pytest.mark.model
def test_the_table_names_each_step_size(bench, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    rows = [line for line in bench("--chunk-sizes 8192").splitlines() if line.startswith("│")]
    assert [row.split("│")[1].strip() for row in rows] == ["Sized", "8,192 tokens"]


def test_the_goodput_of_a_plain_queue_is_found():
    """With 0.1 s of service, the 90th of 100 evenly spaced requests waits 89 * (0.1 - 1 / rate)."""

    def play(trace):
        timings, done_s = [], 0.0
        for request in trace:
            done_s = max(done_s, request.arrival_s) + 0.1
            timings.append(RequestTiming(request.arrival_s, 1, 2, [done_s, done_s + 0.01]))
        return timings, [0.01]

    trace = [TracedRequest(n, 1, 2) for n in range(100)]
    found = steps.find_goodput(None, play, trace, Slo.parse("ttft=4.55s,tpot=15ms"))
    assert 20 / 1.02 < found.goodput <= 20
    assert found.p90_ttft_ms == pytest.approx(1e3 * (0.1 + 89 * (0.1 - 1 / found.goodput)))
    assert found.p90_tpot_ms == pytest.approx(10)


@pytest.mark.model
def test_a_goodput_that_decoding_limits_is_found(bench):
    flags = "--input-len 512 --output-len 256 --slo tpot=6.6ms --chunk-sizes 2048 --json"
    assert all(0 < row["goodput"] < 10 for row in json.loads(bench(flags))["rows"])


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--slo ttft=1s", "needs a tpot"),
        ("--chunk-sizes 0,x", "counts of"),
        ("--input-len 16", "raise --limit"),
    ],
)
def test_bad_input_is_named(bench, flags, complaint):
    with pytest.raises(BatonError, match=complaint):
        bench(flags)
