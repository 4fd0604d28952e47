"""Clients that hang up, stall, or send anything at all, over real sockets."""

import random
import shutil
import socket
import ssl
import struct
import subprocess

import httpx
import psutil
import pytest
import trio

from creche import events
from creche.fuzz import SimulatedHardware
from support.servers import connect, metric, raw_post, read_until, simulated_server
from support.simulated import Tap, settled, until

LONG = {"prompt": "hello", "max_tokens": 2000, "ignore_eos": True}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def num_tasks():
    return trio.lowlevel.current_statistics().tasks_living


async def hang_up(stream, *, reset):
    if reset:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    await stream.aclose()


@pytest.mark.parametrize("moment", ["queued", "prefill", "before the first chunk", "mid-stream"])
@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("trailing", [b"", b"\r\n", HEALTH], ids=["clean", "stray CRLF", "pipelined"])
async def test_a_hang_up_is_seen_with_no_help_from_a_step(moment, streamed, trailing):
    """The device's answers are held back throughout, so only the steps already queued can still run."""
    tap, seen = Tap(), []
    body = LONG | {"stream": streamed} | ({"prompt": "x" * 2000} if moment == "prefill" else {})
    async with simulated_server(wrap=tap, max_num_seqs=1) as server:
        engine = server.engine
        if moment != "mid-stream":
            tap.gate = trio.Event()
        blocker = await connect(server, raw_post(LONG) if moment == "queued" else b"")
        await until(lambda: moment != "queued" or tap.steps)
        stream = await connect(server, raw_post(body | {"request_id": "ours"}) + trailing)
        await until(lambda: tap.steps and any(r.id == "ours" for r in engine.status().requests))
        if moment == "mid-stream":
            await until(lambda: engine.status().requests[0].num_output_tokens > 3)
            tap.gate = trio.Event()
        with engine.observe(seen.append):
            await hang_up(stream, reset=streamed)
            await until(lambda: all(r.id != "ours" for r in engine.status().requests))
            await blocker.aclose()
            await until(lambda: not engine.status().requests)
            tap.gate.set()
            await settled(engine)
    assert sum(isinstance(event, events.Stepped) for event in seen) <= 2


@pytest.mark.slow
async def test_500_hang_ups_leak_no_block_task_or_descriptor(caplog):
    rng = random.Random(0)

    async def client():
        for turn in range(20):
            body = LONG | {"prompt": str(rng.random()) * rng.choice([1, 50]), "stream": turn % 2 == 0}
            data = raw_post(body) + rng.choice([b"", b"\r\n"])
            if turn % 4 == 0:
                stream = await connect(server, data)
                await read_until(stream, b"data: ")
            else:
                stream = await connect(server, data[: rng.choice([10, -10, None, None, None, None])])
            await trio.sleep(rng.choice([0, 0.005, 0.05, 0.3]))
            await hang_up(stream, reset=rng.random() < 0.5)

    async with simulated_server(SimulatedHardware(tokens_per_tick=16), max_num_seqs=8) as server:
        await trio.testing.wait_all_tasks_blocked()
        tasks, descriptors = num_tasks(), psutil.Process().num_fds()
        async with trio.open_nursery() as nursery:
            for _ in range(25):
                nursery.start_soon(client)
        await until(lambda: num_tasks() == tasks and psutil.Process().num_fds() <= descriptors)
        await settled(server.engine)
        text = (await server.client.get("/metrics")).text
    for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        assert metric(text, f"vllm:{gauge}") == 0
    assert metric(text, "creche:requests_total", outcome="cancelled") >= 125
    assert metric(text, "vllm:generation_tokens_total") >= 125
    assert not caplog.records


async def test_no_bytes_on_one_connection_stop_the_server_or_outlive_it(caplog):
    head = b" HTTP/1.1\r\nHost: localhost\r\n"
    samples = [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(9),
        b"GET /health"
        + head
        + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: abc\r\n\r\n",
        b"GET /" + head + b"Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: \xff\r\n\r\n",
        b"GET /\xff%ff" + head + b"\r\n",
        b"CONNECT localhost:1" + head + b"\r\nmore",
        b"POST http://[" + head + b"Transfer-Encoding: chunked\r\n\r\n" + b"1\r\nx\r\n" * 50,
        b"POST /v1/completions" + head + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"POST /v1/completions" + head + b"Expect: 100-continue\r\nContent-Length: 99999999999\r\n\r\n",
        b"GET /health HTTP/1.1\r\nHost: \xff[\r\n\r\n",
        b"GET /" + b"a" * 100_000,
        raw_post(LONG) + b"x" * 2_000_000,
        raw_post(LONG | {"stream": True, "max_tokens": 3}),
    ]
    rng = random.Random(0)
    for sample in rng.choices([sample for sample in samples if len(sample) < 1000], k=300):
        at = rng.randrange(len(sample))
        samples.append(sample[:at] + rng.randbytes(rng.randrange(3)) + sample[at + rng.randrange(3) :])

    async def send(data):
        async with await connect(server, data) as stream:
            with trio.move_on_after(0.3):
                await read_until(stream)

    async with simulated_server() as server:
        await trio.testing.wait_all_tasks_blocked()
        tasks = num_tasks()
        async with trio.open_nursery() as nursery:
            for sample in samples:
                nursery.start_soon(send, sample)
        await until(lambda: num_tasks() == tasks)
        await settled(server.engine)
        assert (await server.client.post("/v1/completions", json={"prompt": "a"})).status_code == 200
        await until(lambda: not server.service.budget.used_bytes)
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("upgrade", ["h2c", "websocket"])
async def test_an_offer_to_upgrade_is_served_as_plain_http(upgrade):
    offer = f"Connection: Upgrade\r\nUpgrade: {upgrade}\r\nHTTP2-Settings: abc\r\n"
    async with simulated_server() as server, await connect(server) as stream:
        for request in (HEALTH[:-2] + offer.encode() + b"\r\n", raw_post({"prompt": "a"}, headers=offer)):
            await stream.send_all(request)
            assert (await read_until(stream, b"\r\n\r\n")).startswith(b"HTTP/1.1 200")


@pytest.mark.slow
async def test_pipelined_requests_and_stray_line_breaks_are_all_answered():
    last = raw_post({"prompt": "a"}, headers="Connection: close\r\n")
    async with simulated_server() as server, await connect(server) as stream:
        await stream.send_all(raw_post({"prompt": "a"}) + b"\r\n" + HEALTH * 1100 + last + b"\r\n")
        assert (await read_until(stream)).count(b"HTTP/1.1 200") == 1102


async def test_a_client_that_never_reads_is_cut_off_by_the_write_deadline():
    body = LONG | {"stream": True, "n": 32, "logprobs": 20, "max_tokens": 4000}
    seen = []
    async with simulated_server(
        SimulatedHardware(9000, step_ticks=0, tokens_per_tick=99), http={"write_timeout": 0.2}
    ) as server:
        with server.engine.observe(seen.append):
            async with await connect(server, raw_post(body)):
                await until(lambda: seen)
                await settled(server.engine)
    assert [event.outcome for event in seen if isinstance(event, events.Ended)] == ["cancelled"]


@pytest.mark.slow
async def test_the_read_timeout_ends_slow_requests_but_not_slow_answers():
    async with simulated_server(http={"read_timeout": 0.5}) as server:
        idle, slow_body = await connect(server, b"GET /hea"), await connect(server, raw_post(LONG)[:-5])
        response = await server.client.post("/v1/completions", json=LONG | {"max_tokens": 300})
        assert response.json()["usage"]["completion_tokens"] == 300
        assert await read_until(idle) == b""
        assert (await read_until(slow_body)).startswith(b"HTTP/1.1 408")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
async def test_tls_serves_http_1_and_sees_hang_ups(tmp_path):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    await trio.run_process([*make.split(), "-out", cert, "-keyout", key], stderr=subprocess.DEVNULL)
    async with (
        simulated_server(http={"ssl_certfile": cert, "ssl_keyfile": key}) as server,
        httpx.AsyncClient(base_url=server.url, verify=ssl.create_default_context(cafile=cert)) as client,
    ):
        await read_until(await connect(server, HEALTH))  # not TLS
        assert (await client.post("/v1/completions", json={"prompt": "a"})).status_code == 200
        async with client.stream("POST", "/v1/completions", json=LONG | {"stream": True, "request_id": "x"}):
            assert server.engine.status().requests[0].id == "x"
        await until(lambda: not server.engine.status().requests, patience_s=5)
