"""Tenants and replicas, as a server's clients and its operator see them."""

import logging

import pytest

import creche
from creche.fuzz import Faults
from creche.http.options import ServerOptions
from creche.http.tenants import HEADER, Tenants
from support.servers import CHAT, connect, metric, raw_post, simulated_server
from support.simulated import until

FILE = """\
- name: search
  key: 0123
  weight: 3
  most-urgent: -1
- name: no
  key: sk-batch
  queue_share: 0.25
- name: behind the gateway
  weight: 2
"""
BODY = {"prompt": "hi", "max_tokens": 3, "ignore_eos": True}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "tenants.yaml").write_text(FILE)
    return path


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_file_is_read_as_it_was_typed(path, encoding, newline):
    path.write_text(FILE, encoding=encoding, newline=newline)
    assert Tenants(ServerOptions(tenants=str(path))).by_key == {
        "0123": creche.Tenant("search", 3, most_urgent=-1),
        "sk-batch": creche.Tenant("no", most_urgent=0, queue_share=0.25),
    }


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "must list 1 to 1024 tenants"),
        ("search: {key: secret}", "must list"),
        ("- secret", "line 1: a tenant needs a line such as"),
        ("- name: a\n  secret: 1", "line 2 is not one of name, key"),
        ("- name: a\n  key:", "key needs one value"),
        ("- name: a\n  key: [secret, b]", "key needs one value"),
        ("- name: a\n  weight: 1\n  weight: 2", "weight is given twice"),
        ("- name: a\n  weight: 0", "weight must be a number of at least 0.001"),
        ("- name: a\n  weight: nan", "weight must be"),
        ("- name: a\n  queue_share: 25%", "queue_share must be a number"),
        ("- name: a\n  most_urgent: 1", "most_urgent must be an integer from"),
        ("- name: a\n- name: a", "line 2: the name 'a' is given twice"),
        ("- {name: a, key: secret}\n- {name: b, key: secret}", "'b' has the same key as 'a'"),
        ("- name: a\n key: secret", "line 2"),
    ],
)
def test_a_bad_file_is_refused_by_its_line_and_no_key_is_shown(path, text, message):
    path.write_text(text)
    with pytest.raises(creche.StartupError, match=message) as caught:
        Tenants(ServerOptions(tenants=str(path)))
    assert "secret" not in str(caught.value).replace(str(path), "")


@pytest.mark.slow
async def test_a_key_or_a_gateway_names_the_tenant_and_usage_is_reported_by_name(path, caplog):
    caplog.set_level(logging.INFO)
    http = {"tenants": str(path), "api_key": ("sk-gateway", "sk-other")}
    async with simulated_server(http=http) as server:

        async def post(headers, **fields):
            return await server.client.post("/v1/completions", json=BODY | fields, headers=headers)

        assert (await post({})).status_code == 401
        assert (await server.client.get("/status", headers=bearer("0123"))).status_code == 401
        await post(bearer("0123") | {HEADER: "ignored"}, priority=-1)
        await post(bearer("sk-gateway") | {HEADER: "behind the gateway"})
        await post(bearer("sk-gateway") | {HEADER: 'é"\\'.encode()})
        await post(bearer("sk-other"))
        for headers, priority in (bearer("0123"), -2), (bearer("sk-batch"), -1), (bearer("sk-other"), -1):
            refused = await post(headers, priority=priority)
            assert (refused.status_code, refused.json()["error"]["param"]) == (400, "priority")
        for name in b"x" * 129, b"\xff":
            assert HEADER in (await post(bearer("sk-gateway") | {HEADER: name})).json()["error"]["message"]
        for number in range(110):
            await post(bearer("sk-gateway") | {HEADER: f"user {number}"})
        text = (await server.client.get("/metrics")).text
    used = {"search": 3, "behind the gateway": 3, 'é"\\': 3, "key-2": 3, "no": 0, "(others)": 36}
    assert {name: metric(text, "creche:tenant_generation_tokens_total", tenant=name) for name in used} == used
    assert "tenant 'search'" in caplog.text and "sk-" not in caplog.text + text


async def test_the_tenant_over_its_share_gets_429_and_the_others_are_served(path):
    async with simulated_server(http={"tenants": str(path)}, max_num_queued_reqs=4) as server:
        long = BODY | {"max_tokens": 4000}
        async with await connect(server, raw_post(long, headers="Authorization: Bearer sk-batch\r\n")):
            await until(lambda: server.engine.status().requests)
            refused = await server.client.post("/v1/messages", json=CHAT, headers={"x-api-key": "sk-batch"})
            served = await server.client.post("/v1/completions", json=BODY, headers=bearer("0123"))
        assert (refused.status_code, served.status_code, refused.headers["Retry-After"]) == (429, 200, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        assert (
            metric((await server.client.get("/metrics")).text, "creche:tenant_refusals_total", tenant="no") == 1
        )


async def test_an_operator_sees_drains_and_resumes_each_replica():
    faults = Faults()
    async with simulated_server(wrap=faults, data_parallel_size=2) as server:
        post = server.client.post
        assert (await post("/replicas/0/drain")).json()["state"] == "drained"
        assert [(await post(f"/replicas/{n}/drain")).status_code for n in (1, 2, "x")] == [400, 400, 404]
        await post("/v1/completions", json=BODY)
        faults.kill_worker(1)
        await until(lambda: server.engine.status().replicas[1].restarts)
        text = (await server.client.get("/metrics")).text
        for name, values in {
            "vllm:generation_tokens_total": [0, 3],
            "vllm:e2e_request_latency_seconds_count": [0, 1],
            "creche:replica_serving": [0, 1],
        }.items():
            assert [metric(text, name, engine=engine) for engine in "01"] == values
        assert [metric(text, "creche:device_faults_total", engine=n, kind="crash") for n in "01"] == [0, 1]
        assert (await post("/replicas/0/resume")).json()["state"] == "serving"
        status = (await server.client.get("/status")).json()
        assert [(worker["replica"], worker["restarts"]) for worker in status["workers"]] == [(0, 0), (1, 1)]


@pytest.mark.parametrize("route, body", [("/tokenize", {"prompt": "hi"}), ("/detokenize", {"tokens": [104]})])
async def test_tokenizing_takes_its_own_tenants_room_in_the_queue(path, route, body):
    async def status(key):
        return (await server.client.post(route, json=body, headers=bearer(key))).status_code

    async with simulated_server(http={"tenants": str(path)}, max_num_queued_reqs=4) as server:
        await server.engine.pause("keep")
        async with server.engine.stream("hi", tenant=server.service.tenants.listed["no"]):
            assert [await status("sk-batch"), await status("0123")] == [429, 200]
        assert (
            metric((await server.client.get("/metrics")).text, "creche:tenant_refusals_total", tenant="no") == 1
        )
