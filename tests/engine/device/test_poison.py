"""A request that takes the device down is found out, fails alone, and spends no restarts."""

from functools import partial

import pytest
import trio

import creche
from creche import Sampling
from creche.engine.device.protocol import DeviceLostError, MaskReady
from creche.fuzz import Faults, SimulatedHardware, open_simulated_engine
from support.faults import ANSWER, LONG, attempt, restarts
from support.simulated import Tap, gather, settled, solo


@pytest.mark.parametrize("effect", ["crash", "hang", "out of memory", "nan"])
@pytest.mark.parametrize("position", [50, 120], ids=["in its prompt", "in its answer"])
async def test_one_poison_request_among_31_fails_alone(autojump_clock, effect, position):
    faults, prompts = Faults(), [*map(str, range(15)), "!" * 100, *map(str, range(15, 31))]
    faults.poison(prompts[15], effect, position)
    async with open_simulated_engine(wrap=faults, max_restarts=2) as engine:
        results = await gather(*(partial(attempt, engine, prompt) for prompt in prompts))
        count = restarts(engine)
        resent = await attempt(engine, prompts[15])
        assert restarts(engine) == count <= (0 if effect == "nan" else 6)
        await settled(engine)
    assert results.pop(15) is creche.GenerationError
    assert results == [solo(str(i), ANSWER) for i in range(31)]
    assert resent is (creche.GenerationError if effect == "nan" else creche.InvalidRequestError)


@pytest.mark.parametrize("effect", ["crash", "hang", "out of memory"])
async def test_poison_is_blamed_though_its_first_failure_was_at_a_later_place(autojump_clock, effect):
    async def disturb():
        await trio.sleep(0.1)
        faults.poison("x" * 10, effect)  # it strikes only when the prompt is computed again
        faults.fail_next_step("crash")

    faults, hardware = Faults(), SimulatedHardware(keeps_kv=False)
    short_steps = {"max_num_batched_tokens": 16, "max_num_seqs": 4}  # so that no step reaches both places
    async with open_simulated_engine(hardware, wrap=faults, **short_steps) as engine:
        result, _ = await gather(partial(attempt, engine, "x" * 10, LONG), disturb)
        assert result is creche.GenerationError
        assert restarts(engine) <= 8  # the crash, three while steps shrink, and four to blame it
        assert await attempt(engine, "other") == solo("other", ANSWER)


@pytest.mark.parametrize(
    "effect, timeout", [("crash", None), ("hang", None), ("hang", 0.5), ("hang", 4.5), ("hang", 10)]
)
@pytest.mark.slow
async def test_a_parade_of_poison_requests_cannot_use_up_the_restarts(autojump_clock, effect, timeout):
    faults = Faults()
    faults.poison("!", effect)
    async with open_simulated_engine(wrap=faults, max_restarts=3) as engine:
        for number in range(40):
            ending = await attempt(engine, f"!{number}", timeout=timeout)
            assert ending is (creche.DeadlineError if timeout else creche.GenerationError)
            assert await attempt(engine, "good") == solo("good", ANSWER)


@pytest.mark.parametrize("effect, timeout", [("crash", 0.003), ("hang", 1)])
@pytest.mark.slow
async def test_poison_whose_client_always_leaves_first_is_still_refused_in_the_end(
    autojump_clock, effect, timeout
):
    faults = Faults()
    faults.poison("!", effect)
    async with open_simulated_engine(wrap=faults, step_timeout=3) as engine:

        async def send(prompt):
            ending = await attempt(engine, prompt, timeout=timeout)
            await trio.sleep(8)
            return ending

        assert {await send(f"!{number}") for number in range(100)} == {creche.DeadlineError}
        assert [await send("!") for _ in range(6)][-2:] == [creche.GenerationError, creche.InvalidRequestError]
        assert await attempt(engine, "good") == solo("good", ANSWER)


@pytest.mark.parametrize(
    "position, changes, refused",
    [
        (3, {}, True),
        (3, {"seed": 2}, True),  # no draw comes before the end of the prompt
        (3, {"cache_salt": "other"}, False),
        (6, {}, True),
        (6, {"seed": 2}, False),
        (6, {"seed": None}, False),
        (6, {"cache_salt": "other"}, False),
    ],
)
async def test_a_verdict_reaches_only_a_request_that_would_compute_the_same(
    autojump_clock, position, changes, refused
):
    first_seed = None if changes == {"seed": None} else 1

    async def send(seed=first_seed, cache_salt=None):
        sampling = Sampling(max_tokens=9, seed=seed, ignore_eos=True)
        return await attempt(engine, "oops", sampling, cache_salt=cache_salt)

    faults = Faults()
    faults.poison("oops", "crash", position)
    async with open_simulated_engine(wrap=faults) as engine:
        assert await send() is creche.GenerationError
        faults.poisons.clear()
        assert (await send(**changes) is creche.InvalidRequestError) == refused


async def test_poison_with_no_good_request_between_still_spends_no_restarts(autojump_clock):
    faults = Faults()
    faults.poison("!")
    async with open_simulated_engine(wrap=faults, max_restarts=2) as engine:
        assert {await attempt(engine, f"!{number}") for number in range(30)} == {creche.GenerationError}
        assert await attempt(engine, "good") == solo("good", ANSWER)


@pytest.mark.parametrize("num_suspects, num_sends", [(1, 1), (4, 1), (1, 4)])
async def test_one_failure_is_given_back_once_however_many_suspects_leave(
    autojump_clock, num_suspects, num_sends
):
    async def is_alive_after_an_idle_kill():
        await trio.sleep(20)
        faults.kill_worker()
        await trio.sleep(20)
        return engine.is_ready

    faults, hardware = Faults(), SimulatedHardware(start_ticks=4096)
    async with open_simulated_engine(hardware, wrap=faults, max_restarts=3) as engine:
        assert await is_alive_after_an_idle_kill() and await is_alive_after_an_idle_kill()
        faults.fail_next_step()
        for _ in range(num_sends):  # all of them give up while the worker restarts
            sends = (partial(attempt, engine, str(number), timeout=0.5) for number in range(num_suspects))
            assert set(await gather(*sends)) == {creche.DeadlineError}
        assert await is_alive_after_an_idle_kill()
        assert not await is_alive_after_an_idle_kill()


@pytest.mark.restarts
@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.slow
async def test_a_mask_that_crashes_the_worker_beside_the_steps_is_blamed_on_its_request(autojump_clock, n):
    class CrashesInMasks(Tap):
        def __call__(self, device):
            self.late = set()
            return super().__call__(device)

        async def receive(self):
            answer = await super().receive()
            self.late.update(getattr(answer, "deferred", ()))
            if isinstance(answer, MaskReady) and answer.residency_id in self.late:
                raise DeviceLostError("died of signal 11")
            return answer

    poison = Sampling(n=n, max_tokens=9, structured=creche.Structured(regex="a+"))
    hardware = SimulatedHardware(late_masks=1)
    async with open_simulated_engine(hardware, wrap=CrashesInMasks(), max_restarts=2) as engine:
        for name in "abcd":
            endings = await gather(partial(attempt, engine, name, poison), partial(attempt, engine, "b", LONG))
            assert endings == [creche.GenerationError, solo("b", LONG)]


async def test_poison_is_blamed_even_if_the_way_back_to_it_keeps_running_out_of_memory(autojump_clock):
    faults, prompt = Faults(), "!" * 43
    faults.max_step_tokens = 12
    faults.poison(prompt, "hang", 43)
    options = {"step_timeout": 0.5, "num_scheduler_steps": 1, "max_num_batched_tokens": 256, "max_restarts": 30}
    async with open_simulated_engine(SimulatedHardware(step_ticks=1), wrap=faults, **options) as engine:
        assert await attempt(engine, prompt) is creche.GenerationError
