"""Keys, health and the operator's routes."""

from functools import partial

import pytest
import trio
from werkzeug.datastructures import Headers

import creche
from creche.fuzz import Faults, SimulatedHardware
from creche.http.access import check_operator
from creche.http.errors import ApiError
from creche.http.options import ServerOptions
from creche.http.server import open_http
from creche.http.service import Service
from support.servers import connect, events_of, metric, raw_post, read_until, simulated_server
from support.simulated import gather, until

LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
OPERATOR = [("GET", "/status"), ("GET", "/is_paused")]
OPERATOR += [("POST", path) for path in ("/abort_requests", "/reset_prefix_cache", "/pause", "/resume")]


async def statuses(server, routes, **headers):
    return {(await server.client.request(*route, json={}, headers=headers)).status_code for route in routes}


async def test_each_key_opens_its_own_routes():
    client, open_routes = [("GET", "/v1/models")], [("GET", "/health"), ("GET", "/ready"), ("GET", "/metrics")]
    async with simulated_server(http={"api_key": ("other", "user"), "admin_key": "root"}) as server:
        assert await statuses(server, open_routes) == {200}
        guarded = [
            *client,
            *OPERATOR,
            ("POST", "/v1/completions"),
            ("GET", "/unknown"),
            ("GET", "/health/../status"),
        ]
        for wrong in ("", "Bearer", "Bearer use", "Basic root", b"Bearer \xff"):
            assert await statuses(server, guarded, authorization=wrong) == {401}
        assert await statuses(server, client, authorization="Bearer user") == {200}
        assert await statuses(server, OPERATOR, authorization="Bearer user") == {401}
        assert await statuses(server, OPERATOR + client, authorization="bearer root", host="example.com") == {
            200
        }
    assert "secret" not in repr(ServerOptions(admin_key="secret", api_key=("secret",)))
    with pytest.raises(creche.StartupError) as caught:
        ServerOptions(api_key=("secret" * 1000,))
    assert "secret" not in str(caught.value)


async def test_with_no_admin_key_only_local_callers_operate():
    async with simulated_server() as server:
        assert await statuses(server, OPERATOR) == await statuses(server, OPERATOR, origin=server.url) == {200}
        assert (
            await statuses(server, OPERATOR, host="localhost:9")
            == await statuses(server, OPERATOR, host="[::1]")
            == {200}
        )
        for foreign in (
            {"origin": "http://example.com"},
            {"origin": "null"},
            {"host": "localhost.example.com"},
        ):
            assert await statuses(server, OPERATOR, **foreign) == {403}
    async with simulated_server(http={"api_key": ("user",)}) as server:
        assert await statuses(server, OPERATOR) == {401}
    with pytest.raises(ApiError, match="--admin-key"):
        check_operator(Headers({"Host": "localhost"}), ServerOptions(), on_loopback=False)


async def test_health_is_liveness_and_ready_says_why_not():
    async def probe():
        assert (await server.client.get("/health")).status_code == 200
        ready = await server.client.get("/ready")
        return ready.status_code == 200 or (ready.status_code, ready.json()["error"]["code"])

    faults, hardware = Faults(), SimulatedHardware()
    async with simulated_server(hardware, wrap=faults) as server:
        assert await probe() is True
        await server.client.post("/pause?mode=keep")
        assert (await probe(), (await server.client.get("/is_paused")).json()) == (
            (503, "paused"),
            {"is_paused": True},
        )
        await server.client.post("/resume")
        hardware.start_ticks = 10**6
        faults.kill_worker()
        assert await probe() == (503, "restarting")
        async with await connect(server, raw_post(LONG)):
            await until(lambda: server.engine.status().requests)
            server.signal()
            assert await probe() == (503, "draining")
            server.signal()
            with trio.fail_after(10):
                await server.stopped.wait()


async def test_a_server_that_is_loading_is_alive_but_not_ready():
    async with open_http(Service("m", ServerOptions(port=0))) as (url, _):
        for path, status in [(b"/health", b"200"), (b"/metrics", b"200"), (b"/ready", b"503")]:
            async with await trio.open_tcp_stream("127.0.0.1", int(url.rpartition(":")[2])) as stream:
                await stream.send_all(b"GET %s HTTP/1.0\r\n\r\n" % path)
                assert (await read_until(stream)).split()[1] == status


async def test_an_aborted_client_is_told_so_and_a_typing_mistake_aborts_nobody():
    responses = {}

    async def post(name, **more):
        responses[name] = await server.client.post("/v1/completions", json=LONG | {"request_id": name} | more)

    async with simulated_server() as server, trio.open_nursery() as nursery:
        nursery.start_soon(post, "whole")
        nursery.start_soon(lambda: post("streamed", stream=True))
        await until(lambda: len(server.engine.status().requests) == 2)
        for path, body in [
            ("/abort_requests", {"request_id": "x"}),
            ("/abort_requests", None),
            ("/abort_requests", {"request_id": None}),
            ("/abort_requests", {"request_ids": None}),
            ("/abort_requests", {"request_ids": ["whole"], "all": None}),
            ("/abort_requests", {"request_ids": ["whole"], "serial": None}),
            ("/abort_requests", {"serial": 1}),
            ("/abort_requests?request_id=x", {}),
            ("/pause?mod=keep", {}),
            ("/pause", {"mode": "keep"}),
            ("/pause?wait_for_inflight_requests=maybe", {}),
            ("/pause?mode=x", {}),
        ]:
            assert (await server.client.post(path, json=body)).status_code == 400
        assert (await server.client.post("/abort_requests", json={"request_ids": ["whole"]})).json() == {
            "aborted": 1
        }
        assert (await server.client.post("/abort_requests", json={})).json() == {"aborted": 1}
    whole = responses["whole"]
    assert (whole.status_code, whole.headers["x-should-retry"]) == (503, "false")
    assert whole.json()["error"]["code"] == events_of(responses["streamed"])[-1]["error"]["code"] == "aborted"


async def test_a_poison_request_gets_a_500_that_is_not_retried_and_then_a_400():
    faults = Faults()
    faults.poison("bad")
    async with simulated_server(wrap=faults) as server:
        first, second = [await server.client.post("/v1/completions", json={"prompt": "bad"}) for _ in range(2)]
        text = (await server.client.get("/metrics")).text
    assert (first.status_code, first.headers["x-should-retry"], second.status_code) == (500, "false", 400)
    assert (
        metric(text, "creche:poison_requests_total"),
        metric(text, "creche:device_faults_total", kind="crash"),
    ) == (1, 4)


async def test_a_pause_in_vllms_words_waits_and_clears_the_cache():
    body = {"prompt": "a" * 40, "max_tokens": 40, "ignore_eos": True}

    async def pause():
        await until(lambda: server.engine.status().requests)
        return await server.client.post("/pause?wait_for_inflight_requests=True&clear_cache=true")

    async with simulated_server() as server:
        responses = await gather(partial(server.client.post, "/v1/completions", json=body), pause)
        assert ([r.status_code for r in responses], server.engine.status().blocks.cached) == ([200, 200], 0)
