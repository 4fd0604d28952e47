"""KV that outlives its worker, and a watchdog that goes by the cost model, on the simulated device."""

from functools import partial
from itertools import pairwise

import pytest
import trio

import creche
from creche import Sampling, Structured, events
from creche.fuzz import Faults, SimulatedHardware, open_simulated_engine
from support.faults import LONG, restarts
from support.simulated import gather, settled, solo, until

PROMPTS = [str(number) * 300 for number in range(4)]


def num_generated(engine):
    return sum(request.num_output_tokens for request in engine.status().requests)


async def num_computed_again(engine, strike):
    """Strike in the middle of four answers, which must come out right."""

    async def disturb():
        await until(lambda: num_generated(engine) > 300)
        await strike()

    steps = []
    with engine.observe(steps.append, only=[events.Stepped]):
        *results, _ = await gather(*(partial(engine.generate, prompt, LONG) for prompt in PROMPTS), disturb)
    assert [result.token_ids for result in results] == [solo(prompt, LONG) for prompt in PROMPTS]
    await settled(engine)
    return sum(step.num_tokens for step in steps) - 4 * 499


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(
    "fault, keeps_kv, is_kept",
    [
        ("kill_worker", True, True),
        ("freeze_worker", True, True),
        ("fail_next_step", True, True),
        ("corrupt_worker", True, False),
        ("kill_worker", False, False),
    ],
)
@pytest.mark.slow
async def test_nothing_is_computed_again_unless_the_kv_may_be_ruined(
    autojump_clock, fault, keeps_kv, is_kept, caching
):
    async def strike():
        getattr(faults, fault)()

    faults, hardware = Faults(), SimulatedHardware(keeps_kv=keeps_kv)
    async with open_simulated_engine(hardware, wrap=faults, enable_prefix_caching=caching) as engine:
        await engine.generate("cached" * 8, Sampling(max_tokens=1))
        again = await num_computed_again(engine, strike)
        assert again == 0 if is_kept else again > 1200
        cached = (await engine.generate("cached" * 8, Sampling(max_tokens=1))).usage.cached_tokens
        assert cached == (32 if is_kept and caching else 0)


async def test_a_failure_that_repeats_drops_the_kv_once(autojump_clock):
    faults, failures = Faults(), []
    faults.poison("!", "crash", 5)
    async with open_simulated_engine(wrap=faults) as engine:
        with engine.observe(failures.append, only=[events.DeviceFailed]), pytest.raises(creche.GenerationError):
            await engine.generate("!", LONG)
    assert [failure.kept_kv for failure in failures] == [True, False, True, True]


async def test_a_full_pool_makes_room_for_the_probe(autojump_clock):
    faults, sampling = Faults(), Sampling(max_tokens=12, temperature=0, ignore_eos=True)
    async with open_simulated_engine(SimulatedHardware(4), wrap=faults) as engine:
        assert engine.status().blocks.total == 4
        async with engine.stream("x" * 50, sampling) as stream:
            await until(lambda: num_generated(engine))
            assert engine.status().blocks.held == 4
            faults.kill_worker()
            with trio.fail_after(1):
                assert (await stream.result()).token_ids == solo("x" * 50, sampling)


async def test_swapped_kv_a_grammar_and_prompt_logprobs_come_through_a_restart(autojump_clock):
    faults, admissions = Faults(), []
    shaped = Sampling(seed=1, prompt_logprobs=1, structured=Structured(regex="[a-z]{150}"), max_tokens=200)
    options = {"max_num_seqs": 1, "preemption_mode": "swap", "max_num_batched_tokens": 16}
    async with open_simulated_engine(wrap=faults, enable_prefix_caching=False, **options) as engine:
        expected = await engine.generate("x" * 200, shaped)
        with engine.observe(admissions.append, only=[events.Admitted]):
            async with engine.stream("x" * 200, shaped) as stream:
                await trio.sleep(0.1)
                faults.kill_worker()
                await until(lambda: num_generated(engine) > 20)
                faults.kill_worker()
                await until(lambda: num_generated(engine) > 40)
                async with engine.stream("urgent", LONG, priority=-1) as urgent:
                    await anext(urgent)
                    faults.kill_worker()
                    await urgent.result()
                assert (await stream.result()).choices == expected.choices
    assert [event.num_restored_tokens > 200 for event in admissions] == [False, False, True]


async def test_a_request_that_hangs_the_model_costs_the_others_seconds(autojump_clock):
    async def hang():
        with pytest.raises(creche.GenerationError):
            await engine.generate("!" * 100, LONG)

    async def bystander():
        async with engine.stream("a", LONG) as stream:
            return [trio.current_time() async for _ in stream]

    faults = Faults()
    faults.poison("!" * 100, "hang", 50)
    async with open_simulated_engine(wrap=faults) as engine:
        times, _ = await gather(bystander, hang)
    assert max(b - a for a, b in pairwise(times)) < times[-1] - times[0] < 20


async def test_a_stop_of_the_whole_machine_is_not_a_hang(autojump_clock):
    async with open_simulated_engine() as engine, engine.stream("a", LONG) as stream:
        for _ in range(5):
            await anext(stream)
            autojump_clock.jump(20)
        await stream.result()
        assert restarts(engine) == 0


@pytest.mark.parametrize("max_restarts, most", [(10, 4), (2, 2), (0, 0)])
@pytest.mark.slow
async def test_a_worker_that_keeps_stalling_is_given_longer_and_never_uses_up_the_restarts(
    autojump_clock, max_restarts, most
):
    faults = Faults()
    async with open_simulated_engine(wrap=faults, max_restarts=max_restarts) as engine:
        for number in range(20):
            async with engine.stream(str(number), LONG) as stream:
                await trio.sleep(0.5)
                faults.slow_next_step(20)
                assert (await stream.result()).token_ids == solo(str(number), LONG)
        assert restarts(engine) == most
