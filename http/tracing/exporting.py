"""Sending spans to a collector. The SDK does that from a bounded queue, on a thread of its own."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import SplitResult, urlsplit

import trio
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Tracer

import creche

log = logging.getLogger(__name__)

FLUSH_S = 0.5  # how long a shutdown waits for the collector to take the last spans
PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
INSECURE = "OTEL_EXPORTER_OTLP_TRACES_INSECURE", "OTEL_EXPORTER_OTLP_INSECURE"
HTTP_PATH = "/v1/traces"


@asynccontextmanager
async def open_tracer(endpoint: str) -> AsyncIterator[Tracer]:
    # The environment is merged last, so that OTEL_SERVICE_NAME wins.
    resource = Resource.create({"service.name": "creche"}).merge(OTELResourceDetector().detect())
    try:
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(_exporter_for(endpoint)))
    except (ValueError, OSError) as error:
        raise creche.StartupError(f"--otlp-traces-endpoint: {error}") from error
    try:
        yield provider.get_tracer("creche", creche.__version__)
    finally:
        with trio.move_on_after(FLUSH_S, shield=True) as patience:
            await trio.to_thread.run_sync(provider.shutdown, abandon_on_cancel=True)
        if patience.cancelled_caught:
            log.warning("The collector did not take the last spans within %g s", FLUSH_S)


def _exporter_for(endpoint: str) -> SpanExporter:
    """As in vLLM, gRPC is the default. A URL with HTTP's own path cannot mean that, though."""
    url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    if not url.hostname or url.port == 0:
        raise ValueError("give the collector's address, such as grpc://localhost:4317")
    usual = "http/protobuf" if url.path.rstrip("/").endswith(HTTP_PATH) else "grpc"
    protocol = os.environ.get(PROTOCOL) or usual
    if protocol not in ("grpc", "http/protobuf"):
        raise ValueError(f"{PROTOCOL} must be grpc or http/protobuf, not {protocol!r}")
    exporter = _over_grpc(endpoint) if protocol == "grpc" else _over_http(url)
    log.info("Sending traces to %s over %s", url.netloc.rpartition("@")[2], protocol)
    return exporter


def _over_grpc(endpoint: str) -> SpanExporter:
    """Plain text, as in vLLM, unless the scheme is https or the environment says otherwise."""
    return GrpcExporter(endpoint, insecure=None if any(map(os.environ.get, INSECURE)) else True)


def _over_http(url: SplitResult) -> SpanExporter:
    if url.scheme not in ("http", "https"):
        raise ValueError(f"http/protobuf needs an address such as http://localhost:4318{HTTP_PATH}")
    return HttpExporter(url._replace(path=url.path.rstrip("/") or HTTP_PATH).geturl())
