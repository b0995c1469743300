"""`baton bench serve` against servers that stream in other ways than Baton, or fail."""

import json
import signal
import subprocess
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from threading import Thread

import pytest

from baton.core.errors import BatonError
from baton_cli.bench import load
from baton_cli.bench.serve import _notes, report
from baton_cli.bench.settings import LoadSettings, ReportSettings
from baton_cli.flags import ServerSettings
from tests.support.server import BATON, environment


def chunk(text, finish_reason=None):
    return {"choices": [{"text": text, "finish_reason": finish_reason}]}


def usage(tokens):
    return {"choices": [], "usage": {"completion_tokens": tokens}}


WHOLE = [chunk("a"), chunk("b"), chunk("c", "length"), usage(3)]


@pytest.fixture
def site():
    """It answers each request with the next of its `answers`, and waits if there is none."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            site.paths.put(self.path)
            events = site.answers.get()
            with suppress(ConnectionError):
                self.send_response(200)
                self.end_headers()
                self.wfile.write("".join(f"data: {json.dumps(e)}\n\n" for e in events).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.answers, site.paths = SimpleQueue(), SimpleQueue()
        site.url = f"http://127.0.0.1:{site.server_port}"
        Thread(target=site.serve_forever, args=(0.01,)).start()
        yield site
        site.answers.put([])
        site.shutdown()


@pytest.fixture
def bench(site, tmp_path):
    def run(events, route=""):
        site.answers.put(events)
        wanted = ReportSettings(json=tmp_path / "out.json")
        settings = LoadSettings(limit=1, output_len=3, concurrency=1)
        report(ServerSettings(site.url + route, "model"), settings, wanted)
        return json.loads(wanted.json.read_text())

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
        (["ping"], "no chunk of a completion"),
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
def test_the_url_may_name_a_route(bench, site, route):
    bench(WHOLE, route)
    assert site.paths.get() == "/v1/completions"


@pytest.mark.parametrize(("rate", "notes"), [(1, 1), (None, 0)])
def test_a_wait_for_a_place_is_told_if_it_broke_the_rate(rate, notes):
    outcome = load.Outcome(5, 1, 1, [6], due_s=1, max_tokens=1)
    told = _notes([outcome], 1, LoadSettings(request_rate=rate, concurrency=1))
    assert ["up to 4.0 s late" in note for note in told] == [True] * notes


def test_ctrl_c_keeps_the_requests_that_have_ended(site, tmp_path):
    flags = f"--url {site.url} --served-model-name model --concurrency 1 --json out.json"
    site.answers.put(WHOLE)
    command = [*BATON, "bench", "serve", *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path, env=environment()) as run:
        for _ in range(2):
            site.paths.get(timeout=60)
        run.send_signal(signal.SIGINT)
    results = json.loads((tmp_path / "out.json").read_text())
    assert (run.returncode, results["requests"], results["errors"]) == (1, 1, {})
    assert "1 of 100 requests" in results["notes"][0]


def test_a_run_that_cannot_start_touches_no_file(site, tmp_path):
    trace, server = tmp_path / "trace.json", ServerSettings(site.url)
    trace.write_text(text := '{"timestamp": 0, "input_length": 1, "output_length": 1}')
    with pytest.raises(BatonError, match="would overwrite the trace"):
        report(server, LoadSettings(trace), ReportSettings(json=trace))
    with pytest.raises(BatonError, match="cannot list"):
        report(server, LoadSettings(trace), ReportSettings(json=tmp_path / "out.json"))
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]
