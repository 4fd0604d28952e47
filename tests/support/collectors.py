"""An OpenTelemetry collector on loopback, for both of OTLP's protocols."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class Collector(service.TraceServiceServicer):
    """While `answering` is clear, it takes each batch and then hangs."""

    def __init__(self):
        self.batches = []
        self.num_answered = 0
        self.answering = threading.Event()
        self.answering.set()

    def Export(self, request, context=None):
        self.batches += request.resource_spans
        self.answering.wait()
        self.num_answered += 1
        return messages.ExportTraceServiceResponse()

    @property
    def spans(self):
        return [span for batch in self.batches for scope in batch.scope_spans for span in scope.spans]


def attributes_of(holder):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}


@contextmanager
def collecting():
    """The collector has a `grpc` address and an `http` one."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                collector.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response_only(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    collector, over_grpc = Collector(), grpc.server(ThreadPoolExecutor(2))
    service.add_TraceServiceServicer_to_server(collector, over_grpc)
    collector.grpc = f"127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    over_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as over_http:
        collector.http = f"127.0.0.1:{over_http.server_port}"
        threading.Thread(target=over_http.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield collector
        finally:
            collector.answering.set()
            over_http.shutdown()
            over_grpc.stop(None).wait()
