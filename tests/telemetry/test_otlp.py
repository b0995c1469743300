"""The flag and the OTEL_* variables decide whether spans are exported, and by which protocol."""

import subprocess
import sys

import pytest

from baton.core.errors import BatonError
from baton.core.settings import TelemetrySettings
from baton.telemetry.otlp import Collector, check_tracing, find_collector
from tests.support.server import environment

BASE, EXACT = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
PROTOCOL = "OTEL_EXPORTER_OTLP_PROTOCOL"


@pytest.mark.parametrize(
    ("flag", "variables", "wanted"),
    [
        (None, {}, None),
        ("http://a:4317", {"OTEL_SDK_DISABLED": "True"}, None),
        (None, {BASE: "http://a:4317", "OTEL_TRACES_EXPORTER": "none"}, None),
        ("grpc://a:4317", {EXACT: "http://b"}, Collector("grpc://a:4317", True)),
        ("http://a:4318", {}, Collector("http://a:4318/v1/traces", False)),
        ("http://a:4318", {PROTOCOL: "grpc"}, Collector("http://a:4318", True)),
        (None, {BASE: "http://b", EXACT: "https://a/x"}, Collector(None, False)),
        (None, {BASE: "https://a/otlp/"}, Collector(None, False)),
        (None, {BASE: "a:4317"}, Collector(None, True)),
    ],
)
def test_the_flag_and_the_standard_variables_say_where_spans_go(flag, variables, wanted):
    assert find_collector(flag, variables) == wanted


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
        find_collector(flag, variables)


def test_an_endpoint_without_the_exporters_is_an_error_that_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc", None)
    with pytest.raises(BatonError, match=r"baton-serve\[tracing\]"):
        check_tracing(TelemetrySettings(otlp_traces_endpoint="http://127.0.0.1:4317"))


@pytest.mark.model
def test_without_an_endpoint_neither_a_router_nor_a_node_needs_the_tracing_extra():
    code = """
import sys
sys.modules["opentelemetry.sdk"] = sys.modules["opentelemetry.exporter"] = None
import baton_cli.launch.entrypoints.node, baton_cli.launch.entrypoints.router
from baton.core.settings import TelemetrySettings
from baton.telemetry.otlp import open_tracer
with open_tracer(TelemetrySettings(), "service", "instance") as tracer:
    print(tracer)
"""
    variables = {k: v for k, v in environment().items() if not k.startswith("OTEL_")}
    output = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert output == "None\n"
