"""The step loop goes first, and readers take what has gathered meanwhile."""

from functools import partial

import pytest
import trio

from creche import Sampling, events
from creche.fuzz import SimulatedHardware, open_simulated_engine
from support.simulated import gather, solo

SAMPLING = Sampling(max_tokens=40, seed=1, ignore_eos=True)


async def read(engine, prompt):
    async with engine.stream(prompt, SAMPLING) as stream:
        return [delta.token_ids async for delta in stream]


@pytest.mark.parametrize("step_ticks, merges", [(4, False), (0, True)])
@pytest.mark.slow
async def test_tokens_merge_only_when_the_device_is_faster_than_the_readers(autojump_clock, step_ticks, merges):
    hardware = SimulatedHardware(num_blocks=1024, step_ticks=step_ticks, tokens_per_tick=1e9)
    prompts = [f"prompt {number}" for number in range(200)]
    async with open_simulated_engine(hardware, max_num_seqs=200) as engine:
        answers = await gather(*(partial(read, engine, prompt) for prompt in prompts))
    assert [sum(deltas, ()) for deltas in answers] == [solo(prompt, SAMPLING) for prompt in prompts]
    num_deltas = sum(map(len, answers))
    assert num_deltas < 200 * 40 / 2 if merges else num_deltas == 200 * 40


async def test_a_token_wakes_only_its_reader(autojump_clock):
    class Wakes(trio.abc.Instrument):
        count = 0

        def before_task_step(self, task):
            self.count += task.name.startswith(("choice", "request"))

    async with open_simulated_engine() as engine:
        trio.lowlevel.add_instrument(wakes := Wakes())
        assert len(await read(engine, "hi")) == 40
    assert 0 < wakes.count < 10


async def test_an_observer_may_hear_of_some_events_only(autojump_clock):
    some, everything = [], []
    async with open_simulated_engine() as engine:
        with (
            engine.observe(some.append, only=[events.Admitted, events.Finished]),
            engine.observe(everything.append),
        ):
            await read(engine, "hi")
        await read(engine, "hi")
        with pytest.raises(TypeError, match="not one of the event classes"), engine.observe(print, only=[int]):
            pass
    assert some == [event for event in everything if isinstance(event, events.Admitted | events.Finished)]
    assert len(some) == 2
