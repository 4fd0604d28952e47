"""Several replicas behind one engine, on the simulated device in virtual time."""

from functools import partial
from itertools import pairwise

import pytest
import trio
from msgspec.structs import replace

import creche
from creche import Sampling, Structured, events
from creche.fuzz import Faults, SimulatedHardware, open_simulated_engine
from support.simulated import gather, settled, solo, until

SHORT = Sampling(max_tokens=4, temperature=0, ignore_eos=True)
LONG = Sampling(max_tokens=200, temperature=0, ignore_eos=True)
MINUTE = 60 * 1024


def states(engine):
    return [replica.state for replica in engine.status().replicas]


def loads(engine):
    return [replica.num_choices for replica in engine.status().replicas]


async def replica_of(engine, prompt, sampling=SHORT):
    ended = []
    with engine.observe(ended.append, only=[events.Ended]):
        await engine.generate(prompt, sampling, request_id="asked")
    return next(event.replica for event in ended if event.request_id == "asked")


async def test_a_request_goes_to_its_prefix_unless_that_replica_is_much_busier(autojump_clock):
    document = "d" * 1000
    async with open_simulated_engine(SimulatedHardware(1000), data_parallel_size=2) as engine:
        async with engine.stream("busy", LONG):
            await trio.sleep(0.01)
            assert await replica_of(engine, document) == 1
        assert [await replica_of(engine, document + end) for end in "abc"] == [1, 1, 1]
        async with engine.stream([f"{document}{number}" for number in range(9)], LONG):
            await until(lambda: sum(loads(engine)) == 9)
            assert loads(engine) == [0, 9]
            assert await replica_of(engine, document) == 0


async def test_unrelated_requests_are_spread_evenly_and_siblings_share_a_long_prompt(autojump_clock):
    async with open_simulated_engine(data_parallel_size=3) as engine:
        async with engine.stream([str(number) for number in range(30)], LONG):
            await trio.sleep(0.1)
            assert loads(engine) == [10, 10, 10]
        async with engine.stream("x" * 500, Sampling(n=4, max_tokens=99)):
            await trio.sleep(0.1)
            assert sorted(loads(engine)) == [0, 0, 4]


@pytest.mark.parametrize(
    "size, fault, keeps_kv, most_s",
    [(2, "kill_worker", False, 0.3), (2, "kill_worker", True, 1.3), (3, "freeze_worker", False, 3.3)],
)
async def test_streams_move_with_the_same_tokens(autojump_clock, size, fault, keeps_kv, most_s):
    async def follow(prompt):
        sampling = Sampling(n=2, seed=1, max_tokens=99, structured=Structured(regex="[a-z]{80}"))
        async with engine.stream(prompt, sampling) as stream:
            deltas = [(trio.current_time(), delta) async for delta in stream]
        texts = ["".join(delta.text for _, delta in deltas if delta.index == index) for index in range(2)]
        return texts, max(b[0] - a[0] for a, b in pairwise(deltas))

    async def strike():
        await trio.sleep(0.2)
        assert loads(engine)[0]
        hardware.start_ticks = MINUTE
        getattr(faults, fault)(0)

    faults, hardware = Faults(), SimulatedHardware(keeps_kv=keeps_kv, tokens_per_tick=4)
    async with open_simulated_engine(hardware, wrap=faults, data_parallel_size=size) as engine:
        requests = [partial(follow, prompt) for prompt in "abc"]
        expected = await gather(*requests)
        *results, _ = await gather(*requests, strike)
        assert [texts for texts, _ in results] == [texts for texts, _ in expected]
        assert max(pause_s for _, pause_s in results) < most_s
        assert states(engine)[:2] == ["restarting", "serving"] and engine.is_ready
        await settled(engine)


@pytest.mark.parametrize("size, stays", [(2, True), (3, False)])
async def test_a_request_whose_step_failed_spares_the_last_replica_standing(autojump_clock, size, stays):
    faults, hardware = Faults(), SimulatedHardware()
    async with open_simulated_engine(hardware, wrap=faults, data_parallel_size=size) as engine:
        hardware.start_ticks = 5 * 1024
        faults.fail_next_step("crash")
        assert (await replica_of(engine, "a") == 0) == stays
        assert states(engine)[0] == ("serving" if stays else "restarting")


async def test_streams_stay_with_their_kv_if_the_worker_is_soon_back(autojump_clock):
    faults, hardware = Faults(), SimulatedHardware(start_ticks=300)
    async with open_simulated_engine(hardware, wrap=faults, data_parallel_size=2) as engine:
        async with engine.stream("a", LONG) as stream:
            await anext(stream)
            faults.kill_worker(0)
            await trio.sleep(0.5)
            assert loads(engine) == [1, 0]
        assert engine.status().replicas[0].restarts == 1


@pytest.mark.parametrize("size, keeps_kv, num_hit", [(2, True, 1), (2, False, 1), (4, True, 1), (4, False, 2)])
@pytest.mark.parametrize("effect", ["crash", "hang"])
@pytest.mark.slow
async def test_poison_is_blamed_once_and_never_takes_every_replica_down(
    autojump_clock, effect, size, keeps_kv, num_hit
):
    async def poison(name):
        with pytest.raises(creche.GenerationError):
            await engine.generate(name, Sampling(n=1, max_tokens=9, temperature=0))
        with pytest.raises(creche.InvalidRequestError):
            await engine.generate(name, Sampling(n=1, max_tokens=9, temperature=0))

    faults, hardware = Faults(), SimulatedHardware(keeps_kv=keeps_kv, start_ticks=100)
    faults.poison("!", effect)
    async with open_simulated_engine(hardware, wrap=faults, data_parallel_size=size, max_restarts=2) as engine:
        for number in range(8):
            seen = []
            with engine.observe(seen.append, only=[events.DeviceFailed, events.Blamed]):
                *results, _ = await gather(
                    *(partial(engine.generate, prompt, LONG) for prompt in "abcd"),
                    partial(poison, f"!{number}"),
                )
            assert [result.token_ids for result in results] == [solo(prompt, LONG) for prompt in "abcd"]
            assert sum(isinstance(event, events.Blamed) for event in seen) == 1
            assert len({event.replica for event in seen}) == num_hit
            await trio.sleep(20)
        assert set(states(engine)) == {"serving"}


async def test_a_replica_out_of_restarts_leaves_the_rest_serving_until_it_is_resumed(autojump_clock):
    faults = Faults()
    async with open_simulated_engine(wrap=faults, data_parallel_size=2, max_restarts=0) as engine:
        async with engine.stream("a", LONG) as stream:
            await trio.sleep(0.1)
            faults.fail_next_step()
            assert (await stream.result()).token_ids == solo("a", LONG)
        assert states(engine) == ["failed", "serving"] and engine.is_ready
        engine.resume_replica(0)
        await until(lambda: states(engine) == ["serving", "serving"])
        assert await replica_of(engine, "b") == 0
        faults.kill_worker(1)
        await until(lambda: states(engine)[1] == "failed")
        faults.kill_worker(0)
        assert "injected" in str(await engine.wait_for_failure())


@pytest.mark.slow
async def test_a_drain_moves_waiters_lets_streams_finish_and_can_be_undone(autojump_clock):
    async def ask(prompt):
        assert (await engine.generate(prompt, LONG)).token_ids == solo(prompt, LONG)

    async with open_simulated_engine(data_parallel_size=2, max_num_seqs=1) as engine:
        async with trio.open_nursery() as clients, trio.open_nursery() as nursery:
            for number in range(8):
                clients.start_soon(ask, str(number))
            await trio.sleep(0.1)
            nursery.start_soon(engine.drain_replica, 0)
            await trio.sleep(0.1)
            assert (states(engine), loads(engine)) == (["drained", "serving"], [1, 7])
            with pytest.raises(creche.InvalidRequestError, match="last in service"):
                await engine.drain_replica(1)
            await until(lambda: not nursery.child_tasks)
            assert loads(engine)[0] == 0
            engine.resume_replica(0)
            await trio.sleep(0.1)
            assert loads(engine) == [3, 3]
        for number in -1, 2, True:
            with pytest.raises(creche.InvalidRequestError, match="from 0 to 1"):
                engine.resume_replica(number)


@pytest.mark.parametrize("max_restarts", [0, 1])
async def test_a_replica_with_other_bits_takes_a_stream_only_as_a_last_resort_and_says_so(
    autojump_clock, max_restarts, caplog
):
    def wrap(device):
        device.info = replace(device.info, arithmetic=f"chip {device.info.replica}")
        return faults(device)

    faults, hardware = Faults(), SimulatedHardware(keeps_kv=False)
    async with open_simulated_engine(
        hardware, wrap=wrap, data_parallel_size=2, max_restarts=max_restarts
    ) as engine:
        assert "Replica 1 runs chip 1 and replica 0 chip 0" in caplog.text
        async with engine.stream("a", LONG, request_id="r") as stream:
            await anext(stream)
            hardware.start_ticks = 5 * 1024
            faults.kill_worker(0)
            await trio.sleep(0.1)
            assert loads(engine) == ([1, 0] if max_restarts else [0, 1])
            assert await replica_of(engine, "new") == 1
            await stream.result()
    assert ("Request 'r' moves from chip 0 to chip 1" in caplog.text) == (not max_restarts)


async def test_a_pause_and_a_reset_reach_every_replica(autojump_clock):
    async with open_simulated_engine(data_parallel_size=2) as engine:
        await engine.generate(["a" * 40, "b" * 40], SHORT)
        assert [replica.blocks.cached for replica in engine.status().replicas] == [2, 2]
        assert sum(part.total for part in engine.pool_map(7)) == engine.status().blocks.total == 512
        engine.reset_prefix_cache()
        assert engine.status().blocks.cached == 0
        async with engine.stream(["a", "b"], LONG):
            await trio.sleep(0.1)
            await engine.pause("keep")
            before = engine.status().requests[0].num_output_tokens
            await trio.sleep(1)
            assert engine.status().requests[0].num_output_tokens == before
