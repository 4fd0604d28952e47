import pytest
from prometheus_client.parser import text_string_to_metric_families

import creche
from creche.fuzz import SimulatedHardware
from support.servers import CHAT, events_of, named_events, simulated_server
from support.simulated import solo

BODY = {"prompt": "hi", "max_tokens": 8, "seed": 1, "ignore_eos": True, "return_token_ids": True}
SAMPLING = creche.Sampling(max_tokens=8, seed=1, ignore_eos=True)


def server_with(**options):
    return simulated_server(SimulatedHardware(step_ticks=0, tokens_per_tick=1000), enable_lora=True, **options)


async def test_an_adapter_is_loaded_picked_by_model_listed_replaced_and_unloaded():
    async with server_with() as server:
        post = server.client.post

        async def answer():
            reply = (await post("/v1/completions", json=BODY | {"model": "sql"})).json()
            return reply["model"], tuple(reply["choices"][0]["token_ids"])

        load = {"lora_name": "sql", "lora_path": "adapter/1"}
        assert (await post("/v1/load_lora_adapter", json=load)).text.startswith("Success")
        assert await answer() == ("sql", solo("hi", SAMPLING, adapter=1))
        cards = (await server.client.get("/v1/models")).json()["data"]
        assert [(card["id"], card["root"], card["parent"]) for card in cards] == [
            ("m", "simulated", None),
            ("sql", "adapter/1", "m"),
        ]
        for bad in [
            {},
            {"lora_name": "m"},
            {"lora_path": "broken", "load_inplace": True},
            {"lora_path": "a\0"},
        ]:
            assert (await post("/v1/load_lora_adapter", json=load | bad)).status_code == 400
        assert (await post("/v1/load_lora_adapter", json=load)).json()["error"]["param"] == "lora_name"
        await post("/v1/load_lora_adapter", json=load | {"lora_path": "adapter/2", "load_inplace": True})
        assert await answer() == ("sql", solo("hi", SAMPLING, adapter=2))
        statuses = [
            (await post("/v1/unload_lora_adapter", json={"lora_name": "sql"})).status_code for _ in "12"
        ]
        assert statuses == [200, 404]
        assert (await post("/v1/completions", json=BODY | {"model": "sql"})).status_code == 404


async def test_every_api_says_which_weights_answered():
    async with server_with() as server:
        post = server.client.post

        async def fingerprints():
            chat = CHAT | {"max_tokens": 3}
            response = {"input": "hi", "max_output_tokens": 3}
            replies = [
                (await post("/v1/completions", json=BODY)).json(),
                *events_of(await post("/v1/chat/completions", json=chat | {"stream": True})),
                (await post("/v1/messages", json=chat)).json(),
                named_events(await post("/v1/messages", json=chat | {"stream": True}))[-2],
                (await post("/v1/responses", json=response)).json(),
                (await server.client.get("/status")).json(),
            ]
            return {reply["system_fingerprint"] for reply in replies}

        (old,) = await fingerprints()
        assert (await post("/update_weights", json={"weight_dir": "broken"})).status_code == 400
        assert await fingerprints() == {old}
        updated = (await post("/update_weights", json={"weight_dir": "weights/1"})).json()
        assert updated["weights"] == {"source": "weights/1", "digest": "1", "version": 1}
        assert await fingerprints() == {updated["system_fingerprint"]} != {old}


async def test_a_clients_key_changes_nothing_that_is_served():
    async with server_with(http={"api_key": ("client",), "admin_key": "admin"}) as server:
        for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights"):
            response = await server.client.post(path, json={}, headers={"Authorization": "Bearer client"})
            assert response.status_code == 401


async def test_a_gateway_sees_which_adapters_run_and_which_wait():
    modules = ('a"\\=adapter/1', "b=adapter/2")
    async with simulated_server(enable_lora=True, max_loras=1, lora_modules=modules) as server:
        long = creche.Sampling(max_tokens=250, ignore_eos=True)
        async with server.engine.stream("hi", long, adapter='a"\\') as first:
            await anext(first)
            async with server.engine.stream("hi", long, adapter="b"):
                text = server.service.metrics.render(server.engine.status()).decode()
    (family,) = [f for f in text_string_to_metric_families(text) if f.name == "vllm:lora_requests_info"]
    assert [sample.labels for sample in family.samples] == [
        {"max_lora": "1", "running_lora_adapters": 'a"\\', "waiting_lora_adapters": "b"}
    ]


async def test_an_adapter_may_not_start_with_the_models_name():
    with pytest.raises(creche.StartupError, match="own name"):
        async with server_with(lora_modules=("m=adapter/1",)):
            pass


async def test_an_adapter_that_goes_just_as_a_request_names_it_is_a_404_too(monkeypatch):
    async def find_and_unload(model):
        found = await find(model)
        server.engine.unload_adapter(found)
        return found

    async with simulated_server(enable_lora=True, lora_modules=["sql=adapter/1"]) as server:
        find = server.service.adapter_for
        monkeypatch.setattr(server.service, "adapter_for", find_and_unload)
        reply = await server.client.post("/v1/completions", json={"model": "sql", "prompt": "a"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "model_not_found")
