"""Faults of the device and operator control, on the simulated device in virtual time."""

from functools import partial

import pytest
import trio

import creche
from creche import Sampling, events
from creche.engine.device.protocol import Compile, DeviceLostError
from creche.fuzz import Faults, SimulatedHardware, open_simulated_engine
from support.faults import ANSWER, LONG, attempt, restarts
from support.simulated import Tap, gather, settled, solo


@pytest.mark.parametrize("fault", ["kill_worker", "freeze_worker", "fail_next_step"])
@pytest.mark.parametrize("depth", [1, 8])
async def test_streams_outlive_their_worker_and_new_requests_wait(autojump_clock, fault, depth, caplog):
    faults, prompts = Faults(), [f"secret {i}" for i in range(16)]

    async def disturb():
        await trio.sleep(0.5)
        getattr(faults, fault)()
        await trio.sleep(3.5 if fault == "freeze_worker" else 0.5)
        assert not engine.is_ready
        return await attempt(engine, "late")

    options = {"step_timeout": 3, "num_scheduler_steps": depth}
    async with open_simulated_engine(SimulatedHardware(start_ticks=1024), wrap=faults, **options) as engine:
        results = await gather(*(partial(attempt, engine, p, request_id="a\nb") for p in prompts), disturb)
        assert restarts(engine) == 1 and engine.is_ready
        await settled(engine)
    assert results == [solo(prompt, ANSWER) for prompt in [*prompts, "late"]]
    (line,) = [record.getMessage() for record in caplog.records if record.levelname != "INFO"]
    assert "16 rows: 'a\\nb'[" in line and "secret" not in line


async def test_a_row_that_fails_to_detokenize_fails_alone(autojump_clock, monkeypatch):
    async with open_simulated_engine() as engine:
        with monkeypatch.context() as broken:
            broken.setattr("creche.engine.text.stream._start_of_partial", lambda text, stop: 1 / 0)
            bad = partial(attempt, engine, "a", Sampling(stop="never", max_tokens=9, n=2, ignore_eos=True))
            assert await gather(bad, partial(attempt, engine, "b")) == [
                creche.GenerationError,
                solo("b", ANSWER),
            ]
        await settled(engine)


async def test_a_device_that_fails_every_step_blames_nobody_and_stops_the_engine(autojump_clock):
    faults, seen = Faults(), []
    async with open_simulated_engine(wrap=faults, max_restarts=4) as engine:
        for _ in range(100):
            faults.fail_next_step()
        with engine.observe(seen.append):
            assert await attempt(engine, "innocent") is creche.EngineStoppedError
        assert "injected" in str(await engine.wait_for_failure())
        with pytest.raises(creche.EngineStoppedError, match="has failed"):
            await engine.generate("next")
    assert not any(isinstance(event, events.Blamed) for event in seen)


async def test_a_lone_request_survives_many_kills_that_it_did_not_cause(autojump_clock):
    faults, received = Faults(), []
    async with open_simulated_engine(wrap=faults) as engine, engine.stream("a", LONG) as stream:
        async for delta in stream:
            received += delta.token_ids
            if len(received) % 25 == 0:
                faults.kill_worker()
    assert tuple(received) == solo("a", LONG)


async def test_time_in_the_queue_never_counts_towards_the_step_timeout(autojump_clock):
    async with open_simulated_engine(step_timeout=0.5, num_scheduler_steps=8) as engine:
        await trio.sleep(100)
        assert await attempt(engine, "x" * 4000) == solo("x" * 4000, ANSWER)
        assert restarts(engine) == 0


@pytest.mark.restarts
@pytest.mark.slow
async def test_hardware_that_turns_slow_degrades_and_blames_nobody(autojump_clock):
    hardware, prompts = SimulatedHardware(tokens_per_tick=16), [str(i) * 40 for i in range(32)]
    async with open_simulated_engine(hardware, step_timeout=1) as engine:
        hardware.tokens_per_tick = 1 / 100  # ten tokens a second
        results = await gather(*(partial(attempt, engine, prompt) for prompt in prompts))
        assert 0 < restarts(engine) < 10
    assert results == [solo(prompt, ANSWER) for prompt in prompts]


@pytest.mark.slow
async def test_running_out_of_memory_shrinks_the_step(autojump_clock):
    faults, prompts = Faults(), [str(i) * 60 for i in range(32)]
    faults.max_step_tokens = 20
    async with open_simulated_engine(SimulatedHardware(1000), wrap=faults) as engine:
        results = await gather(*(partial(attempt, engine, prompt, LONG) for prompt in prompts))
        assert 0 < restarts(engine) < 10
    assert results == [solo(prompt, LONG) for prompt in prompts]


async def test_loading_has_an_allowance_of_its_own(autojump_clock):
    slow = SimulatedHardware(start_ticks=100 * 1024)
    async with open_simulated_engine(slow, step_timeout=1, load_timeout=101) as engine:
        await trio.sleep(500)
        assert (await attempt(engine, "a"), restarts(engine)) == (solo("a", ANSWER), 0)
    with pytest.raises(creche.StartupError, match="--load-timeout"):
        async with open_simulated_engine(slow, load_timeout=99):
            pass


async def test_abort_ends_the_named_requests_or_all(autojump_clock):
    async def operate():
        await trio.sleep(0.1)
        first = engine.abort(["a", "unknown"]), engine.abort("a"), engine.abort([])
        await trio.sleep(0.4)
        return *first, engine.abort()

    async with open_simulated_engine() as engine:
        requests = [
            partial(attempt, engine, "x", s, request_id=i)
            for i, s in zip("aabc", [LONG, LONG, ANSWER, LONG], strict=True)
        ]
        results = await gather(*requests, operate)
        await settled(engine)
    assert results == [
        creche.AbortedError,
        creche.AbortedError,
        solo("x", ANSWER),
        creche.AbortedError,
        (2, 0, 0, 1),
    ]


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
async def test_a_pause_idles_the_device_and_holds_new_requests(autojump_clock, mode):
    tap = Tap()

    async def operate():
        await trio.sleep(0.1)
        await engine.pause(mode)
        num_answers = len(tap.answers)
        assert engine.is_paused and not engine.is_ready
        async with engine.stream("new", ANSWER) as held:
            await trio.sleep(1000)
            assert len(tap.answers) == num_answers
            assert len(engine.status().requests) == (2 if mode == "keep" else 1)
            assert bool(engine.status().blocks.held) == (mode == "keep")
            engine.resume()
            return (await held.result()).token_ids

    async with open_simulated_engine(wrap=tap, num_scheduler_steps=8) as engine:
        results = await gather(partial(attempt, engine, "old", LONG), operate)
    assert results == [creche.AbortedError if mode == "abort" else solo("old", LONG), solo("new", ANSWER)]


async def test_resetting_the_cache_forgets_prefixes_and_disturbs_nobody(autojump_clock):
    async with open_simulated_engine() as engine, engine.stream("x" * 50, LONG) as running:
        await trio.sleep(0.2)
        engine.reset_prefix_cache()
        assert (await engine.generate("x" * 50, ANSWER)).usage.cached_tokens == 0
        assert (await running.result()).token_ids == solo("x" * 50, LONG)


@pytest.mark.restarts
async def test_a_lone_request_whose_large_steps_get_the_worker_killed_runs_in_small_ones(autojump_clock):
    class KilledWhenLarge(Tap):
        async def receive(self):
            answer = await super().receive()
            if answer.duration_s > 0.1:
                raise DeviceLostError("died of signal 9")
            return answer

    async with open_simulated_engine(wrap=KilledWhenLarge()) as engine:
        assert await attempt(engine, "x" * 3000) == solo("x" * 3000, ANSWER)
        assert restarts(engine) > 0


@pytest.mark.slow
async def test_steps_grow_back_quickly_once_a_hanging_request_has_left(autojump_clock):
    async def batch_s(name):
        began = trio.current_time()
        await gather(*(partial(attempt, engine, f"{name}{i}" * 20) for i in range(16)))
        return trio.current_time() - began

    faults = Faults()
    faults.poison("!", "hang")
    async with open_simulated_engine(wrap=faults) as engine:
        before_s = await batch_s("a")
        for number in range(5):
            await gather(partial(batch_s, "b"), partial(attempt, engine, f"!{number}", timeout=30))
        assert await batch_s("c") < 1.2 * before_s


async def test_a_group_that_can_never_be_placed_again_uses_up_the_restarts(autojump_clock):
    faults, hardware = Faults(), SimulatedHardware()
    async with open_simulated_engine(
        hardware, wrap=faults, worker_use_ray=True, placement_timeout=600
    ) as engine:
        hardware.start_ticks = 600 * 1024
        for _ in range(100):
            faults.fail_next_start()
        faults.kill_worker()
        with trio.fail_after(12 * 600):
            assert await attempt(engine, "waiting") is creche.EngineStoppedError


@pytest.mark.parametrize("effect, timeout", [("crash", None), ("hang", None), ("hang", 10)])
async def test_a_worker_that_passes_one_token_and_fails_every_request_is_the_one_at_fault(
    autojump_clock, effect, timeout
):
    faults, seen, endings = Faults(), [], []
    faults.poison([], effect, position=1)
    async with open_simulated_engine(wrap=faults) as engine:
        with engine.observe(seen.append):
            while creche.EngineStoppedError not in endings and len(endings) < 500:
                endings.append(await attempt(engine, f"request {len(endings)}", timeout=timeout))
        with pytest.raises(creche.EngineStoppedError) as caught:
            await engine.generate("next")
    assert isinstance(caught.value.__cause__, DeviceLostError)
    assert not any(isinstance(event, events.Blamed) for event in seen)


@pytest.mark.parametrize("start_s, freezes", [(10**6, True), (40, False)])
async def test_a_replacement_that_freezes_is_replaced_and_a_slow_one_gets_longer(
    autojump_clock, start_s, freezes
):
    faults, hardware = Faults(), SimulatedHardware(start_ticks=1024)
    async with open_simulated_engine(hardware, wrap=faults, step_timeout=2) as engine:
        hardware.start_ticks = start_s * 1024
        faults.kill_worker()
        await trio.sleep(1)
        if freezes:
            hardware.start_ticks = 1024
        with trio.fail_after(10 if freezes else 100):
            assert await attempt(engine, "a") == solo("a", ANSWER)


@pytest.mark.parametrize("moment", ["in its prompt", "in its answer", "swapped out"])
async def test_no_kv_from_before_a_reset_is_published_after_it(autojump_clock, moment):
    prompt, options = "x" * 600, {"preemption_mode": "swap", "max_num_seqs": 1, "max_num_batched_tokens": 64}
    async with open_simulated_engine(**options) as engine, engine.stream(prompt, LONG) as running:
        await trio.sleep(0.2 if moment == "in its prompt" else 1)
        async with engine.stream("urgent", ANSWER, priority=-(moment == "swapped out")):
            await trio.sleep(0.1)
            assert (engine.status().requests[0].state == "swapped") == (moment == "swapped out")
            engine.reset_prefix_cache()
        assert (await running.result()).token_ids == solo(prompt, LONG)
        await settled(engine)
        assert engine.status().blocks.cached == 0


async def test_workers_that_freeze_at_every_start_use_up_the_restarts(autojump_clock):
    faults, hardware = Faults(), SimulatedHardware()
    async with open_simulated_engine(hardware, wrap=faults) as engine:
        hardware.start_ticks = 10**12
        faults.kill_worker()
        with trio.fail_after(11 * engine.options.load_timeout):
            assert await attempt(engine, "waiting") is creche.EngineStoppedError


@pytest.mark.restarts
async def test_a_worker_that_freezes_over_a_grammar_is_a_timeout(autojump_clock):
    class Frozen(Tap):
        async def send(self, command):
            if self.answers or not isinstance(command, Compile):
                await super().send(command)

    seen, sampling = [], Sampling(max_tokens=2, structured=creche.Structured(regex="aa"))
    async with open_simulated_engine(wrap=Frozen()) as engine:
        with engine.observe(seen.append):
            assert await attempt(engine, "x", sampling) == (97, 97)
    assert [event.kind for event in seen if isinstance(event, events.DeviceFailed)] == ["timeout"]
