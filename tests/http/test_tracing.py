"""Spans, as a collector receives them."""

import os
import socket
import sys
import threading
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

import creche
from creche.fuzz import Faults, SimulatedHardware
from creche.fuzz.dialects import COMPLETIONS, ROUTES, ask
from creche.http.tracing import exporting, open_tracing
from support.collectors import attributes_of, collecting
from support.servers import connect, raw_post, simulated_server
from support.simulated import gather, until
from support.toy_poolers import ENCODER

PROMPT = "a private prompt"
LONG = {"prompt": PROMPT, "max_tokens": 4000, "ignore_eos": True}
PARENT = "00f067aa0ba902b7"


def under(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{PARENT}-{flags}"}


def by_trace(collector):
    return {int.from_bytes(span.trace_id): span for span in collector.spans}


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def collector():
    with collecting() as opened:
        yield opened


@pytest.fixture
def traced_server(collector, monkeypatch):
    """By the time that it has been left, its spans are all in the collector."""

    @asynccontextmanager
    async def serve(hardware=None, endpoint=f"grpc://{collector.grpc}", **options):
        async with simulated_server(hardware, http={"otlp_traces_endpoint": endpoint}, **options) as server:

            def post(number, body, route=COMPLETIONS):
                return server.client.post(route, json=body, headers=under(number))

            server.post = post
            yield server

    monkeypatch.setattr(exporting, "FLUSH_S", 60)
    return serve


async def test_each_api_gets_a_span_under_its_caller_with_vllms_names_and_no_text(collector, traced_server):
    async with traced_server() as server:
        for number, route in enumerate(ROUTES, 1):
            fields = {"temperature": 0.5, "top_p": 0.9, "ignore_eos": True, "stream": number % 2 == 0}
            reply = await server.post(number, ask(route, PROMPT, 20) | fields | {"request_id": "same"}, route)
            assert reply.status_code == 200
    assert len(collector.spans) == 4 and PROMPT not in str(collector.batches)
    assert attributes_of(collector.batches[0].resource)["service.name"] == "creche"
    for number, route in enumerate(ROUTES, 1):
        span = by_trace(collector)[number]
        assert (span.name, span.kind, span.parent_span_id.hex()) == (
            "llm_request",
            Span.SPAN_KIND_SERVER,
            PARENT,
        )
        assert ([event.name for event in span.events], span.status.code) == (["queued", "admitted"], 0)
        found = attributes_of(span)
        assert (
            found.items()
            >= {
                "http.route": route,
                "gen_ai.request.id": "same",
                "gen_ai.request.max_tokens": 20,
                "gen_ai.request.temperature": 0.5,
                "gen_ai.request.top_p": 0.9,
                "gen_ai.request.n": 1,
                "gen_ai.response.model": "m",
                "gen_ai.usage.prompt_tokens": len(PROMPT if number == 1 else f"user: {PROMPT}\nassistant: "),
                "gen_ai.usage.completion_tokens": 20,
                "creche.outcome": "finished",
                "creche.tenant": "default",
            }.items()
        )
        queue, prefill, decode, inference = (
            found[f"gen_ai.latency.time_in_{part}"]
            for part in ("queue", "model_prefill", "model_decode", "model_inference")
        )
        assert min(queue, prefill, decode) > 0 and inference == pytest.approx(prefill + decode)
        assert found["gen_ai.latency.time_to_first_token"] == pytest.approx(queue + prefill)
        assert found["gen_ai.latency.e2e"] == pytest.approx(queue + inference)


async def test_embedding_and_reranking_are_traced_too(collector, traced_server):
    async with traced_server(SimulatedHardware(pooler=ENCODER)) as server:
        await server.post(1, {"input": ["a", "b"]}, "/v1/embeddings")
        await server.post(2, {"query": "a", "documents": ["b", "c"]}, "/v1/rerank")
    assert {number: attributes_of(span)["creche.outcome"] for number, span in by_trace(collector).items()} == {
        1: "finished",
        2: "finished",
    }


async def test_a_preemption_is_told_of_the_right_one_of_two_requests_with_the_same_id(collector, traced_server):
    async with traced_server(max_num_seqs=1) as server, trio.open_nursery() as nursery:
        nursery.start_soon(server.post, 1, LONG | {"request_id": "same"})
        await until(lambda: any(request.num_output_tokens for request in server.engine.status().requests))
        await server.post(2, LONG | {"request_id": "same", "priority": -1, "max_tokens": 2})
        await until(lambda: all(request.state == "running" for request in server.engine.status().requests))
        server.engine.abort()
    victim, urgent = by_trace(collector)[1], by_trace(collector)[2]
    assert [event.name for event in victim.events] == ["queued", "admitted", "preempted", "admitted"]
    assert [attributes_of(span)["creche.preemptions"] for span in (victim, urgent)] == [1, 0]
    assert (victim.status.code, victim.status.message) == (Status.STATUS_CODE_ERROR, "aborted")


async def test_a_restart_and_a_move_are_told_only_of_the_requests_on_that_replica(collector, traced_server):
    def replicas():
        return [request.replica for request in server.engine.status().requests if request.num_blocks]

    faults = Faults()
    async with traced_server(wrap=faults, data_parallel_size=2) as server, trio.open_nursery() as nursery:
        for number in 1, 2:
            nursery.start_soon(server.post, number, LONG | {"prompt": str(number)})
            await until(lambda number=number: len(replicas()) == number)
        assert replicas() == [0, 1]
        faults.num_failing_starts = 1000
        faults.corrupt_worker(1)
        await until(lambda: replicas() == [0, 0])
        server.engine.abort()
    spared, struck = by_trace(collector)[1], by_trace(collector)[2]
    assert [event.name for event in spared.events] == ["queued", "admitted"]
    _, _, *restarts, move, admission = [(event.name, attributes_of(event)) for event in struck.events]
    assert restarts[0] == ("restarted", {"replica": 1, "kind": "crash", "kept_kv": False})
    assert (move, admission[0]) == (("moved", {"origin": 1, "replica": 0}), "admitted")
    assert attributes_of(struck).items() >= {"creche.restarts": len(restarts), "creche.moves": 1}.items()


async def test_a_refusal_a_hang_up_and_a_shutdown_each_end_their_span(collector, traced_server):
    async def begin(number):
        stream = await connect(
            server, raw_post(LONG, headers=f"traceparent: {under(number)['traceparent']}\r\n")
        )
        await until(lambda: server.engine.status().requests)
        return stream

    async with traced_server() as server:
        assert (await server.post(1, LONG | {"prompt": PROMPT * 1000})).status_code == 400
        await (await begin(2)).aclose()
        await until(lambda: not server.engine.status().requests)
        async with await begin(3):
            server.signal()
            server.signal()
            await server.stopped.wait()
    endings = {n: (attributes_of(s)["creche.outcome"], s.status.code) for n, s in by_trace(collector).items()}
    error = Status.STATUS_CODE_ERROR
    assert endings == {1: ("refused", error), 2: ("cancelled", 0), 3: ("shutdown", error)}
    assert attributes_of(by_trace(collector)[1])["error.type"] == "InvalidRequestError"
    assert PROMPT not in str(collector.batches)


async def test_the_callers_choice_to_sample_is_kept_and_a_bad_header_starts_a_new_trace(
    collector, traced_server
):
    async with traced_server() as server:
        for headers in under(1, flags="00"), under(2) | {"tracestate": "a=b"}, {"traceparent": "junk"}, {}:
            reply = await server.client.post(
                COMPLETIONS, json={"prompt": "a", "max_tokens": 1}, headers=headers
            )
            assert reply.status_code == 200
    parents = [(span.parent_span_id.hex(), span.trace_state) for span in collector.spans]
    assert parents == [(PARENT, "a=b"), ("", ""), ("", "")]


@pytest.mark.parametrize(
    "protocol, endpoint",
    [
        ("", "{0.grpc}"),
        ("grpc", "http://{0.grpc}"),
        ("", "http://{0.http}/v1/traces"),
        ("http/protobuf", "http://{0.http}"),
    ],
)
async def test_each_way_to_name_a_collector_reaches_it(
    collector, traced_server, monkeypatch, protocol, endpoint
):
    monkeypatch.setenv(exporting.PROTOCOL, protocol)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    async with traced_server(endpoint=endpoint.format(collector)) as server:
        await server.post(1, {"prompt": "a", "max_tokens": 1})
    assert list(by_trace(collector)) == [1]
    assert attributes_of(collector.batches[0].resource)["service.name"] == "mine"


@pytest.mark.parametrize("endpoint", ["grpc://{0.grpc}", "http://{0.http}/v1/traces", "grpc://{1}"])
@pytest.mark.slow
async def test_a_hanging_or_dead_collector_holds_up_neither_requests_nor_shutdown(
    collector, monkeypatch, caplog, endpoint
):
    for name, value in {"BSP_MAX_QUEUE_SIZE": 2, "BSP_MAX_EXPORT_BATCH_SIZE": 1}.items():
        monkeypatch.setenv(f"OTEL_{name}", str(value))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1.3" if "{1}" in endpoint else "60")
    monkeypatch.setattr(exporting, "FLUSH_S", 0.05)
    collector.answering.clear()
    with socket.socket() as dead:  # bound and not listening, so that nothing else can have its port
        dead.bind(("127.0.0.1", 0))
        endpoint = endpoint.format(collector, f"127.0.0.1:{dead.getsockname()[1]}")
        async with simulated_server(http={"otlp_traces_endpoint": endpoint}) as server:
            post = partial(server.client.post, COMPLETIONS, json={"prompt": "a", "max_tokens": 1})
            assert {reply.status_code for reply in await gather(*[post] * 10)} == {200}
        assert collector.num_answered == 0 and "did not take the last spans" in caplog.text
        collector.answering.set()
        await until(lambda: not any(thread.name.startswith("Otel") for thread in threading.enumerate()))


@pytest.mark.parametrize(
    "protocol, endpoint, message",
    [
        ("http/json", "http://127.0.0.1:1", "must be grpc or http/protobuf, not 'http/json'"),
        ("http/protobuf", "grpc://127.0.0.1:1", "http/protobuf needs an address such as"),
        ("", "grpc://", "give the collector's address"),
        ("", "127.0.0.1:port", "Port could not be cast"),
    ],
)
async def test_an_endpoint_that_cannot_work_is_refused_at_once(monkeypatch, protocol, endpoint, message):
    monkeypatch.setenv(exporting.PROTOCOL, protocol)
    with pytest.raises(creche.StartupError, match=message):
        await open_tracing(endpoint).__aenter__()


async def test_without_the_extra_the_error_says_what_to_install(collector, monkeypatch):
    monkeypatch.delitem(sys.modules, exporting.__name__)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(creche.StartupError, match=r"pip install 'creche\[otel\]'"):
        await open_tracing(collector.grpc).__aenter__()
