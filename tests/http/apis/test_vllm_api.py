"""vLLM's fields, routes and headers, on the simulated engine."""

import json
import logging

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from creche import Sampling
from creche.fuzz import SimulatedHardware, open_simulated_engine
from support.servers import CHAT, chat, events_of, metric, simulated_server

PARAMETERS = {
    "properties": {"on": {"$ref": "#/$defs/b"}},
    "required": ["on"],
    "$defs": {"b": {"type": "boolean"}},
}
TOOLS = [{"type": "function", "function": {"name": "lamp", "parameters": PARAMETERS}}]


@pytest.mark.slow
async def test_auto_tools_and_reasoning_are_split_from_what_the_model_writes():
    call = '<tool_call>{"name": "lamp", "arguments": {"on": true}}</tool_call>'
    script = {"tools": TOOLS, "guided_choice": [f"<think>dark</think>Ok.{call}{call}"]}
    async with simulated_server(http={"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}) as server:
        both, one = await chat(server, **script), await chat(server, **script, parallel_tool_calls=False)
        none = await chat(server, **script, tool_choice="none")
    calls = [["lamp", '{"on": true}']] * 2
    assert both == {"reasoning": "dark", "content": "Ok.", "calls": calls, "finish_reason": "tool_calls"}
    assert one["calls"] == calls[:1]
    assert (none["content"], none["finish_reason"]) == (f"Ok.{call}{call}", "stop")


async def test_required_and_named_tools_are_enforced():
    named = {"type": "function", "function": {"name": "lamp"}}
    async with simulated_server(SimulatedHardware(step_ticks=0, tokens_per_tick=99)) as server:
        for choice, reason in [("required", "tool_calls"), (named, "stop")]:
            message = await chat(server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
            ((name, arguments),) = message["calls"]
            assert (name, message["finish_reason"], message["content"]) == ("lamp", reason, "")
            assert json.loads(arguments) in ({"on": True}, {"on": False})
            assert (await chat(server, tools=TOOLS, tool_choice=choice, max_tokens=3))[
                "finish_reason"
            ] == "length"


@pytest.mark.parametrize(
    "change, param, words",
    [
        ({"guided_json": {"properties": {"a": 7}}}, "guided_json", "object or boolean"),
        (
            {"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}},
            "structured_outputs",
            "uniqueItems",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {"type": "null"}}}}},
            "response_format",
            '"not"',
        ),
        ({"response_format": {"type": "xml"}}, "response_format", "json_object"),
        ({"guided_regex": "(["}, "guided_regex", "unclosed"),
        ({"guided_regex": "a(?=b)"}, "guided_regex", "look-ahead"),
        ({"guided_regex": "a" * 300_000}, "guided_regex", "262144"),
        ({"guided_choice": []}, "guided_choice", "one or more"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "second kind"),
        ({"guided_json": json.loads('{"a":' * 70 + "1" + "}" * 70)}, "guided_json", "64 levels"),
        ({"logit_bias": {"257": 1}}, "logit_bias", "0 to 256"),
        ({"logit_bias": {"a": 1}}, "logit_bias", "int"),
        ({"min_tokens": 401}, "min_tokens", "max_tokens"),
        ({"messages": CHAT["messages"] * 10_001}, "messages", "10000"),
        ({"tools": TOOLS * 2, "tool_choice": "required"}, "tools", "of its own"),
        ({"tool_choice": "required"}, "tool_choice", "one of the tools"),
        ({"guided_regex": "a", "allowed_token_ids": [98]}, None, "no next token"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_refusal_names_the_field_as_the_client_spelled_it(change, param, words):
    async with simulated_server() as server:
        response = await server.client.post("/v1/chat/completions", json=CHAT | change)
    error = response.json()["error"]
    assert (response.status_code, error["param"], words in error["message"]) == (400, param, True), error


JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 300, 2**64, 0.5, 1e300, "", "a", "\n\0", "auto", "function"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "name", "function", "role", "content", "json", "1"]), inner, max_size=3
        )
    ),
    max_leaves=4,
)
VALID = {
    "stream": True,
    "n": 2,
    "echo": True,
    "logprobs": 1,
    "top_logprobs": 2,
    "prompt_logprobs": 1,
    "stop": ["a"],
    "min_tokens": 2,
    "allowed_token_ids": [97, 256],
    "bad_words": ["a"],
    "logit_bias": {"97": 100},
    "top_p": 0.5,
    "repetition_penalty": 0.01,
    "presence_penalty": 2,
    "truncate_prompt_tokens": 1,
    "return_token_ids": True,
    "tools": TOOLS,
    "tool_choice": "required",
    "response_format": {"type": "json_object"},
    "max_tokens": 0,
    "guided_grammar": 'root ::= "a"+',
    "structured_outputs": {"regex": "b"},
    "request_id": "é\r\n",
    "seed": -1,
    "stream_options": {"include_usage": True},
    "chat_template_kwargs": {"a": 1},
    "prompt": [[1], "a"],
    "top_k": 3,
    "messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}],
    "tokens": [1],
    "priority": -1,
    "cache_salt": "a",
    "stop_token_ids": [97],
    "ignore_eos": True,
    "return_token_strs": True,
}
FIELD = st.sampled_from(sorted(VALID)).flatmap(
    lambda name: st.tuples(st.just(name), st.just(VALID[name]) | JUNK)
)


@settings(max_examples=40)
@given(st.lists(st.lists(FIELD, max_size=4).map(dict), min_size=12, max_size=12))
@pytest.mark.slow
def test_no_body_valid_or_nearly_so_gets_a_500(changes):
    async def run():
        http = {"tool_call_parser": "mistral", "reasoning_parser": "qwen3"}
        async with simulated_server(SimulatedHardware(step_ticks=0, tokens_per_tick=99), http=http) as server:
            bases = {"/v1/completions": {"prompt": "a"}, "/v1/chat/completions": CHAT, "/tokenize": CHAT}
            for path, base in (bases | {"/detokenize": {"tokens": []}}).items():
                for change in changes:
                    body = base | {"max_tokens": 4, "max_completion_tokens": 4} | change
                    response = await server.client.post(path, json=body)
                    assert response.status_code in (200, 400) and "server_error" not in response.text, (
                        path,
                        change,
                    )

    trio.run(run)


async def test_token_ids_prompt_logprobs_and_truncation():
    body = {"prompt": "hello", "truncate_prompt_tokens": 3, "return_token_ids": True, "prompt_logprobs": 1}
    async with simulated_server() as server:
        (choice,) = (await server.client.post("/v1/completions", json=body | {"ignore_eos": True})).json()[
            "choices"
        ]
        reply = (await server.client.post("/v1/chat/completions", json=CHAT | body | {"max_tokens": 1})).json()
    assert (choice["prompt_token_ids"], len(choice["token_ids"])) == (list(b"llo"), 16)
    assert choice["prompt_logprobs"][0] is None
    assert choice["prompt_logprobs"][2]["111"].keys() == {"logprob", "rank", "decoded_token"}
    assert (reply["prompt_token_ids"], len(reply["prompt_logprobs"])) == (list(b"t: "), 3)


async def test_a_request_id_comes_back_as_text_in_its_header_and_the_log(caplog):
    caplog.set_level(logging.INFO, "creche")
    async with simulated_server() as server:
        given = await server.client.post(
            "/v1/completions", json={"prompt": "a"}, headers={"X-Request-Id": "r-1"}
        )
        odd = await server.client.post("/v1/completions", json={"prompt": "a", "request_id": "é\r\nX: y"})
    assert given.json()["id"] == given.headers["x-request-id"] == "r-1"
    assert (odd.headers["x-request-id"], "x" in odd.headers) == ("%C3%A9%0D%0AX:%20y", False)
    assert "Request 'é\\r\\nX: y' finished: 1 tokens in" in caplog.text


async def test_cors_a_root_path_and_several_names():
    http = {
        "allowed_origins": ("http://a",),
        "root_path": "/llm",
        "api_key": ("k",),
        "served_model_name": ("x", "y"),
    }
    ask = {
        "Origin": "http://a",
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    async with simulated_server(http=http) as server:
        preflight = await server.client.options("/llm/v1/completions", headers=ask)
        assert (await server.client.get("/llm/status")).status_code == 401
        server.client.headers["Authorization"] = "Bearer k"
        for path in ("/llm/v1/completions", "/v1/completions"):
            reply = await server.client.post(
                path, json={"prompt": "a", "model": "y"}, headers={"Origin": "http://b"}
            )
            assert reply.json()["model"] == "x" and "access-control-allow-origin" not in reply.headers
        assert (await server.client.get("/version")).json()["version"][0].isdigit()
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, "http://a")
    assert preflight.headers["access-control-allow-headers"] == "authorization"


async def test_histograms_exist_from_the_start_and_add_up():
    async with simulated_server() as server:
        before = (await server.client.get("/metrics")).text
        await server.client.post(
            "/v1/completions", json={"prompt": "abc", "max_tokens": 10, "ignore_eos": True}
        )
        after = (await server.client.get("/metrics")).text
    phases = [f"request_{phase}_time_seconds" for phase in ("queue", "prefill", "decode")]
    once = [
        *phases,
        "time_to_first_token_seconds",
        "e2e_request_latency_seconds",
        "request_time_per_output_token_seconds",
    ]
    counts = dict.fromkeys(once, 1) | {"inter_token_latency_seconds": 9, "time_per_output_token_seconds": 9}
    for name, count in counts.items():
        assert (metric(before, f"vllm:{name}_count"), metric(after, f"vllm:{name}_count")) == (0, count)
    total = metric(after, "vllm:time_to_first_token_seconds_sum") + metric(
        after, "vllm:inter_token_latency_seconds_sum"
    )
    assert metric(after, "vllm:e2e_request_latency_seconds_sum") == pytest.approx(total)
    assert [metric(after, "vllm:request_prompt_tokens_bucket", le=le) for le in ("2.0", "5.0")] == [0, 1]
    assert metric(after, "vllm:request_generation_tokens_sum") == 10
    assert metric(before, "vllm:cache_config_info", block_size="16", num_gpu_blocks="256") == 1


@pytest.mark.slow
async def test_statistics_are_logged_while_busy_and_not_while_idle(autojump_clock, caplog):
    caplog.set_level(logging.INFO, "creche")
    async with open_simulated_engine() as engine:
        await engine.generate("a", Sampling(max_tokens=3000, ignore_eos=True))  # about 15 s
        await trio.sleep(1000)
    lines = [record.getMessage() for record in caplog.records]
    assert len(lines) == 2 and "output 204.7 tokens/s; 1 running, 0 waiting" in lines[0]


@pytest.mark.parametrize(
    "path, body", [("chat/completions", CHAT), ("completions", {"prompt": "hi", "seed": 1})]
)
async def test_chunks_of_only_text_have_the_fields_of_any_other(path, body):
    async def merged(**extra):
        asked = body | {"stream": True, "max_tokens": 30, "ignore_eos": True, "n": 2, "request_id": "?"} | extra
        by_choice = {}
        for chunk in events_of(await server.client.post(f"/v1/{path}", json=asked)):
            (choice,) = chunk["choices"]
            for fields in (chunk, choice):
                for name in ("created", "token_ids", "prompt_token_ids"):
                    fields.pop(name, None)
            text = choice.pop("text") if "text" in choice else choice["delta"].pop("content")
            by_choice[json.dumps(chunk)] = by_choice.get(json.dumps(chunk), "") + text
        return set(by_choice), sorted("".join(by_choice.values()))

    async with simulated_server() as server:
        assert await merged() == await merged(return_token_ids=True)
