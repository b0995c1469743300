"""`baton serve` hands the settings to its children, and the command refuses bad ones."""

import json
import subprocess
import sys

import pytest

from baton.core.errors import BatonError
from baton.telemetry.otlp import Destination, destination
from tests.support.collector import Collector
from tests.support.scrapes import scrape
from tests.support.server import BATON, Server, environment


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


def test_without_an_endpoint_a_front_imports_nothing_of_opentelemetry():
    code = """
import sys, baton_cli.launch.entrypoints.node
with baton_cli.launch.telemetry.node_spans("decode", "d") as interceptor:
    print(interceptor, "opentelemetry" in sys.modules)
"""
    variables = {k: v for k, v in environment().items() if not k.startswith("OTEL_")}
    said = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert said == "None False\n"


def test_a_bad_endpoint_ends_the_start_in_the_logs_format():
    flags = ["--log-format", "json", "--otlp-traces-endpoint", "127.0.0.1:4317"]
    run = subprocess.run([*BATON, "serve", "m", *flags], env=environment(), capture_output=True)
    line = json.loads(run.stderr)
    assert (run.returncode, line["level"]) == (1, "critical")
    assert "'127.0.0.1:4317'; give a URL such as" in line["message"]


BASE, EXACT = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
PROTOCOL = "OTEL_EXPORTER_OTLP_PROTOCOL"


@pytest.mark.parametrize(
    ("flag", "variables", "wanted"),
    [
        (None, {}, None),
        ("http://a:4317", {"OTEL_SDK_DISABLED": "True"}, None),
        (None, {BASE: "http://a:4317", "OTEL_TRACES_EXPORTER": "none"}, None),
        ("grpc://a:4317", {EXACT: "http://b"}, Destination("grpc://a:4317", True)),
        ("http://a:4318", {}, Destination("http://a:4318/v1/traces", False)),
        ("http://a:4318", {PROTOCOL: "grpc"}, Destination("http://a:4318", True)),
        (None, {BASE: "http://b", EXACT: "https://a/x"}, Destination("https://a/x", False)),
        (None, {BASE: "https://a/otlp/"}, Destination("https://a/otlp/v1/traces", False)),
        (None, {BASE: "a:4317"}, Destination("a:4317", True)),
    ],
)
def test_the_flag_and_the_standard_variables_say_where_spans_go(flag, variables, wanted):
    assert destination(flag, variables) == wanted


@pytest.mark.parametrize(
    ("flag", "variables"),
    [
        ("http://", {}),
        ("http://a:port", {}),
        ("grpc://a/v1/traces", {}),
        ("http://a", {PROTOCOL: "http/json"}),
    ],
)
def test_an_endpoint_that_cannot_work_is_refused(flag, variables):
    with pytest.raises(BatonError, match="cannot send traces"):
        destination(flag, variables)
