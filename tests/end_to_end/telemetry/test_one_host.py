"""`baton serve` passes the telemetry settings to its children, and refuses bad ones."""

import json
import subprocess

import pytest

from tests.support.collector import Collector
from tests.support.scrapes import scrape
from tests.support.server import BATON, Server, environment

pytestmark = pytest.mark.model


def test_every_child_follows_the_flags_and_sends_its_last_spans_as_it_stops(tiny_model):
    with Collector() as collector:
        flags = "--mixed 1 --log-format json --log-prompts --metrics-style fastdeploy"
        flags += f" --otlp-traces-endpoint {collector.grpc_url}"
        with Server(tiny_model, flags, OTEL_BSP_SCHEDULE_DELAY="600000") as server:
            answer = server.complete("a\nprompt", max_tokens=3)
            assert scrape(server)("fastdeploy:request_success_total") == 1
            assert scrape(server)("fastdeploy:time_per_output_token_seconds_count") == 2
            server.process.terminate()
            assert server.process.wait(60) == 0
            lines = [json.loads(line) for line in server.log.splitlines()]
        assert {line["process"] for line in lines} >= {"router", "mixed-0 rank 0"}
        [line] = [line for line in lines if line.get("request_id") == answer["id"]]
        assert line["prompts"][0].endswith("a\nprompt")
        collector.trace(line["trace_id"], "queue", "decode", "compute prompt", "generate")


def test_a_bad_endpoint_ends_the_start_in_the_logs_format():
    flags = ["--log-format", "json", "--otlp-traces-endpoint", "127.0.0.1:4317"]
    run = subprocess.run([*BATON, "serve", "m", *flags], env=environment(), capture_output=True)
    line = json.loads(run.stderr)
    assert (run.returncode, line["level"]) == (1, "critical")
    assert "'127.0.0.1:4317'; give a URL such as" in line["message"]
