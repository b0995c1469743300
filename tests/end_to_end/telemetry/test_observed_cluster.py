"""A router and two nodes, each told in its own way where its traces go."""

import json
import re
import secrets
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pytest

from baton.client import Cluster
from tests.support.collector import Collector
from tests.support.hosts import MultiHostCluster, RedisServer
from tests.support.scrapes import growth_since, scrape
from tests.support.server import eventually

pytestmark = pytest.mark.model

PARENT = "00f067aa0ba902b7"
ROOT = "POST /v1/completions"
SECRET = "the hidden word"


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def hosts(tiny_model, collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed")
    env = "env", "OTEL_BSP_SCHEDULE_DELAY=50", "BATON_LOG_FORMAT=json"
    with RedisServer(folder) as redis, MultiHostCluster(tiny_model, redis, folder) as hosts:
        over_grpc = f"--otlp-traces-endpoint {collector.grpc_url}"
        hosts.add_router(f"{over_grpc} --metrics-style vllm --max-queued-requests 8", env)
        over_http = f"--otlp-traces-endpoint {collector.http_url}/v1/traces"
        hosts.add_node("decode-0", f"{over_http} --metrics-style fastdeploy --use-cudagraph", env)
        variables = (
            f"OTEL_EXPORTER_OTLP_ENDPOINT={collector.http_url}",
            "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
            "OTEL_EXPORTER_OTLP_HEADERS=tenant=blue",
            "OTEL_SERVICE_NAME=mine",
        )
        hosts.add_node("prefill-0", prefix=(*env, *variables))
        for member in (*hosts.routers, *hosts.nodes.values()):
            member.wait()
        hosts.wait_until_ready()
        yield hosts


@pytest.fixture
def router(hosts):
    hosts.routers[0].wait_until_idle()
    return hosts.routers[0]


def traced(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}


def ask(router, headers=None, **fields):
    body = {"prompt": [5] * 40, "max_tokens": 6, "ignore_eos": True}
    status, answer = router.call(
        "/v1/completions", body | {"cache_salt": secrets.token_hex(4)} | fields, headers
    )
    assert status == 200, answer
    return answer


def stream(router, headers=None, **fields):
    """Returns its connection, once the first token has come."""
    body = {"prompt": [5] * 40, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    connection = router.send("/v1/completions", body | fields, headers)
    connection.response = connection.getresponse()
    return closing(connection)


def logged(member, **wanted):
    lines = map(json.loads, member.log.splitlines())
    return [line for line in lines if wanted.items() <= line.items()]


def test_one_trace_goes_on_from_the_clients_through_all_three_processes(router, collector):
    trace_id, headers = traced()
    answer = ask(router, headers)
    spans = collector.trace(trace_id, ROOT, "decode", "prefill")
    names = {span.id: span.name for span in spans} | {PARENT: "client"}
    assert sorted((s.resource["service.name"], s.name, names[s.parent]) for s in spans) == [
        ("baton-decode", "await KV", "decode"),
        ("baton-decode", "decode", ROOT),
        ("baton-decode", "generate", "decode"),
        ("baton-router", ROOT, "client"),
        ("baton-router", "attempt", ROOT),
        ("baton-router", "prepare", ROOT),
        ("baton-router", "queue", ROOT),
        ("mine", "prefill", ROOT),
    ]
    named = {span.name: span for span in spans}
    root, prefill = named[ROOT], named["prefill"]
    order = "prepare", "queue", "attempt", "decode", "prefill", "generate"
    assert sorted(order, key=lambda name: named[name].start_ns) == list(order)
    assert not any(span.error for span in spans)
    assert root.attributes["gen_ai.response.id"] == answer["id"]
    assert root.attributes["gen_ai.usage.output_tokens"] == 6
    assert prefill.attributes["baton.sent_bytes"] == router.attempts(answer)[0]["sent_bytes"]
    assert prefill.resource["service.instance.id"] == "prefill-0"
    assert (root.protocol, prefill.protocol, prefill.headers["tenant"]) == ("grpc", "http", "blue")


def test_a_client_can_decline_a_trace_and_a_bad_header_starts_a_new_one(router, collector):
    declined, headers = traced(flags="00")
    ask(router, headers)
    answer = ask(router, {"traceparent": "00-nonsense-\xff"})
    [line] = logged(router, request_id=answer["id"])
    spans = collector.trace(line["trace_id"], ROOT, "decode", "prefill")
    assert [span.name for span in spans if not span.parent] == [ROOT]
    assert collector.trace(declined) == []


def test_logs_are_json_with_the_request_id_and_without_the_prompt(hosts, router, collector):
    answer = ask(router, prompt=SECRET, request_id='a"\nb')
    [line] = logged(router, request_id=answer["id"])
    assert (line["outcome"], line["completion_tokens"]) == ("finished", 6)
    assert (line["prefill_node"], line["decode_node"]) == ("prefill-0", "decode-0")
    assert line["queue_ms"] >= 0 < min(line["prefill_ms"], line["decode_ms"])
    spans = collector.trace(line["trace_id"], ROOT, "decode", "prefill")
    assert SECRET not in repr(spans) + "".join(m.log for m in (router, *hosts.nodes.values()))
    processes = {line["process"] for line in logged(hosts.nodes["decode-0"])}
    assert "decode-0 rank 0" in processes


def test_metrics_count_what_happened(router):
    growth = growth_since(router)
    first = ask(router, n=2, cache_salt="twice")
    second = ask(router, cache_salt="twice")
    assert router.call("/v1/completions", {"prompt": "a", "top_p": 9})[0] == 400
    router.wait_until_idle()
    outcomes = "finished", "invalid", "rejected", "failed", "aborted"
    assert [growth("baton_requests_total", outcome=each) for each in outcomes] == [2, 1, 0, 0, 0]
    assert growth("baton_choices_total", finish_reason="length") == 3
    assert growth("baton_prompt_tokens_total") == 80
    assert growth("baton_generation_tokens_total") == 18
    assert growth("baton_cached_prompt_tokens_total") == 32
    assert growth("baton_node_cache_hit_tokens_total", node="prefill-0", tier="device") == 32
    computed = growth("baton_node_computed_tokens_total", node="decode-0", role="decode")
    assert computed - growth("baton_node_draft_tokens_total", outcome="rejected") == 15
    sent = sum(router.attempts(answer)[0]["sent_bytes"] for answer in (first, second))
    assert growth("baton_transfer_bytes_total", transport="shm") == sent
    assert growth("baton_inter_token_latency_seconds_count") == 15
    phases = "prepare_time", "queue_time", "prefill_time", "transfer_exposed", "decode_time"
    assert [growth(f"baton_{phase}_seconds_count") for phase in phases] == [2] * 5
    lines = [logged(router, request_id=answer["id"])[0] for answer in (first, second)]
    waited_ms = sum(line["queue_ms"] + line["prefill_ms"] for line in lines)
    first_token_ms = 1000 * growth("baton_time_to_first_token_seconds_sum")
    assert first_token_ms == pytest.approx(waited_ms, abs=0.3)  # lines round to a tenth


def test_a_timestamp_is_found_and_every_view_agrees(router):
    growth, before = growth_since(router), router.get("/cluster")["cache"]
    client, salt = Cluster(router.url), secrets.token_hex(4)
    prompts = [[*range(5, 42), timestamp, *range(50, 92)] for timestamp in (1, 2, 3, 3)]
    samples = [client.generate([each], max_tokens=2, cache_salt=salt)[0] for each in prompts]
    records = [router.get(f"/requests/{sample.request_id}") for sample in samples]
    assert [record["cache"]["miss"] for record in records] == [
        {"reason": "new", "at_token": 0},
        {"reason": "diverged", "at_token": 32},
        {"reason": "diverged", "at_token": 37},
        None,
    ]
    tokens = {"device": 32, "host": 0, "peer": 0, "store": 0, "computed": 48}
    assert records[2]["cache"]["tokens"] == records[2]["attempts"][0]["tokens_by_source"] == tokens
    assert asdict(client.cache_report(samples[2].request_id)) == records[2]["cache"]
    [line] = logged(router, request_id=samples[2].request_id)
    assert (line["cache_miss"], line["cache_miss_at_token"]) == ("diverged", 37)

    batch = ask(router, prompt=[prompts[3], [9] * 20, [4]], cache_salt=salt, n=2)
    assert router.get(f"/requests/{batch['id']}")["cache"] == {
        "tokens": tokens | {"device": 64, "computed": 16 + 20 + 1},
        "miss": {"reason": "new", "at_token": 80},
    }
    after = router.get("/cluster")["cache"]
    for source, count in {"device": 192, "peer": 0, "computed": 229}.items():
        assert growth("baton_prompt_tokens_by_source_total", source=source) == count
        assert after["tokens"][source] - before["tokens"][source] == count
    for reason, count in {"new": 2, "diverged": 2, "evicted": 0}.items():
        assert growth("baton_cache_misses_total", reason=reason) == count
        assert after["misses"][reason] - before["misses"][reason] == count


def test_tokens_and_blocks_show_while_a_request_runs(hosts, router, collector):
    growth, (trace_id, headers) = growth_since(router), traced()
    with stream(router, headers):
        now = scrape(router)
        assert now("baton_running_requests") == now("vllm:num_requests_running") == 1
        assert growth("baton_generation_tokens_total") > 0
        held = now("baton_node_blocks", node="decode-0", state="held")
        assert now("baton_node_kv_usage_ratio", node="decode-0") == held / 1024 > 0
        assert now("vllm:kv_cache_usage_perc", model_name="tiny") == held / 1024
    spans = collector.trace(trace_id, ROOT, "generate", "decode")
    assert [s.attributes["baton.outcome"] for s in spans if s.name == ROOT] == ["aborted"]
    assert growth("baton_requests_total", outcome="aborted") == 1


def test_a_paused_cluster_shows_its_queue_and_what_a_full_one_rejects(router):
    growth = growth_since(router)
    assert router.call("/v1/pause", {})[0] == 200
    try:
        with closing(router.send("/v1/completions", {"prompt": [5] * 33})):
            eventually(lambda: scrape(router)("baton_queued_requests") == 1)
            now = scrape(router)
            assert (now("baton_queued_tokens"), now("vllm:num_requests_waiting")) == (33, 1)
            assert now("baton_router_state", state="paused") == 1
            assert router.call("/v1/completions", {"prompt": [[5]] * 8})[0] == 429
            assert growth("baton_requests_total", outcome="rejected") == 1
    finally:
        assert router.call("/v1/resume", {})[0] == 200


def test_a_node_gives_the_series_that_its_router_does(hosts, router):
    ask(router)
    router.wait_until_idle()
    for name, node in hosts.nodes.items():
        eventually(lambda: scrape(node).of_node(name) == scrape(router).of_node(name))  # noqa: B023
    decode = scrape(hosts.nodes["decode-0"])
    assert decode("baton_node_info", transports="shm,tcp") == 1
    assert decode("fastdeploy:available_gpu_block_num") == 1024
    assert all(s.name.startswith("baton_") for s in scrape(hosts.nodes["prefill-0"]).samples)


def test_the_manual_lists_every_metric(hosts, router):
    manual = (Path(__file__).parents[3] / "docs/operations.md").read_text()
    samples = scrape(router).samples + scrape(hosts.nodes["decode-0"]).samples
    names = {re.sub(r"^\w+:|_(bucket|sum|count)$", "", sample.name) for sample in samples}
    assert names - set(re.findall(r"`(?:\w+:)?(\w+)", manual)) == set()


def test_a_replay_shows_in_the_metrics_the_log_and_the_trace(router, collector):
    growth, (trace_id, headers) = growth_since(router), traced()
    with stream(router, headers, request_id="replayed"):
        assert router.call("/cluster/nodes/decode-0/drain?grace_s=0", {})[0] == 200
        eventually(lambda: growth("baton_replays_total") == 1)
        assert router.call("/cluster/nodes/decode-0/undrain", {})[0] == 200
    spans = collector.trace(trace_id, ROOT, "decode")
    assert {s.name for s in spans if s.error == "the node is draining"} == {"attempt"}
    [warning] = logged(router, request_id="cmpl-replayed", level="warning")
    assert warning["trace_id"] == trace_id
