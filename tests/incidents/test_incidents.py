"""Five failures that were reported against vLLM, on real servers with the command lines of the reports."""

import json
import os
import shutil
import signal
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import httpx
import psutil
import pytest
import trio

import creche
from creche import Sampling, events
from creche.fuzz.live.spawn import is_alive
from support import MODEL
from support.isolation import isolated
from support.servers import connect, metric, raw_post, server_process
from support.simulated import gather, until

pytestmark = pytest.mark.model

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:gpu_cache_usage_perc")


@contextmanager
def serving(line, **popen):
    """It must also stop cleanly, with no traceback and no process left."""
    with server_process(*line.split(), **popen) as server:
        yield server
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(60) == 0
    psutil.wait_procs([process for process in family if is_alive(process)], timeout=20)
    assert [process.cmdline() for process in family if is_alive(process)] == []
    assert "Traceback" not in "".join(server.log)


@asynccontextmanager
async def client_of(server):
    async with httpx.AsyncClient(base_url=server.url, timeout=120, trust_env=False) as client:
        yield client


async def answer(client, route, **body):
    response = await client.post(route, json={"seed": 1, "ignore_eos": True, "logprobs": True} | body)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


async def status_when(client, condition):
    with trio.fail_after(120):
        while not condition(status := (await client.get("/status")).json()):  # noqa: ASYNC110
            await trio.sleep(0.02)
    return status


async def assert_empty(client, restarts=0):
    status = await status_when(client, lambda status: not (status["requests"] or status["blocks"]["held"]))
    text = (await client.get("/metrics")).text
    assert [metric(text, name) for name in GAUGES] == [0, 0, 0]
    assert {worker["restarts"] for worker in status["workers"]} == {restarts}
    return text


async def give_up_under_load(client, restarts=0, meanwhile=trio.lowlevel.checkpoint):
    """Users of non-streaming chat who lose patience at any moment, around one who does not."""

    def chat(text, max_tokens):
        return answer(client, CHAT, messages=[{"role": "user", "content": text}], max_tokens=max_tokens)

    async def impatient(number):
        for patience_s in 0.003, 0.03, 0.2, 0.6:
            with trio.move_on_after(patience_s * (1 + number / 4)):
                await chat(f"We all begin with the same few words. Tell story {number}.", 4000)

    witness = partial(chat, "We all begin with the same few words. Now count.", 32)
    alone = await witness()
    crowded, *_ = await gather(witness, meanwhile, *(partial(impatient, number) for number in range(12)))
    assert crowded == alone == await witness()
    assert metric(await assert_empty(client, restarts), "creche:requests_total", outcome="cancelled") >= 12


@pytest.fixture(scope="module")
def multi_step_server():
    with serving(f"{MODEL} --num-scheduler-steps 8") as server:
        yield server


async def test_1_clients_that_give_up_under_multi_step_scheduling_touch_nobody_else(multi_step_server):
    async with client_of(multi_step_server) as client:
        await give_up_under_load(client)


async def test_5_json_mode_under_multi_step_scheduling_touches_nobody_else(multi_step_server):
    async with client_of(multi_step_server) as client:
        others = [partial(answer, client, COMPLETIONS, prompt=f"Story {n}:", logprobs=1) for n in range(4)]
        body = {"prompt": "A person's name and age, in JSON: ", "max_tokens": 200, "temperature": 0}
        in_json = partial(
            answer, client, COMPLETIONS, **body, logprobs=None, response_format={"type": "json_object"}
        )
        alone = await gather(*others)
        *crowded, (choice,) = await gather(*others, in_json)
        assert crowded == alone
        assert choice["finish_reason"] == "stop" and isinstance(json.loads(choice["text"]), dict)
        await assert_empty(client)


@isolated
@pytest.mark.restarts
async def test_2_the_same_on_four_awq_ranks_under_ray_and_a_failure_leaves_a_record(tiny_awq_llama, tmp_path):
    async def kill_a_rank():
        status = await status_when(client, lambda status: status["blocks"]["held"])
        os.kill(status["workers"][2]["pid"], signal.SIGKILL)

    model = shutil.copytree(tiny_awq_llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    line = (
        f"--model {model} --tensor-parallel-size 4 --gpu-memory-utilization 0.95 --enforce-eager "
        "--trust-remote-code --worker-use-ray --enable-prefix-caching --num-scheduler-steps 8 --dtype half "
        "--max-model-len 32768"
    )
    with serving(line) as server:
        async with client_of(server) as client:
            await give_up_under_load(client)
            await give_up_under_load(client, restarts=1, meanwhile=kill_a_rank)
    assert any("Device lost (crash): the worker of rank 2 died of signal 9" in line for line in server.log)


async def test_3_no_zombies_a_slow_prefill_is_no_hang_and_the_queue_can_be_purged(tiny_mixtral):
    timeout_s, prompt = 1.5, [token % 251 for token in range(32000)]
    env = os.environ | {"VLLM_ENGINE_ITERATION_TIMEOUT_S": str(timeout_s)}
    with serving(f"--model {tiny_mixtral} --tensor-parallel-size 4 --enable-prefix-caching", env=env) as server:
        async with client_of(server) as client:
            bodies = [{"prompt": [n, *prompt[:20000]], "max_tokens": 99, "stream": True} for n in range(6)]
            doomed = [await connect(server, raw_post(body)) for body in bodies]
            status = await status_when(client, lambda s: len(s["requests"]) == 6 and s["blocks"]["held"])
            assert not any(request["num_output_tokens"] for request in status["requests"])
            for stream in doomed:
                await stream.aclose()
            await assert_empty(client)

            async def purge():
                await status_when(client, lambda status: len(status["requests"]) == 6)
                return (await client.post("/abort_requests", json={})).json()

            posts = [partial(client.post, COMPLETIONS, json=body | {"stream": False}) for body in bodies]
            *replies, purged = await gather(*posts, purge)
            assert ([reply.json()["error"]["code"] for reply in replies], purged) == (
                ["aborted"] * 6,
                {"aborted": 6},
            )

            await answer(client, COMPLETIONS, prompt=prompt, max_tokens=1, logprobs=None)
            text = await assert_empty(client)
            assert metric(text, "vllm:request_prefill_time_seconds_sum") > timeout_s


async def test_4_an_urgent_request_starts_at_once_and_its_victims_lose_nothing(tiny_llama):
    async def urgent():
        await status_when(
            client, lambda status: sum(r["num_output_tokens"] > 0 for r in status["requests"]) == 10
        )
        await answer(client, COMPLETIONS, prompt="Now!", max_tokens=8, priority=-100, logprobs=None)
        return (await client.get("/status")).json()["requests"]

    line = (
        f"--model {tiny_llama} --host 127.0.0.1 --port 0 --seed 42 --trust-remote-code --scheduling-policy "
        "priority --tensor-parallel-size 2 --max-num-seqs 10 --enable_chunked_prefill False"
    )
    with serving(line) as server:
        async with client_of(server) as client:
            crowd = [
                partial(answer, client, COMPLETIONS, prompt=f"Story {n}", max_tokens=200, logprobs=1)
                for n in range(15)
            ]
            undisturbed = await gather(*crowd)
            *disturbed, left = await gather(*crowd, urgent)
            assert len(left) == 15 and disturbed == undisturbed
            assert metric(await assert_empty(client), "vllm:num_preemptions_total") == 1


@pytest.mark.usefixtures("preloaded")
async def test_4_through_the_python_api(tiny_llama):
    async def urgent():
        await until(lambda: sum(r.num_output_tokens > 0 for r in engine.status().requests) == 10)
        await engine.generate(
            "Now!", Sampling(max_tokens=8, ignore_eos=True), priority=-100, request_id="urgent"
        )

    options = {"seed": 42, "trust_remote_code": True, "scheduling_policy": "priority", "max_num_seqs": 10}
    async with creche.open_engine(
        tiny_llama, tensor_parallel_size=2, enable_chunked_prefill=False, **options
    ) as engine:
        sampling, seen = Sampling(max_tokens=100, seed=1, ignore_eos=True, logprobs=1), []
        crowd = [partial(engine.generate, f"Story {n}", sampling) for n in range(15)]
        undisturbed = await gather(*crowd)
        with engine.observe(seen.append):
            *disturbed, _ = await gather(*crowd, urgent)
    assert [result.choices for result in disturbed] == [result.choices for result in undisturbed]
    assert next(event for event in seen if isinstance(event, events.Finished)).request_id == "urgent"
    assert sum(isinstance(event, events.Preempted) for event in seen) == 1
