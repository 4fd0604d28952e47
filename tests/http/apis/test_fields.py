"""A field that OpenAI, Anthropic or vLLM knows is honoured, refused, or listed as having no effect."""

import attrs
import pytest
from anthropic.types import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from creche.fuzz.dialects import CHAT as CHATS
from creche.fuzz.dialects import COMPLETIONS, MESSAGES, RESPONSES, ask
from creche.http.apis import fields
from creche.http.apis.chat import ChatBody
from creche.http.apis.completions import CompletionBody
from creche.http.apis.messages import body as messages
from creche.http.apis.responses import body as responses
from support.scripted import CAPABLE, scripted_server
from support.servers import CHAT, chat, events_of, simulated_server

# What vLLM 0.36 adds to the vendors' fields.
EVERYWHERE = """cache_salt ec_transfer_params kv_transfer_params min_tokens mm_payload return_mm_kwargs top_k
    vllm_xargs watermarking"""
IN_OPENAIS = """ignore_eos include_stop_str_in_output min_p priority repetition_penalty request_id session_id
    skip_special_tokens spaces_between_special_tokens stop_token_ids structured_outputs thinking_token_budget"""
WITH_CHOICES = """add_special_tokens allowed_token_ids bad_words echo length_penalty logprob_token_ids
    prompt_logprobs repetition_detection response_format return_token_ids return_token_offsets
    return_tokens_as_token_ids return_weight_versions routed_experts_prompt_start stream_interval
    truncate_prompt_tokens truncation_side use_beam_search"""
IN_CHATS = """add_generation_prompt chat_template chat_template_kwargs continue_final_message documents
    include_reasoning media_io_kwargs mm_processor_kwargs return_prompt_text"""
IN_RESPONSES = """chat_template_kwargs enable_response_messages frequency_penalty include_reasoning logit_bias
    media_io_kwargs mm_processor_kwargs presence_penalty previous_input_messages seed stop"""
APIS = {  # our body and refusals, the SDK's type, and vLLM's additions
    COMPLETIONS: (
        *(CompletionBody, fields.UNSUPPORTED, completion_create_params.CompletionCreateParamsStreaming),
        f"{IN_OPENAIS} {WITH_CHOICES} prompt_embeds",
    ),
    CHATS: (
        *(ChatBody, fields.UNSUPPORTED, chat_create_params.CompletionCreateParamsStreaming),
        f"{IN_OPENAIS} {WITH_CHOICES} {IN_CHATS}",
    ),
    RESPONSES: (
        *(responses.ResponsesBody, responses.REFUSED, response_create_params.ResponseCreateParamsStreaming),
        f"{IN_OPENAIS} {IN_RESPONSES}",
    ),
    MESSAGES: (
        *(messages.MessagesBody, messages.REFUSED, message_create_params.MessageCreateParamsStreaming),
        "chat_template_kwargs",
    ),
}
THOUGHT = "<think>dark</think>Ok."


@pytest.mark.parametrize("route", APIS)
async def test_every_known_field_is_accounted_for(route):
    body, refused, vendors, vllms = APIS[route]
    known = {*vendors.__annotations__, *EVERYWHERE.split(), *vllms.split()}
    assert known - {*attrs.fields_dict(body), *refused, *fields.WITHOUT_EFFECT} == set()
    async with simulated_server() as server:

        async def post(**more):
            return await server.client.post(route, json=ask(route, "hi", 1) | more)

        for name in refused:
            response = await post(**{name: "something"})
            assert response.status_code == 400 and name in response.json()["error"]["message"]
        harmless = {name: values[0] for name, values in refused.items() if values}
        assert (await post(**harmless)).status_code == 200


async def test_stop_reason_is_the_string_or_token_that_ended_the_answer():
    cases = [
        ({}, None),
        ({"stop": ["x", " t"]}, " t"),
        ({"stop_token_ids": [32]}, 32),
        ({"max_tokens": 1}, None),
    ]
    async with scripted_server("one two") as server:
        for route in COMPLETIONS, CHATS:
            for more, reason in cases:
                body = ask(route, "hi", 50) | more
                whole = (await server.client.post(route, json=body)).json()
                *_, last = events_of(await server.client.post(route, json=body | {"stream": True}))
                assert whole["choices"][0]["stop_reason"] == last["choices"][0]["stop_reason"] == reason


@pytest.mark.parametrize(
    "body, reasoning, content",
    [
        ({}, "dark", "Ok."),
        ({"include_reasoning": False}, "", "Ok."),
        ({"thinking_token_budget": -1}, "dark", "Ok."),
        ({"thinking_token_budget": 4}, "dark", "Ok."),
        ({"thinking_token_budget": 3}, "dar", ""),  # the script ends where it is overruled
        ({"thinking_token_budget": 2, "guided_choice": ["yes"]}, "da", "yes"),
        ({"reasoning_effort": "none"}, "", ""),
    ],
)
async def test_reasoning_is_hidden_or_cut_short_on_request(body, reasoning, content):
    async with scripted_server(THOUGHT) as server:
        message = await chat(server, **body)
    assert (message["reasoning"], message["content"], message["finish_reason"]) == (reasoning, content, "stop")


async def test_the_template_gets_the_effort_and_the_requests_variables_over_the_operators():
    template = "{{ reasoning_effort }} {{ enable_thinking }} {{ mood }}|" + CAPABLE
    async with scripted_server("", template, default_chat_template_kwargs={"mood": "calm"}) as server:
        await chat(server, reasoning_effort="high")
        await chat(server, reasoning_effort="none", chat_template_kwargs={"mood": "wild"})
    assert [prompt.partition("|")[0] for prompt in server.prompts[::2]] == ["high True calm", "none False wild"]


async def test_tokens_may_be_spelled_as_ids_and_a_prompt_cut_at_either_end():
    async with scripted_server("A") as server:

        async def complete(**body):
            reply = await server.client.post(COMPLETIONS, json={"prompt": "abcdef", "max_tokens": 1} | body)
            return reply.json()["choices"][0]

        assert (await complete(logprobs=0, return_tokens_as_token_ids=True))["logprobs"]["tokens"] == [
            "token_id:65"
        ]
        await complete(truncate_prompt_tokens=2)
        await complete(truncate_prompt_tokens=2, truncation_side="right")
    assert server.prompts[1:] == ["ef", "ab"]


async def test_a_top_p_of_zero_is_greedy():
    async with simulated_server() as server:
        short = {"max_tokens": 20, "ignore_eos": True}
        assert (
            await chat(server, **short, top_p=0)
            == await chat(server, **short, temperature=0)
            != await chat(server, **short)
        )


async def test_a_model_can_be_got_by_name_and_the_load_counts_replies():
    async with simulated_server(http={"api_key": ("k",)}) as server:
        client = server.client
        assert [(await client.request(method, "/ping")).status_code for method in ("GET", "POST")] == [200, 200]
        client.headers["Authorization"] = "Bearer k"
        assert [(await client.get("/v1/models/m")).json()] == (await client.get("/v1/models")).json()["data"]
        assert (await client.get("/v1/models/org/other")).json()["error"]["code"] == "model_not_found"
        await server.engine.pause("keep")
        assert (await client.get("/load")).json() == {"server_load": 0}
        async with client.stream("POST", CHATS, json=CHAT | {"stream": True}):
            assert (await client.get("/load")).json() == {"server_load": 1}


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/responses"])
async def test_only_a_request_that_is_too_long_gets_the_code_that_makes_an_agent_shorten_it(route):
    async with simulated_server(max_model_len=200) as server:

        async def error_of(body):
            return (await server.client.post(route, json=body)).json()["error"]

        assert (await error_of(ask(route, "a" * 300, 1)))["code"] == "context_length_exceeded"
        quoted = await error_of(ask(route, "a", 1) | {"truncation_side": "maximum context length"})
        assert "maximum context length" in quoted["message"] and quoted["code"] is None
