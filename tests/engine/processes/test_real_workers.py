"""Real worker processes that are killed, frozen and poisoned."""

import os
import signal
from functools import partial

import psutil
import pytest
import trio

import creche
from creche import Sampling, events
from creche.fuzz.live.spawn import is_alive
from support import MODEL
from support.faults import open_poisoned_engine
from support.simulated import gather, settled, until

pytestmark = pytest.mark.model


@pytest.mark.restarts
async def test_16_streams_are_bit_identical_across_a_kill_a_freeze_and_the_loss_of_the_loader():
    def request(seed):
        sampling = Sampling(max_tokens=32, seed=seed, logprobs=1, ignore_eos=True)
        return partial(engine.generate, f"Story number {seed}:", sampling)

    async def hurt(signum, victim):
        await until(lambda: sum(r.num_output_tokens for r in engine.status().requests) > 100)
        os.kill(victim(engine.status().workers[0].pid), signum)

    async with creche.open_engine(MODEL, step_timeout=3) as engine:
        requests = [request(seed) for seed in range(16)]
        undisturbed = await gather(*requests)
        blows = [
            (signal.SIGKILL, int, True),
            (signal.SIGSTOP, int, True),
            (signal.SIGSEGV, int, False),
            (signal.SIGKILL, lambda pid: psutil.Process(pid).ppid(), False),
        ]
        for count, (signum, victim, keeps_kv) in enumerate(blows, 1):
            old, seen = psutil.Process(engine.status().workers[0].pid), []
            with engine.observe(seen.append, only=[events.Admitted, events.Finished, events.DeviceFailed]):
                *results, _ = await gather(*requests, partial(hurt, signum, victim))
            kinds = [type(event) for event in seen]
            before = kinds[: kinds.index(events.DeviceFailed)]  # one that runs ahead on drafts may end by then
            num_struck = before.count(events.Admitted) - before.count(events.Finished)
            assert num_struck > 8 and kinds.count(events.Admitted) == 16 + (0 if keeps_kv else num_struck)
            assert [result.choices for result in results] == [result.choices for result in undisturbed]
            assert engine.status().workers[0].restarts == count and not is_alive(old)


@pytest.mark.usefixtures("preloaded")
@pytest.mark.restarts
@pytest.mark.parametrize("ranks", [1, 2])
async def test_a_stream_keeps_its_kv_through_a_kill_and_moves_when_its_replica_is_lost(tiny_llama, ranks):
    sampling, admissions = Sampling(max_tokens=400, seed=1, ignore_eos=True, logprobs=1), []
    options = {"data_parallel_size": 2, "tensor_parallel_size": ranks, "speculation": False}
    async with creche.open_engine(tiny_llama, **options) as engine:
        expected, logprobs = await engine.generate([1, 2, 3], sampling), []
        engine.reset_prefix_cache()
        with engine.observe(admissions.append, only=[events.Admitted]):
            async with engine.stream([1, 2, 3], sampling) as stream:
                logprobs += (await anext(stream)).logprobs
                for victim, num_tokens in (int, 100), (lambda pid: psutil.Process(pid).ppid(), 200):
                    await engine.pause("keep")
                    os.kill(victim(engine.status().workers[ranks - 1].pid), signal.SIGKILL)
                    await until(lambda: engine.status().replicas[0].state == "restarting")
                    engine.resume()
                    while len(logprobs) < num_tokens:
                        logprobs += (await anext(stream)).logprobs
                logprobs += [logprob async for delta in stream for logprob in delta.logprobs]
    assert tuple(logprobs) == expected.logprobs
    assert [event.replica for event in admissions] == [0, 1]


@pytest.mark.usefixtures("preloaded")
async def test_an_8000_token_prompt_is_not_a_hang(shallow_model):
    """It would fit in one step, so only its cost cuts it up."""
    options, steps = {"step_timeout": 2, "max_num_batched_tokens": 8192, "num_threads": 1}, []
    async with creche.open_engine(shallow_model, **options) as engine:
        with engine.observe(steps.append, only=[events.Stepped]):
            result = await engine.generate(list(range(1000, 9000)), Sampling(max_tokens=2, ignore_eos=True))
        assert (len(result.token_ids), engine.status().workers[0].restarts) == (2, 0)
    assert len(steps) > 3


@pytest.mark.parametrize(
    "effect, kind",
    [
        ("raise", "crash"),
        ("die", "crash"),
        ("hang", "timeout"),
        ("allocate", "out of memory"),
        ("nan", None),
        ("sampler", None),
    ],
)
@pytest.mark.usefixtures("preloaded")
@pytest.mark.restarts
async def test_a_poison_request_among_31_fails_alone(tiny_llama, effect, kind):
    async def poison():
        with pytest.raises(creche.GenerationError):
            await engine.generate([262, 1, 2], Sampling(max_tokens=30, ignore_eos=True, logprobs=7))

    options, seen = creche.Options(step_timeout=1 if effect == "hang" else 60), []
    async with open_poisoned_engine(tiny_llama, options, effect) as engine:
        sampling = Sampling(max_tokens=60, seed=1, ignore_eos=True, logprobs=1)
        others = [partial(engine.generate, [i] * 5, sampling) for i in range(31)]
        expected = await gather(*others)
        with engine.observe(seen.append):
            *results, _ = await gather(*others, poison)
        await settled(engine)
        assert await gather(*others) == results == expected
    assert {event.kind for event in seen if isinstance(event, events.DeviceFailed)} == {kind} - {None}


@pytest.mark.parametrize("way_out", ["return", "raise", "cancel", "cancel while loading"])
async def test_leaving_open_engine_by_any_route_leaves_no_process(tiny_llama, way_out):
    before, ours = set(psutil.Process().children(recursive=True)), set()

    async def cancel_once_loading():
        await until(lambda: ours.update(set(psutil.Process().children()) - before) or ours)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        if way_out == "cancel while loading":
            nursery.start_soon(cancel_once_loading)
        try:
            async with creche.open_engine(tiny_llama):
                ours.update(set(psutil.Process().children(recursive=True)) - before)
                if way_out == "raise":
                    raise KeyError
                if way_out == "cancel":
                    nursery.cancel_scope.cancel()
                    await trio.sleep_forever()
        except KeyError:
            assert way_out == "raise"
    assert ours and not any(map(is_alive, ours))
