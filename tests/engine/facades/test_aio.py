"""`creche.aio`, on the simulated engine."""

import asyncio
import runpy
import socket
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from functools import partial, wraps
from pathlib import Path

import httpx
import pytest
import uvicorn

import creche
from support.simulated import solo

SHORT = creche.Sampling(max_tokens=8, seed=1, ignore_eos=True)
ENDLESS = creche.Sampling(max_tokens=4000, seed=1, ignore_eos=True)
EXAMPLE = Path(__file__).parents[3] / "examples/fastapi_app.py"

pytestmark = pytest.mark.usefixtures("hardware")


def on_asyncio(test):
    @wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@asynccontextmanager
async def one_request_is_freed(engine):
    ended = asyncio.Queue()
    with engine.observe(ended.put_nowait, only=[creche.events.Ended]):
        yield
        assert (await asyncio.wait_for(ended.get(), 30)).outcome == "cancelled"
    await until(lambda: not (engine.status().requests or engine.status().blocks.held))


@on_asyncio
async def test_tasks_get_the_answers_that_they_would_alone():
    prompts = [f"prompt {number}" for number in range(8)]
    async with creche.aio.open_engine("m") as engine:
        results = await asyncio.gather(*(engine.generate(prompt, SHORT) for prompt in prompts))
        assert [result.token_ids for result in results] == [solo(prompt, SHORT) for prompt in prompts]
        async with engine.stream("one", SHORT) as stream:
            assert tuple([t async for delta in stream for t in delta.token_ids]) == solo("one", SHORT)
        async with engine.stream("one", SHORT) as stream:
            assert (await stream.result()).token_ids == solo("one", SHORT)
        with pytest.raises(creche.InvalidRequestError, match="prompt 1"):
            await engine.generate(["one", "x" * 5000])
        with pytest.raises(creche.DeadlineError):
            await engine.generate("one", ENDLESS, timeout=0.02)
    with pytest.raises(creche.EngineStoppedError):
        await engine.generate("one")


async def read_all(engine):
    async with engine.stream("one", ENDLESS) as stream:
        async for _ in stream:
            pass


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("work", [lambda engine: engine.generate("one", ENDLESS), read_all])
@on_asyncio
async def test_a_cancelled_task_frees_its_request(work, times):
    async with creche.aio.open_engine("m") as engine, one_request_is_freed(engine):
        task = asyncio.create_task(work(engine))
        await until(lambda: engine.status().blocks.held)
        for _ in range(times):
            task.cancel()
            await asyncio.sleep(0)
        with pytest.raises(asyncio.CancelledError):
            await task


@on_asyncio
async def test_an_abandoned_generator_frees_its_request():
    async def deltas(engine):
        async with engine.stream("one", ENDLESS) as stream:
            async for delta in stream:
                yield delta

    async with creche.aio.open_engine("m") as engine, one_request_is_freed(engine):
        async for _ in deltas(engine):
            break


@on_asyncio
async def test_a_read_that_times_out_loses_no_delta():
    async with creche.aio.open_engine("m") as engine:
        await engine.pause()
        async with engine.stream("one", SHORT) as stream:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.01)
            engine.resume()
            with pytest.raises(RuntimeError, match="cancelled"):
                await stream.result()
            assert tuple([t async for delta in stream for t in delta.token_ids]) == solo("one", SHORT)


@on_asyncio
async def test_cancelling_a_load_stops_it(hardware):
    hardware.start_ticks = 1 << 20
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.05), creche.aio.open_engine("m"):
            pass


@on_asyncio
async def test_an_observer_is_called_on_its_own_loop():
    threads = []
    async with creche.aio.open_engine("m") as engine:
        with engine.observe(lambda event: threads.append(threading.current_thread())):
            await engine.generate("one", SHORT)
    assert set(threads) == {threading.current_thread()}


@pytest.mark.parametrize("route", ["/stream", "/answer"])
@on_asyncio
async def test_the_fastapi_example_frees_the_request_of_a_client_that_hangs_up(route, monkeypatch):
    monkeypatch.setattr(creche, "Sampling", partial(creche.Sampling, ignore_eos=True))
    app = runpy.run_path(EXAMPLE)["app"]
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        engine = app.state.engine
        async with httpx.AsyncClient(base_url=url, timeout=30, trust_env=False) as client:
            async with one_request_is_freed(engine):
                asking = asyncio.create_task(client.get(route, params={"question": "hi", "max_tokens": 4000}))
                await until(lambda: engine.status().blocks.held)
                asking.cancel()
            assert (await client.get("/load")).json() == {"requests": 0, "blocks": 0}
            reply = await client.get(route, params={"question": "hi", "max_tokens": 8})
            assert reply.status_code == 200 and len(reply.text) > 2
        server.should_exit = True
        await serving


@pytest.mark.slow
def test_the_trio_engine_under_asyncio_says_what_to_use_and_asyncio_is_imported_only_on_demand():
    program = """if True:
        import sys, creche
        assert not {"asyncio", "torch", "transformers"} & sys.modules.keys()
        assert creche.aio.open_engine
        import asyncio
        asyncio.run(creche.open_engine("m").__aenter__())
    """
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "creche.aio.open_engine" in errors.splitlines()[-1]
