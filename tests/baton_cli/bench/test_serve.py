import json
import subprocess

import pytest

from baton.core.errors import BatonError
from baton.core.slo import Slo
from baton_cli.bench.load import RequestTiming
from baton_cli.bench.serve import LoadSummary
from baton_cli.planner.settings import LoadSettings
from baton_cli.planner.workload import Workload
from tests.support.server import BATON, environment


@pytest.fixture
def trace(tmp_path):
    rows = [(0, 1000, [1, 2]), (1000, 1100, [1, 3, 4]), (4000, 40, [5]), (9000, 1, [6])]
    names = ("timestamp", "input_length", "hash_ids")
    lines = (json.dumps(dict(zip(names, row, strict=True), output_length=20)) for row in rows)
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    return tmp_path / "trace.jsonl"


def test_scaled_prompts_share_exactly_the_traces_prefixes(trace):
    workload = Workload(LoadSettings(trace, limit=3, scale=0.25, seed=0))
    first, second, third = map(workload.prompt, range(len(workload.requests)))
    assert (len(first), len(second), len(third)) == (250, 275, 10)
    assert first[:128] == second[:128]
    assert first[128] != second[128]
    assert first[0] != third[0]


@pytest.mark.parametrize(
    ("pace", "arrivals_s"),
    [({}, [0, 1, 4]), ({"request_rate": 2}, [0, 0.25, 1]), ({"concurrency": 2}, [0, 0, 0])],
)
def test_a_trace_keeps_its_bursts_at_any_rate(trace, pace, arrivals_s):
    requests = Workload(LoadSettings(trace, limit=3, **pace)).requests
    assert [request.arrival_s for request in requests] == arrivals_s


def test_fixed_lengths_come_at_the_rate_asked_for():
    requests = Workload(LoadSettings(limit=4000, request_rate=40, seed=0)).requests
    assert requests[-1].arrival_s == pytest.approx(100, rel=0.05)


def test_the_figures_of_a_run_worked_out_by_hand():
    outcomes = [
        RequestTiming(0, 10, 3, [1, 2, 3]),
        RequestTiming(1, 30, 5, [4, 10]),  # its last chunk held four tokens
        RequestTiming(2, 99, error="HTTP 500", failed_s=20),
    ]
    summary = LoadSummary.of(outcomes, Slo.parse("TTFT = 5s, tpot=1200ms"))
    assert (summary.ttft.p50_ms, summary.ttft.p99_ms) == (2000, 2980)
    assert (summary.tpot.p50_ms, summary.tpot.p99_ms) == (1250, 1495)
    assert (summary.gap.p50_ms, summary.errors) == (1000, {"HTTP 500": 1})
    assert (summary.prompt_tokens_per_s, summary.output_tokens_per_s) == (2, 0.4)
    assert (summary.goodput_per_s, summary.slo_share) == (0.05, 1 / 3)


@pytest.mark.parametrize("text", ["ttft=1", "e2e=1s", "ttft=1s,ttft=2s", "tpot=1,5ms"])
def test_an_unclear_target_is_refused(text):
    with pytest.raises(BatonError, match="with units"):
        Slo.parse(text)


def bench(server, folder, flags):
    command = [*BATON, "bench", "serve", "--url", server.url, "--json", "out.json", *flags.split()]
    run = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    return run, json.loads((folder / "out.json").read_text())


@pytest.mark.model
def test_a_real_server_is_loaded_at_a_concurrency(tiny_server, tmp_path):
    flags = "--vocab-size 256 --limit 6 --concurrency 2 --output-len 9 --slo ttft=600s --plot p.png"
    run, results = bench(tiny_server, tmp_path, flags)
    assert (run.returncode, results["errors"], results["slo_share"]) == (0, {}, 1)
    assert [outcome["output_tokens"] for outcome in results["outcomes"]] == [9] * 6
    spans = [(outcome["sent_s"], outcome["chunks_s"][-1]) for outcome in results["outcomes"]]
    assert max(sum(a <= sent < b for a, b in spans) for sent, _ in spans) <= 2
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert "Time to first token" in run.stdout


@pytest.mark.model
def test_refused_requests_are_errors_and_not_speed(tiny_server, tmp_path):
    run, results = bench(tiny_server, tmp_path, "--vocab-size 256 --limit 2 --input-len 5000")
    assert (run.returncode, results["requests_per_s"], results["ttft"]) == (1, 0, None)
    assert '2 x "HTTP 400' in run.stdout
