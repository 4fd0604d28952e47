"""Servers on loopback: the real command in a process, or the HTTP stack over a simulated engine."""

import json
import re
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import httpx
import trio
from prometheus_client.parser import text_string_to_metric_families

from creche.fuzz import open_simulated_engine
from creche.http.options import ServerOptions
from creche.http.server import serve
from creche.http.service import Service
from creche.nursery import open_plain_nursery

CRECHE = (sys.executable, "-m", "creche")
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 400, "seed": 1}
LOGS = []  # of every server that has been started


@contextmanager
def server_process(*args, command=CRECHE, **popen):
    process = subprocess.Popen(
        [*command, "serve", *args, "--port", "0"], stderr=subprocess.PIPE, text=True, **popen
    )
    try:
        LOGS.append(log := [])
        for line in process.stderr:
            log.append(line)
            if ready := re.search(r'Serving .* at (http[^\s"]+)', line):
                break
        else:
            raise AssertionError("the server did not start:\n" + "".join(log))
        threading.Thread(target=lambda: [log.append(line) for line in process.stderr], daemon=True).start()
        yield SimpleNamespace(url=ready[1], port=int(ready[1].rpartition(":")[2]), process=process, log=log)
    finally:
        process.kill()
        process.wait()


def simulated_server(hardware=None, *, http=None, **options):
    return serving(open_simulated_engine(hardware, **options), http)


@asynccontextmanager
async def serving(opening_engine, http):
    service = Service("m", ServerOptions(port=0, **http or {}))
    signal, signals = trio.open_memory_channel(2)
    ready, urls = trio.open_memory_channel(1)
    stopped = trio.Event()

    async def run():
        await serve(service, opening_engine, signals.receive, ready.send_nowait)
        stopped.set()

    async with open_plain_nursery() as nursery:
        nursery.start_soon(run)
        url = await urls.receive()
        limits = httpx.Limits(max_connections=None)
        plain = {"trust_env": False, "verify": False}  # there is no TLS, and certificates take 50 ms to load
        async with httpx.AsyncClient(base_url=url, timeout=60, limits=limits, **plain) as client:
            yield SimpleNamespace(
                url=url,
                port=int(url.rpartition(":")[2]),
                client=client,
                service=service,
                engine=service.engine,
                signal=lambda: signal.send_nowait(None),
                stopped=stopped,
            )
        nursery.cancel_scope.cancel()


def raw_post(body, path="/v1/completions", headers=""):
    data = json.dumps(body).encode()
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(data)}\r\n\r\n".encode()
        + data
    )


async def connect(server, data=b""):
    stream = await trio.open_tcp_stream("127.0.0.1", server.port)
    await stream.send_all(data)
    return stream


async def read_until(stream, marker=None):
    """Up to and including the marker, or else to the end."""
    received = b""
    with trio.fail_after(60):
        while (marker is None or marker not in received) and (data := await stream.receive_some()):
            received += data
    return received


def events_of(response):
    *events, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def fold_chat(chunks):
    """The message that a streamed chat adds up to, with its finish reason."""
    message = {"content": "", "reasoning": "", "calls": []}
    for choice in (chunk["choices"][0] for chunk in chunks):
        delta = choice.get("delta") or choice["message"]
        for name in ("content", "reasoning"):
            message[name] += delta.get(name) or ""
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                message["calls"].append([call["function"]["name"], ""])
            message["calls"][call.get("index", -1)][1] += call["function"]["arguments"]
    return message | {"finish_reason": choice["finish_reason"]}


def metric(text, name, **labels):
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    (value,) = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
    return value


async def chat(server, **body):
    """The message, which must be the same whole and streamed."""
    whole = await server.client.post("/v1/chat/completions", json=CHAT | body)
    assert whole.status_code == 200, whole.text
    streamed = await server.client.post("/v1/chat/completions", json=CHAT | body | {"stream": True})
    assert fold_chat(events_of(streamed)) == fold_chat([whole.json()])
    return fold_chat([whole.json()])


def named_events(response):
    """The events of a stream in which each has its type as its name."""
    assert response.status_code == 200, response.text
    *blocks, end = response.text.split("\n\n")
    pairs = [re.fullmatch(r"event: (.+)\ndata: (.+)", block).groups() for block in blocks if block[0] != ":"]
    events = [json.loads(data) for _, data in pairs]
    assert ([event["type"] for event in events], end) == ([name for name, _ in pairs], "")
    return events
