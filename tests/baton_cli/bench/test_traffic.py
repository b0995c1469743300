"""`baton bench traffic`, on a real server and on mocks that stream in other ways or fail."""

import json
from base64 import b64decode
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from statistics import median
from threading import Thread

import pytest
import uvloop
from PIL import Image
from typer.testing import CliRunner

from baton.core.errors import BatonError
from baton_cli.api_client import ApiClient
from baton_cli.bench import traffic_workloads
from baton_cli.bench.load import CountedTiming, send_closed_loop
from baton_cli.bench.timer import DoesNotFitError
from baton_cli.bench.traffic_workloads import DEFAULT, chat, decode, first_token
from baton_cli.flags import ServerSettings
from baton_cli.main import app
from baton_cli.planner.settings import LoadSettings
from baton_cli.planner.workload import Workload
from tests.support.scripted_server import chunk, scripted_server, usage

SMALL = {
    "first-token-20": first_token(2, 20, repeats=1),
    "first-token-5k": first_token(1, 5000, repeats=1),
    "agents": chat(2, 3, 20, shared_tokens=512),
}
CHAT_FIGURES = ["tokens/s", "first token p50, ms", "gap p99, ms"]


class Handler(BaseHTTPRequestHandler):
    """Serves one model behind a key, and answers in chunks of one token and of all the others."""

    def do_GET(self):
        card = {"id": self.server.model, "max_model_len": self.server.max_model_len}
        self.reply(200, json.dumps({"data": [card]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.log.append((body.pop("model"), body))
        if self.server.refuses(body):
            return self.reply(500, json.dumps({"error": {"message": "out of memory"}}))
        events = [counted("a", 1), counted("b", body["max_tokens"])]
        events[-1]["usage"]["prompt_tokens_details"] = {"cached_tokens": self.server.cached_tokens}
        return self.reply(200, "".join(f"data: {json.dumps(each)}\n\n" for each in events))

    def reply(self, status, text):
        with suppress(ConnectionError):
            is_allowed = self.headers["authorization"] == self.server.authorization
            self.send_response(status if is_allowed else 401)
            self.end_headers()
            self.wfile.write(text.encode())


def counted(text, tokens):
    return usage(tokens) | chunk(text)


@pytest.fixture
def mock():
    """Starts mock servers, which share one log of (model, request)."""
    log = []

    def start(model, key=None, max_model_len=None, refuses=lambda _: False, cached_tokens=None):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.model, server.max_model_len, server.refuses = model, max_model_len, refuses
        server.authorization, server.log = key and f"Bearer {key}", log
        server.cached_tokens = cached_tokens
        Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    start.log = log
    with ExitStack() as stack:
        yield start


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(traffic_workloads, "DEFAULT", SMALL)
    monkeypatch.setattr(traffic_workloads, "WARM_UP", first_token(1, 9, repeats=0))
    monkeypatch.setenv("COLUMNS", "200")
    return lambda flags: CliRunner().invoke(app, f"bench traffic {flags}", catch_exceptions=False)


def test_two_servers_take_turns_at_the_same_requests_and_no_prefix_comes_back(bench, mock):
    flags = f"--url {mock('a', 'k1')} --api-key k1 --baseline-url {mock('b', 'k2')}"
    for _ in range(2):
        assert bench(f"{flags} --baseline-api-key k2 --workloads agents --runs 2").exit_code == 0
    log = [(model, body) for model, body in mock.log if len(body["prompt"]) > 512]
    assert "".join(model for model, _ in log) == "aaabbbbbbaaa" * 2
    turns = [sorted(json.dumps(body) for _, body in log[n : n + 3]) for n in range(0, 24, 3)]
    assert turns[::2] == turns[1::2]
    prompts = [tuple(body["prompt"]) for model, body in log if model == "a"]
    assert [len({each[:end] for each in prompts}) for end in (4, 512, 516)] == [4, 4, 12]
    assert {
        key: value for key, value in log[0][1].items() if key not in ("prompt", "max_tokens")
    } == {
        "temperature": 0.8,
        "top_p": 0.95,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }


def test_the_sampled_workloads_run_only_by_name(bench, mock):
    def names(flags):
        server = json.loads(bench(f"--url {mock('a')} --runs 1 --json {flags}").stdout)["server"]
        return set(server["runs"] | server["skipped"])

    assert names("") == set(SMALL)
    assert names("--workloads sampled-1,sampled-16") == {"sampled-1", "sampled-16"}


def test_both_servers_get_the_same_images_and_each_image_once(bench, mock):
    flags = f"--url {mock('a')} --baseline-url {mock('b')} --workloads image --runs 1 --json"
    [row] = json.loads(bench(flags).stdout)["rows"]
    assert (row["workload"], row["figure"]) == ("image-1024", "first token, ms")
    urls = {"a": [], "b": []}
    for model, body in mock.log:
        urls[model] += [each["content"][0]["image_url"]["url"] for each in body.get("messages", ())]
    assert urls["a"] == urls["b"]
    assert len(set(urls["a"])) == 10
    assert Image.open(BytesIO(b64decode(urls["a"][0].partition(",")[2]))).size == (1024, 1024)


def test_a_saved_result_stands_in_for_the_baseline(bench, mock, tmp_path):
    saved = json.loads(
        bench(f"--url {mock('old', 'secret')} --api-key secret --json --workloads agents").stdout
    )
    assert "secret" not in str(saved)
    saved["server"]["runs"]["agents"] = [dict.fromkeys(CHAT_FIGURES, value) for value in (90, 2, 4)]
    (path := tmp_path / "old.json").write_text(json.dumps(saved))
    flags = f"--url {mock('new')} --baseline-json {path} --workloads agents,first-token-20"
    found = json.loads(bench(f"{flags} --json").stdout)
    throughput, first, _, unmatched = found["rows"]
    assert throughput["server"] == median(r["tokens/s"] for r in found["server"]["runs"]["agents"])
    assert throughput["speed_up"] == pytest.approx(throughput["server"] / 4)
    assert first["speed_up"] == pytest.approx(4 / first["server"])
    assert (unmatched["baseline"], unmatched["speed_up"]) == (None, None)
    table = bench(flags).stdout
    assert all(words in table for words in ("Baseline: old at", "4.00", "it was not run"))


def test_one_failed_request_leaves_its_server_no_figure_for_that_workload(bench, mock):
    def refuses(_):
        return sum(model == "a" for model, _ in mock.log) == 2 + 3 + 2  # in the second run

    flags = f"--url {mock('a', refuses=refuses)} --baseline-url {mock('b')}"
    result = bench(f"{flags} --workloads agents,first-token-20 --json")
    found = json.loads(result.stdout)
    assert result.exit_code == 1
    assert "out of memory" in found["server"]["failed"]["agents"]
    cells = [(row["server"] is None, row["baseline"] is None) for row in found["rows"]]
    assert cells == [(True, False)] * 3 + [(False, False)]


def test_a_workload_is_skipped_only_on_the_server_that_it_does_not_fit(bench, mock):
    flags = f"--url {mock('a', max_model_len=5001)} --baseline-url {mock('b', max_model_len=5002)}"
    result = bench(f"{flags} --workloads first-token --runs 1")
    assert result.exit_code == 0
    assert "it needs 5,002 tokens; the server's context is 5,001" in result.stdout
    assert {model for model, body in mock.log if len(body["prompt"]) == 5000} == {"b"}


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--workloads first-token-2", "choose from first-token-20, "),
        ("--baseline-url {url}/v1", "would find its prompts cached"),
        ("--baseline-url {locked}", "HTTP 401.*check --baseline-api-key"),
        ("--baseline-url {locked} --baseline-json x", "not both"),
        ("--baseline-url ''", "give a baseline a --baseline-url"),
        ("--baseline-api-key key", "give a baseline a --baseline-url"),
        ("--baseline-model-name b --baseline-json x", "give a baseline a --baseline-url"),
        ("--baseline-json {file}.gone", "cannot read"),
        ("--baseline-json {file}", "is not the output of"),
    ],
)
def test_bad_input_is_named(bench, mock, flags, complaint):
    url, locked = mock("a"), mock("b", "key")
    with pytest.raises(BatonError, match=complaint):
        bench(f"--url {url} " + flags.format(url=url, locked=locked, file=__file__))
    assert all(len(body["prompt"]) != 9 for _, body in mock.log)  # before any warm-up


@pytest.mark.parametrize("runs", [[], [{}], [{"tokens/s": -1}], [{"tokens/s": float("nan")}]])
def test_a_damaged_saved_result_is_refused_before_any_request(bench, mock, tmp_path, runs):
    results = {"url": "u", "model": "m", "max_model_len": None, "runs": {"agents": runs}}
    (path := tmp_path / "old.json").write_text(json.dumps({"server": results}))
    with pytest.raises(BatonError, match="is not the output of"):
        bench(f"--url {mock('a')} --baseline-json {path}")
    assert not mock.log


def test_a_baseline_that_calls_every_prompt_cached_is_not_taken_for_the_server(bench, mock):
    flags = f"--url {mock('a')} --baseline-url {mock('b', cached_tokens=299)}"
    assert bench(f"{flags} --workloads first-token-20 --runs 1").exit_code == 0


def send_one(events):
    """Asks for six tokens, and returns the timing of the answer that `events` make."""

    async def send():
        async with ApiClient(ServerSettings(server.url, "model")) as client:
            return await send_closed_loop(client, Workload(LoadSettings(None, 4, 6, 1)), 1, {})

    with scripted_server() as server:
        server.answers.put(events)
        return uvloop.run(send())[0]


@pytest.mark.parametrize(
    ("events", "counts"),
    [
        ([counted("", 0), counted("", 1), counted("b", 6), counted("", 6), usage(6)], [1, 6]),
        ([chunk("abc"), chunk("def", "length"), usage(6)], [3, 6]),
        ([*map(chunk, ["", *"abcdef", ""]), usage(6)], [1, 2, 3, 4, 5, 6]),
    ],
)
def test_tokens_that_share_a_chunk_are_all_counted(events, counts):
    timing = send_one(events)
    assert (timing.token_counts, len(timing.chunks_s), timing.output_tokens) == (
        counts,
        len(counts),
        6,
    )


@pytest.mark.parametrize(
    ("events", "complaint"),
    [
        ([counted("a", 5)], "5 of 6 tokens"),
        ([*map(chunk, "abcdef")], "include_usage"),
        ([counted("a", 6), {"error": {"message": "out of memory"}}], "out of memory"),
    ],
)
def test_an_answer_that_is_not_whole_is_an_error(events, complaint):
    with pytest.raises(BatonError, match=complaint):
        send_one(events)


def stream(chunks_s, tokens_per_chunk=1):
    counts = [tokens_per_chunk * (n + 1) for n in range(len(chunks_s))]
    return CountedTiming(0, 1, counts[-1], list(chunks_s), token_counts=counts)


def test_a_step_is_timed_only_while_the_whole_batch_decodes():
    early = stream([0, 5, 9, *range(10, 30)])  # slowed by the other's prefill
    late = stream([*range(10, 30, 2), 29.1, 29.2], tokens_per_chunk=2)  # faster once alone
    assert decode(2, 1, 1).figures([[early, late]]) == {"step, ms": 1000}


@pytest.mark.parametrize("other", [range(40, 80), [*range(8), *range(40, 72)]])
def test_a_batch_with_a_queued_or_preempted_stream_has_no_step(other):
    with pytest.raises(DoesNotFitError, match="2 answers at once"):
        decode(2, 1, 1).figures([[stream(range(40)), stream(other)]])


def test_a_batchs_first_token_is_its_last_and_the_first_round_does_not_count():
    rounds = [[stream([last_s, 99]), stream([1, 99])] for last_s in (50, 2, 9, 3)]
    assert first_token(2, 1, repeats=3).figures(rounds) == {"first token, ms": 3000}


@pytest.mark.parametrize(
    ("name", "prompt_tokens", "output_tokens"),
    [("chat-16", 55_609, 13_603), ("chat-128", 375_737, 75_024), ("agents", 1_613_342, 38_930)],
)
def test_the_lengths_stay_those_of_saved_results(name, prompt_tokens, output_tokens):
    requests = DEFAULT[name].requests
    assert sum(each.prompt_tokens for each in requests) == prompt_tokens
    assert sum(each.output_tokens for each in requests) == output_tokens


@pytest.mark.model
def test_a_real_server_is_measured(bench, tiny_server):
    found = json.loads(bench(f"--url {tiny_server.url} --vocab-size 256 --runs 1 --json").stdout)
    assert [row["figure"] for row in found["rows"]] == ["first token, ms", *CHAT_FIGURES]
    assert "context is 4,096" in found["server"]["skipped"]["first-token-5k"]
    with pytest.raises(BatonError, match="set --vocab-size, now 32,000"):
        bench(f"--url {tiny_server.url}")


@pytest.mark.model
def test_one_server_under_two_names_is_refused(bench, tiny_server):
    other_name = tiny_server.url.replace("127.0.0.1", "localhost")
    with pytest.raises(BatonError, match="lead to one cache"):
        bench(f"--url {tiny_server.url} --baseline-url {other_name} --vocab-size 256")
