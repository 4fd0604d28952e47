"""Bodies and replies draw on one budget of bytes."""

import gc
import json
import tracemalloc
from contextlib import AsyncExitStack

import pytest
import trio
import trio.testing

from creche.fuzz import SimulatedHardware
from creche.http.errors import ApiError
from creche.http.transport.budget import Budget
from support.servers import connect, metric, raw_post, read_until, simulated_server
from support.simulated import gather, until

MIB = 1 << 20
SMALL = {"prompt": "a", "max_tokens": 1}
FAST = {"num_blocks": 4000, "step_ticks": 0, "tokens_per_tick": 10**6}


def unfinished(line, num_bytes, headers=""):
    return (
        f"{line} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {num_bytes + 1}\r\n\r\n".encode()
        + bytes(num_bytes)
    )


def test_large_leases_leave_room_for_small_ones_and_all_is_given_back():
    budget = Budget(1024)
    with budget.lease() as a, budget.lease() as b, budget.lease() as c:
        a.take(256)
        b.take(256)
        with pytest.raises(ApiError) as full:
            c.take(5)
        c.take(4)
        with pytest.raises(ApiError) as too_large:
            a.take(1)
        assert (full.value.status, too_large.value.status, budget.used_bytes) == (503, 413, 516)
    assert budget.used_bytes == 0


async def test_growing_replies_all_finish_in_turn_and_never_pass_the_budget():
    budget, used = Budget(1000), []

    async def reply():
        with budget.lease() as lease:
            for _ in range(25):
                await lease.take_when_free(10)
                used.append(budget.used_bytes)
                await trio.lowlevel.checkpoint()

    with trio.fail_after(10):
        await gather(*[reply] * 20)
    assert len(used) == 500 and 500 < max(used) <= 1000


@pytest.mark.parametrize("line", ["GET /health", "POST /health", "OPTIONS /v1/completions", "POST /tokenize"])
@pytest.mark.slow
async def test_a_body_that_no_key_vouches_for_takes_no_memory(line):
    request = unfinished(line, 8 * MIB, "Access-Control-Request-Method: POST\r\n")
    async with simulated_server(http={"api_key": ("k",)}) as server:
        tracemalloc.start()
        streams = [await connect(server, request) for _ in range(3)]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert server.service.budget.used_bytes == 0 and peak < 4 * MIB
        for stream in streams:
            await stream.aclose()


async def test_unfinished_bodies_fill_their_share_and_a_small_request_still_runs():
    async with simulated_server(http={"max_buffered_bytes": 32 * MIB}) as server:
        budget, streams = server.service.budget, []
        for count in 1, 2:
            streams.append(await connect(server, unfinished("POST /v1/completions", 8 * MIB - 1)))
            await until(lambda count=count: budget.used_bytes == count * (8 * MIB - 1))
        refused = await server.client.post("/v1/completions", json=SMALL | {"x": "a" * MIB})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert (await server.client.post("/v1/completions", json=SMALL)).status_code == 200
        assert metric((await server.client.get("/metrics")).text, "creche:buffered_bytes") == 16 * MIB - 2
        for stream in streams:
            await stream.aclose()
        await until(lambda: budget.used_bytes == 0)


@pytest.mark.parametrize(
    "body",
    [
        {"x": [1e308] * 300_000},
        {"prompt": "a" * 3000, "n": 8, "echo": True, "logprobs": 20, "stream": True},
        {"n": 128, "bad_words": ["a" * 128] * 256},
    ],
    ids=["its objects", "its prompt's logprobs", "its choices' bans"],
)
async def test_a_request_that_could_never_fit_is_refused_before_any_200(body):
    async with simulated_server(http={"max_buffered_bytes": 32 * MIB}) as server:
        response = await server.client.post("/v1/completions", json=SMALL | body)
        await until(lambda: server.service.budget.used_bytes == 0)
    assert (response.status_code, "--max-buffered-bytes" in response.text) == (413, True)


@pytest.mark.slow
async def test_a_reply_far_larger_than_a_requests_share_is_written_as_it_is_made():
    body = {"prompt": ["é" * 2000] * 4, "n": 128, "max_tokens": 0, "echo": True, "return_token_ids": True}
    async with simulated_server(SimulatedHardware(**FAST), http={"max_buffered_bytes": 10 * MIB}) as server:
        response = await server.client.post("/v1/completions", json=body)
    assert len(response.content) > 9 * MIB
    assert [(c["index"], c["text"]) for c in response.json()["choices"]] == [
        (i, "é" * 2000) for i in range(512)
    ]


async def test_pipelined_bytes_are_leased():
    long = raw_post({"prompt": "a", "max_tokens": 4000, "ignore_eos": True})
    async with simulated_server() as server:
        async with await connect(server, long + bytes(900_000)):
            await until(lambda: server.service.budget.used_bytes > 800_000)
        await until(lambda: server.service.budget.used_bytes == 0)


@pytest.mark.parametrize(
    "head, status",
    [
        ("GET ?a HTTP/1.1", 400),
        ("GET http://[/ HTTP/1.1", 400),
        ("OPTIONS * HTTP/1.1", 400),
        ("GET http://localhost/health HTTP/1.1", 200),
        ("GET /health?%ff=%ff HTTP/1.1", 200),
        ("GET /health HTTP/1.1" + "\r\na: b" * 254, 200),
        ("GET /health HTTP/1.1" + "\r\na: b" * 255, 431),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_an_odd_head_is_the_clients_fault(head, status, caplog):
    request = f"{head}\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode()
    async with simulated_server() as server, await connect(server, request) as stream:
        assert int((await read_until(stream)).split()[1]) == status
    assert not caplog.records


async def test_an_enormous_number_in_any_field_is_served_or_refused(caplog):
    names = "max_tokens min_tokens top_k seed n priority timeout temperature logprobs truncate_prompt_tokens"
    fields = [f'"{name}": N' for name in names.split()]
    fields += ['"prompt": [N]', '"logit_bias": {"N": 1}', '"logit_bias": {"1": N}', '"stop_token_ids": [N]']
    fields += ['"allowed_token_ids": [N]', '"guided_json": {"const": N}', '"max_tokens": N, "min_tokens": N']
    async with simulated_server() as server:
        for field in fields:
            for number in "9" * 4300, "-" + "9" * 4299, "9" * 4301, "1e999", str(2**64):
                body = json.dumps(SMALL)[:-1] + ", " + field.replace("N", number) + "}"
                response = await server.client.post("/v1/completions", content=body)
                assert response.status_code in (200, 400) and len(response.text) < 1000, field
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("ending", ["finished", "deadline", "hung up", "hung up streaming", "hung up sending"])
@pytest.mark.slow
async def test_what_a_request_held_is_freed_with_its_lease_and_not_at_some_later_collection(ending):
    body = {"prompt": [1000] * 100_000 + [1], "truncate_prompt_tokens": 1, "ignore_eos": True, "x": "a" * MIB}
    body |= {"max_tokens": 1 if ending == "finished" else 4000, "stream": "streaming" in ending}
    request = raw_post(
        body | {"timeout": 0.2 if ending == "deadline" else None}, headers="Connection: close\r\n"
    )
    request = request[:-1] if "sending" in ending else request
    async with simulated_server() as server:
        gc.disable()
        tracemalloc.start()
        try:
            async with await connect(server, request) as stream:
                if "hung up" in ending:
                    await until(lambda: server.service.budget.used_bytes > MIB)
                    await until(lambda: "sending" in ending or server.engine.status().requests)
                else:
                    await read_until(stream)
            await until(lambda: not server.service.budget.used_bytes)
            await trio.testing.wait_all_tasks_blocked()
            held, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
    assert held < MIB < peak


@pytest.mark.slow
async def test_a_queued_request_is_not_charged_for_tokens_that_it_does_not_have_yet():
    body = {"prompt": "a" * 100, "n": 8, "max_tokens": 256, "logprobs": 20, "prompt_logprobs": 20}
    async with simulated_server() as server, AsyncExitStack() as stack:
        await server.engine.pause()
        for _ in range(200):
            await stack.enter_async_context(await connect(server, raw_post(body)))
        await until(lambda: len(server.engine.status().requests) == 200)
        assert server.service.budget.used_bytes < 10 * MIB
        server.engine.resume()
        await until(lambda: server.service.budget.used_bytes > 12 * MIB)
