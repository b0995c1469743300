"""`baton bench serve` against servers that stream in other ways than Baton, or fail."""

import json
import signal
import subprocess

import pytest

from baton.core.errors import BatonError
from baton_cli.bench import serve
from baton_cli.bench.load import RequestTiming
from baton_cli.bench.settings import ReportSettings
from baton_cli.flags import ServerSettings
from baton_cli.planner.settings import LoadSettings
from tests.support.scripted_server import chunk, scripted_server, usage
from tests.support.server import BATON, environment

WHOLE = [chunk("a"), chunk("b"), chunk("c", "length"), usage(3)]


@pytest.fixture
def server():
    with scripted_server() as running:
        yield running


@pytest.fixture
def bench(server, tmp_path):
    def run(events, route=""):
        server.answers.put(events)
        output = ReportSettings(json=tmp_path / "out.json")
        settings = LoadSettings(limit=1, output_len=3, concurrency=1)
        serve.run(ServerSettings(server.url + route, "model"), settings, output)
        return json.loads(output.json.read_text())

    return run


@pytest.mark.parametrize(
    ("events", "chunks", "tokens", "note"),
    [
        (WHOLE, 3, 3, None),
        ([*map(chunk, ["", "a", "b", "c"]), chunk("", "length"), usage(3)], 3, 3, None),
        ([chunk(""), chunk("b"), chunk("", "length"), usage(3)], 3, 3, None),  # tokens with no text
        ([chunk("a"), chunk("bc", "length"), usage(3)], 2, 3, None),
        ([*map(chunk, "abc"), chunk("", "length")], 3, 3, "without usage"),
        ([chunk("a"), chunk("", "stop"), usage(1)], 1, 1, "shorter than asked"),
    ],
)
def test_only_tokens_are_timed_and_counted(bench, events, chunks, tokens, note):
    results = bench(events)
    [outcome] = results["outcomes"]
    assert (len(outcome["chunks_s"]), outcome["output_tokens"]) == (chunks, tokens)
    assert [note in each for each in results["notes"]] == ([True] if note else [])


@pytest.mark.parametrize(
    ("events", "words"),
    [
        (["ping"], "does not answer as OpenAI's API does"),
        ([chunk("a"), {"error": {"message": "out of memory"}}], "out of memory"),
        ([chunk("a")], "without a finish_reason"),
        ([chunk("a" * 2_000_000)], "bytes|too big"),
    ],
)
def test_a_bad_stream_fails_its_request_and_its_time_counts(bench, events, words):
    results = bench(events)
    [outcome] = results["outcomes"]
    assert any(each in outcome["error"] for each in words.split("|"))
    assert results["duration_s"] > max([outcome["sent_s"], *outcome["chunks_s"]])


@pytest.mark.parametrize("route", ["/", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_the_url_may_name_a_route(bench, server, route):
    bench(WHOLE, route)
    assert server.requests.get()[0] == "/v1/completions"


@pytest.mark.parametrize(("rate", "notes"), [(1, 1), (None, 0)])
def test_a_note_says_if_concurrency_delayed_the_requested_rate(rate, notes):
    outcome = RequestTiming(5, 1, 1, [6], due_s=1, max_tokens=1)
    found = serve.caveats([outcome], 1, LoadSettings(request_rate=rate, concurrency=1))
    assert ["up to 4.0 s late" in note for note in found] == [True] * notes


@pytest.mark.model
def test_ctrl_c_keeps_the_requests_that_have_ended(server, tmp_path):
    flags = f"--url {server.url} --served-model-name model --concurrency 1 --json out.json"
    server.answers.put(WHOLE)
    command = [*BATON, "bench", "serve", *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path, env=environment()) as run:
        for _ in range(2):
            server.requests.get(timeout=60)
        run.send_signal(signal.SIGINT)
    results = json.loads((tmp_path / "out.json").read_text())
    assert (run.returncode, results["requests"], results["errors"]) == (1, 1, {})
    assert "1 of 100 requests" in results["notes"][0]


def test_a_run_that_cannot_start_touches_no_file(server, tmp_path):
    trace, settings = tmp_path / "trace.json", ServerSettings(server.url)
    trace.write_text(text := '{"timestamp": 0, "input_length": 1, "output_length": 1}')
    with pytest.raises(BatonError, match="would overwrite the trace"):
        serve.run(settings, LoadSettings(trace), ReportSettings(json=trace))
    with pytest.raises(BatonError, match="cannot list"):
        serve.run(settings, LoadSettings(trace), ReportSettings(json=tmp_path / "out.json"))
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]
