"""What holds for all four APIs alike. The simulator checks the same over many more cases."""

import pytest
import trio

from creche import Sampling
from creche.fuzz import Faults
from creche.fuzz.bare_request import BareRequest
from creche.fuzz.dialects import COMPLETIONS, MESSAGES, ROUTES, ask, parts_of
from creche.http import exchange
from support.servers import connect, raw_post, read_until, simulated_server
from support.simulated import settled, solo, until

RENDERED = "user: hi\nassistant: "
every_api = pytest.mark.parametrize("route", ROUTES)


def body_for(route, max_tokens, **more):
    return (
        ask(route, RENDERED if route == COMPLETIONS else "hi", max_tokens)
        | {"seed": 7, "ignore_eos": True}
        | more
    )


@every_api
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
async def test_a_seed_gives_its_solo_answer_though_the_worker_is_killed(route, stream):
    faults, reply = Faults(), BareRequest()
    async with simulated_server(wrap=faults) as server, await connect(server) as connection:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(reply.post, connection, route, body_for(route, 100, stream=stream))
            await until(lambda: any(request.num_output_tokens for request in server.engine.status().requests))
            faults.kill_worker()
        assert server.engine.status().workers[0].restarts == 1
    tokens = solo(RENDERED, Sampling(max_tokens=100, seed=7, ignore_eos=True))
    parts = list(parts_of(reply.payloads))
    assert "".join(part.text for part in parts) == bytes(t for t in tokens if t < 256).decode(errors="replace")
    assert parts[-1].finish_reason == "length"


@every_api
@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_frees_the_request(route, stream):
    async with simulated_server() as server:
        async with await connect(server, raw_post(body_for(route, 4000, stream=stream), route)):
            await until(lambda: server.engine.status().blocks.held)
        with trio.fail_after(5):  # the answer would take longer
            await settled(server.engine)
        await until(lambda: not server.service.budget.used_bytes)


@every_api
async def test_a_quiet_stream_is_kept_alive(route, monkeypatch):
    monkeypatch.setattr(exchange, "QUIET_S", 0.02)
    sign = b"event: ping\n" if route == MESSAGES else b": keep-alive\n\n"
    async with simulated_server() as server:
        await server.engine.pause("keep")
        async with await connect(server, raw_post(body_for(route, 5, stream=True), route)) as connection:
            assert sign in await read_until(connection, sign)
            server.engine.resume()
            assert (await read_until(connection, b"\r\n0\r\n\r\n")).endswith(b"\n\n\r\n0\r\n\r\n")


async def test_an_unknown_route_lists_the_routes_and_openapi_describes_each():
    async with simulated_server() as server:
        message = (await server.client.post("/v1/respones", json={})).json()["error"]["message"]
        described = (await server.client.get("/openapi.json")).json()
    operations = {
        f"{m.upper()} {path}": about
        for path, methods in described["paths"].items()
        for m, about in methods.items()
    }
    assert set(message.partition("the routes are ")[2].split(", ")) == operations.keys()
    assert [name for name, about in operations.items() if not about["summary"]] == []
    for route in ROUTES:
        name = operations[f"POST {route}"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        assert (
            body_for(route, 1).keys()
            <= described["components"]["schemas"][name.split("/")[-1]]["properties"].keys()
        )
