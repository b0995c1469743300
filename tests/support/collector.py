"""An OTLP collector on loopback, for gRPC and for HTTP."""

from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Condition, Thread
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans, self._changed = [], Condition()
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        take = self._take

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(int(self.headers["content-length"]))
                if self.path == "/v1/traces":
                    take(messages.ExportTraceServiceRequest.FromString(data), "http", self.headers)
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        self._grpc.start()
        Thread(target=self._http.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        self._take(request, "grpc", dict(context.invocation_metadata()))
        return messages.ExportTraceServiceResponse()

    def trace(self, trace_id, *names):
        """Its spans, once there is one with each of these names."""

        def spans():
            return [span for span in self.spans if span.trace_id == trace_id]

        with self._changed:
            assert self._changed.wait_for(lambda: {s.name for s in spans()} >= {*names}, 60), (
                spans()
            )
            return spans()

    def _take(self, request, protocol, headers):
        with self._changed:
            self.spans += [
                SimpleNamespace(
                    name=span.name,
                    trace_id=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    start_ns=span.start_time_unix_nano,
                    end_ns=span.end_time_unix_nano,
                    error=span.status.message,
                    attributes=_plain(span.attributes),
                    resource=_plain(process.resource.attributes),
                    protocol=protocol,
                    headers=dict(headers),
                )
                for process in request.resource_spans
                for scope in process.scope_spans
                for span in scope.spans
            ]
            self._changed.notify_all()


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}
