import json
import re
import sys
from pathlib import Path

import attrs
import numpy as np
import openai
import pytest
import trio
from pytest import approx

from creche.fuzz import SimulatedHardware
from support.servers import connect, metric, raw_post, simulated_server
from support.simulated import settled, until
from support.toy_poolers import CLASSIFIER, ENCODER, RERANKER, logit, raw, unit


def server_for(pooler, **options):
    hardware = SimulatedHardware(pooler=pooler, step_ticks=0, tokens_per_tick=1000)
    return simulated_server(hardware, max_model_len=64, **options)


async def post(server, path, **body):
    response = await server.client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


async def test_embeddings_of_text_and_tokens_as_floats_and_through_the_sdks_base64():
    async with server_for(ENCODER) as server:
        reply = await post(server, "/v1/embeddings", model="m", input=["ab", "c"], dimensions=4)
        assert [(item["index"], item["object"]) for item in reply["data"]] == [
            (0, "embedding"),
            (1, "embedding"),
        ]
        assert reply["data"][1]["embedding"] == approx(unit("c", 4))
        assert (reply["object"], reply["model"], reply["usage"]["total_tokens"]) == ("list", "m", 3)

        def with_sdk(given):
            with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
                return client.embeddings.create(model="m", input=given, dimensions=4).data[0].embedding

        for given in ["ab", [97, 98], [[97, 98]]]:
            assert await trio.to_thread.run_sync(with_sdk, given) == reply["data"][0]["embedding"]
        chat = await post(
            server, "/v1/embeddings", messages=[{"role": "user", "content": "a"}], normalize=False
        )
        assert chat["data"][0]["embedding"] == raw("user: a\n").tolist()
        assert metric((await server.client.get("/metrics")).text, "vllm:prompt_tokens_total") == 17


async def test_rerank_and_score_under_each_of_their_names():
    documents = ["one", "two", "three"]
    scores = [float(logit("q", document)) for document in documents]
    async with server_for(RERANKER) as server:
        for path in ["/rerank", "/v1/rerank", "/v2/rerank"]:
            given = ["one", {"text": "two"}, "three"]
            reply = await post(server, path, query="q", documents=given, top_n=2, use_activation=False)
            assert reply["results"] == [
                {"index": index, "relevance_score": scores[index], "document": {"text": documents[index]}}
                for index in np.argsort(scores)[::-1][:2]
            ]
        for path, query, others in [
            ("/score", "text_1", "text_2"),
            ("/v1/score", "queries", "documents"),
            ("/score", "queries", "items"),
            ("/score", "data_1", "data_2"),
        ]:
            reply = await post(server, path, **{query: "q", others: documents}, use_activation=False)
            assert [item["score"] for item in reply["data"]] == scores


async def test_classify_names_the_likeliest_label():
    async with server_for(CLASSIFIER) as server:
        (item,) = (await post(server, "/classify", input="abc"))["data"]
    odds = np.exp(raw("abc", 3))
    assert item == {
        "index": 0,
        "label": CLASSIFIER.labels[odds.argmax()],
        "probs": approx(odds / odds.sum()),
        "num_classes": 3,
    }


async def test_bad_requests_get_a_400_that_names_the_cause():
    async with server_for(ENCODER) as server:
        for path, body, problem in [
            ("/v1/embeddings", {}, "either input or messages"),
            ("/v1/embeddings", {"input": []}, "must not be empty"),
            ("/v1/embeddings", {"input": ["a", "b" * 65]}, "prompt 1: This model's maximum context length"),
            ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048"),
            ("/v1/embeddings", {"input": ["a", 1]}, "prompt 1"),
            ("/v1/embeddings", {"input": [1, "a"]}, "token 1"),
            ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
            ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
            ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
            ("/v1/rerank", {"query": "a", "documents": []}, "documents must not be empty"),
            ("/v1/rerank", {"query": "a" * 70_000, "documents": ["a"] * 1000}, "shorten the query"),
            ("/v1/score", {"text_1": "a", "queries": "a", "text_2": "b"}, "exactly one of queries"),
            ("/classify", {"input": "a"}, "cannot classify"),
            ("/v1/completions", {"prompt": "a"}, "does not generate"),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "does not generate"),
        ]:
            response = await server.client.post(path, content=json.dumps(body))
            assert (response.status_code, problem in response.json()["error"]["message"]) == (400, True), (
                response.text
            )


async def test_a_hang_up_frees_a_pooling_requests_blocks_and_bytes():
    async with simulated_server(SimulatedHardware(pooler=ENCODER), max_model_len=64) as server:
        stream = await connect(server, raw_post({"input": ["x" * 60] * 2000}, "/v1/embeddings"))
        await until(lambda: server.engine.status().blocks.held)
        assert server.service.budget.used_bytes > 2000 * 8 * 4
        await stream.aclose()
        await settled(server.engine)
        await until(lambda: not server.service.budget.used_bytes)
        text = (await server.client.get("/metrics")).text
        assert metric(text, "creche:requests_total", outcome="cancelled") == 1


async def test_n_times_the_prompts_of_a_completion_must_fit_in_the_queue():
    async with simulated_server(max_num_queued_reqs=5) as server:
        response = await server.client.post("/v1/completions", json={"prompt": ["a", "b"], "n": 3})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "n")
    assert "may be at most 5" in response.text


@pytest.mark.slow
async def test_the_langchain_example_runs_on_two_servers():
    example = Path(__file__).parents[3] / "examples" / "retrieval.py"
    hardware = SimulatedHardware(step_ticks=0, tokens_per_tick=1000)
    async with (
        simulated_server(hardware) as chat,
        simulated_server(attrs.evolve(hardware, pooler=ENCODER)) as embeddings,
    ):
        done = await trio.run_process([sys.executable, example, chat.url, embeddings.url], capture_stdout=True)
    question, *documents = re.findall(r'"(What .*|[A-Z][^"]*\.)",?$', example.read_text(), re.M)[::-1]
    assert len(documents) == 3
    best = max(documents, key=lambda document: unit(document) @ unit(question))
    assert done.stdout.decode().startswith(f"Found: {best}\nAnswer: ")
