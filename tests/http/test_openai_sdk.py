"""`creche serve` on the real model, through the `openai` SDK with its replies checked strictly."""

import httpx
import openai
import pytest

pytestmark = pytest.mark.model

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def client(real_server):
    with openai.OpenAI(
        base_url=f"{real_server.url}/v1", api_key="none", _strict_response_validation=True
    ) as client:
        yield client


def test_a_chat_streams_the_answer_that_it_gives_whole(client):
    ask = {"model": "smol", "messages": QUESTION, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**ask)
    *chunks, last = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert "Paris" in whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "stop"
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_text_and_its_token_ids_are_the_same_prompt_and_tiny_settings_are_greedy(client):
    def complete(prompt, **settings):
        return client.completions.create(model="smol", prompt=prompt, **settings).choices[0].text

    greedy = complete(" cat cat", temperature=0)
    assert complete([2644, 2644], temperature=0) == greedy
    assert complete(" cat cat", temperature=1e-30) == complete(" cat cat", temperature=1, top_p=1e-9) == greedy


def test_echo_scores_a_prompt_the_same_twice(real_server):
    body = {"prompt": list(range(1000, 1100)), "echo": True, "max_tokens": 0, "logprobs": 1}
    first, second = (
        httpx.post(f"{real_server.url}/v1/completions", json=body, timeout=60).json() for _ in range(2)
    )
    logprobs = first["choices"][0]["logprobs"]["token_logprobs"]
    assert (len(logprobs), logprobs[0]) == (100, None)
    assert first["choices"] == second["choices"]


def test_the_sdk_raises_its_own_errors(client):
    assert [model.id for model in client.models.list()] == ["smol"]
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="gpt-4", messages=QUESTION)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192"):
        client.completions.create(model="smol", prompt=" cat" * 9000, stream=True)


def test_the_log_names_the_back_end(real_server):
    assert any("Back end cpu-" in line for line in real_server.log)
