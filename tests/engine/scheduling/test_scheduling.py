"""Preemption, the prefix cache, look-ahead and priority, on the simulated device in virtual time."""

from contextlib import AsyncExitStack
from functools import partial
from itertools import pairwise

import pytest
import trio

import creche
from creche import Sampling, events
from creche.engine.device.protocol import Step, StepResult, Withdraw
from creche.engine.memory.pool import BlockPool
from creche.fuzz import SimulatedHardware, open_simulated_engine
from support.simulated import Tap, gather, settled, solo, until


def tokens(count, **more):
    return Sampling(max_tokens=count, temperature=0, ignore_eos=True, **more)


def of_kind(kind, seen):
    return [event for event in seen if isinstance(event, kind)]


async def crowd(nursery, engine, size, count=3000):
    """Starts ordinary streams, and returns each one's arrival times once all that have a slot are decoding."""
    arrivals = [[] for _ in range(size)]

    async def read(index):
        async with engine.stream(f"crowd {index}", tokens(count)) as stream:
            received = []
            async for delta in stream:
                arrivals[index].append(trio.current_time())
                received += delta.token_ids
        assert tuple(received) == solo(f"crowd {index}", tokens(count))

    for index in range(size):
        nursery.start_soon(read, index)
    await until(lambda: sum(map(bool, arrivals)) == min(size, engine.options.max_num_seqs))
    return arrivals


@pytest.mark.parametrize("mode", ["recompute", "swap"])
@pytest.mark.parametrize("depth", [1, 2, 8])
@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.slow
async def test_a_small_pool_changes_no_answer(autojump_clock, mode, depth, caching, chunked):
    prompts, sampling = ["shared " * 5 + str(i) for i in range(8)], tokens(164, logprobs=1, prompt_logprobs=1)
    async with open_simulated_engine() as engine:
        expected = [await engine.generate(prompt, sampling) for prompt in prompts]
    options = {"preemption_mode": mode, "num_scheduler_steps": depth, "enable_chunked_prefill": chunked}
    seen = []
    async with open_simulated_engine(
        num_gpu_blocks_override=32, enable_prefix_caching=caching, **options
    ) as engine:
        with engine.observe(seen.append):
            results = await gather(*(partial(engine.generate, prompt, sampling) for prompt in prompts))
        await settled(engine)
    assert [result.choices for result in results] == [result.choices for result in expected]
    assert [result.token_ids for result in results] == [solo(prompt, sampling) for prompt in prompts]
    assert 0 < len(of_kind(events.Preempted, seen)) < 24, "no thrashing"
    assert any(event.num_restored_tokens for event in of_kind(events.Admitted, seen)) == (mode == "swap")


async def test_a_full_swap_space_falls_back_to_recomputing(autojump_clock):
    seen = []
    async with open_simulated_engine(
        SimulatedHardware(32, num_host_blocks=6), preemption_mode="swap"
    ) as engine:
        with engine.observe(seen.append):
            results = await gather(*(partial(engine.generate, str(i), tokens(200)) for i in range(8)))
        await settled(engine)
    assert [result.token_ids for result in results] == [solo(str(i), tokens(200)) for i in range(8)]
    assert {event.swapped for event in of_kind(events.Preempted, seen)} == {True, False}


async def test_hanging_up_while_swapped_frees_the_swap_space(autojump_clock):
    async with (
        open_simulated_engine(preemption_mode="swap", max_num_seqs=1) as engine,
        AsyncExitStack() as stack,
    ):
        async with engine.stream("victim", tokens(200)) as victim:
            await anext(victim)
            await anext(await stack.enter_async_context(engine.stream("urgent", tokens(200), priority=-1)))
            assert [request.state for request in engine.status().requests] == ["swapped", "running"]
            assert engine.status().swap_blocks.held == 1
        assert engine.status().swap_blocks.held == 0


async def test_one_shortage_preempts_one_request_at_any_depth(autojump_clock):
    seen = []
    async with open_simulated_engine(SimulatedHardware(16), num_scheduler_steps=8) as engine:
        with engine.observe(seen.append):
            await gather(*(partial(engine.generate, str(i), tokens(75)) for i in range(4)))
    assert len(of_kind(events.Preempted, seen)) == 1


async def test_the_cache_holds_generated_blocks_and_is_split_by_salt(autojump_clock):
    async with open_simulated_engine() as engine:
        first = await engine.generate([1] * 40, tokens(60))
        next_turn = [1] * 40 + [*first.token_ids, 2]
        results = [
            await engine.generate(next_turn, tokens(5), cache_salt=salt) for salt in (None, "a", "a", "b")
        ]
    assert [result.usage.cached_tokens for result in results] == [96, 0, 96, 0]
    assert {result.token_ids for result in results} == {solo(next_turn, tokens(5))}


async def test_a_prompt_that_is_wholly_cached_still_computes_its_last_block(autojump_clock):
    async with open_simulated_engine() as engine:
        first, second = [await engine.generate([1] * 32, tokens(5)) for _ in range(2)]
    assert (second.usage.cached_tokens, second.token_ids) == (16, first.token_ids)


async def test_requests_that_arrive_together_compute_their_prefix_once(autojump_clock):
    seen = []
    async with open_simulated_engine() as engine:
        with engine.observe(seen.append):
            await gather(*(partial(engine.generate, [1] * 768 + [i] * 16, tokens(32)) for i in range(2, 18)))
    assert sum(event.num_tokens for event in of_kind(events.Stepped, seen)) == 768 + 16 * (16 + 31)


async def test_a_request_that_was_slow_at_the_door_waits_for_a_later_one_to_compute_its_prefix(autojump_clock):
    async def slow_once(function, *args):
        await trio.sleep(next(delays, 0))
        return function(*args)

    seen, delays = [], iter([0.1])
    async with open_simulated_engine() as engine, trio.open_nursery() as nursery:
        engine._offload = slow_once
        with engine.observe(seen.append):
            nursery.start_soon(engine.generate, [1] * 768 + [2] * 16, tokens(1))
            await trio.sleep(0.01)
            await engine.generate([1] * 768 + [3] * 16, tokens(1))
            await settled(engine)
    assert sum(event.num_tokens for event in of_kind(events.Stepped, seen)) == 768 + 2 * 16


async def test_followers_go_on_when_the_request_computing_their_prefix_leaves(autojump_clock):
    async with open_simulated_engine() as engine, AsyncExitStack() as stack:
        async with engine.stream([1] * 2000, tokens(5)):
            follower = await stack.enter_async_context(engine.stream([1] * 2001, tokens(5)))
            await trio.sleep(0.6)
            assert [request.state for request in engine.status().requests] == ["running", "waiting"]
        result = await follower.result()
    assert result.token_ids == solo([1] * 2001, tokens(5))
    assert 0 < result.usage.cached_tokens < 1000


async def test_an_urgent_request_does_not_wait_for_a_less_urgent_one_to_compute_its_prefix(autojump_clock):
    async with open_simulated_engine() as engine, engine.stream([1] * 2000, tokens(5), priority=5):
        await trio.sleep(0.1)
        assert (await engine.generate([1] * 2000, tokens(1))).usage.cached_tokens < 500


@pytest.mark.parametrize(
    "options, depth",
    [
        ({"num_scheduler_steps": 8}, 8),
        ({}, 2),
        ({"disable_async_output_proc": True, "num_scheduler_steps": 8}, 1),
    ],
)
async def test_depth_is_how_many_steps_are_queued_and_tokens_still_come_one_by_one(
    autojump_clock, options, depth
):
    tap = Tap()
    async with open_simulated_engine(wrap=tap, **options) as engine:
        tap.gate = trio.Event()
        async with engine.stream("a", tokens(30)) as stream:
            await trio.sleep(0.001)
            assert len(tap.steps) == depth
            tap.gate.set()
            assert [len(delta.token_ids) async for delta in stream] == [1] * 30


async def test_without_chunked_prefill_prompts_and_decoding_take_turns(autojump_clock):
    tap = Tap()
    async with (
        open_simulated_engine(wrap=tap, enable_chunked_prefill=False) as engine,
        trio.open_nursery() as nursery,
    ):
        await crowd(nursery, engine, 2)
        tap.commands.clear()
        await engine.generate("x" * 2000, tokens(1))
        nursery.cancel_scope.cancel()
    kinds = [{row.stop - row.start > 1 for row in step.rows} for step in tap.steps]
    assert all(len(kind) == 1 for kind in kinds)
    assert kinds.count({True}) >= 8
    assert ({True}, {True}) not in pairwise(kinds)


@pytest.mark.parametrize("depth", [2, 8])
@pytest.mark.parametrize("mode", ["recompute", "swap"])
@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.slow
async def test_an_urgent_arrival_is_in_the_first_step_after_the_withdrawal(
    autojump_clock, depth, mode, chunked
):
    tap, seen = Tap(), []
    options = {"num_scheduler_steps": depth, "preemption_mode": mode, "enable_chunked_prefill": chunked}
    async with (
        open_simulated_engine(wrap=tap, max_num_seqs=10, **options) as engine,
        trio.open_nursery() as nursery,
    ):
        await crowd(nursery, engine, 15, count=100)
        with engine.observe(seen.append):
            result = await engine.generate("urgent", tokens(1), priority=-100)
    after = tap.commands[tap.commands.index(Withdraw()) :]
    first = next(command for command in after if isinstance(command, Step))
    assert [opening.token_ids for opening in first.openings] == [tuple(b"urgent")]
    assert result.token_ids == solo("urgent", tokens(1))
    assert len(of_kind(events.Preempted, seen)) == 1
    admitted = seen.index(of_kind(events.Admitted, seen)[0])
    assert len(of_kind(events.Stepped, seen[:admitted])) <= 1, "only the step that was running"
    assert StepResult((), 0.0) in tap.answers or depth == 2


async def test_an_urgent_arrival_takes_blocks_and_an_equal_one_waits(autojump_clock):
    async with (
        open_simulated_engine(SimulatedHardware(20)) as engine,
        engine.stream([1] * 200, tokens(100)) as first,
    ):
        await anext(first)
        with pytest.raises(creche.DeadlineError):
            await engine.generate([2] * 200, tokens(1), timeout=0.3)
        await engine.generate([2] * 200, tokens(1), timeout=0.3, priority=-1)
        assert engine.status().requests[0].num_preemptions == 1


@pytest.mark.parametrize("share, low, high", [(0.85, 0.82, 0.9), (0.5, 0.47, 0.55), (0, 0.1, 0.2)])
@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.slow
async def test_an_urgent_request_keeps_its_share_and_the_rest_keep_moving(
    autojump_clock, share, low, high, chunked
):
    async def decode_s():
        async with engine.stream("urgent", tokens(200), priority=-3) as stream:
            times = [trio.current_time() async for _ in stream]
        return times[0], times[-1]

    options = {"priority_share": share, "enable_chunked_prefill": chunked}
    async with (
        open_simulated_engine(SimulatedHardware(4000), **options) as engine,
        trio.open_nursery() as nursery,
    ):
        solo_start, solo_stop = await decode_s()
        arrivals = await crowd(nursery, engine, 30)
        start, stop = await decode_s()
        nursery.cancel_scope.cancel()
    assert low < (solo_stop - solo_start) / (stop - start) < high
    counts = [sum(start < at <= stop for at in times) for times in arrivals]
    assert min(counts) >= 4 and max(counts) - min(counts) <= 1


@pytest.mark.slow
async def test_a_request_that_has_waited_long_enough_goes_before_urgent_ones(autojump_clock):
    async def urgent_for_ever():
        while True:
            await engine.generate("urgent", tokens(50), priority=-2)

    async with (
        open_simulated_engine(max_num_seqs=1, priority_aging=5) as engine,
        trio.open_nursery() as nursery,
    ):
        for _ in range(3):
            nursery.start_soon(urgent_for_ever)
        await trio.sleep(1)
        began = trio.current_time()
        await engine.generate("ordinary", tokens(50))
        assert 10 < trio.current_time() - began < 12
        nursery.cancel_scope.cancel()


async def test_fcfs_refuses_a_priority_and_names_the_flag(autojump_clock):
    async with open_simulated_engine(scheduling_policy="fcfs") as engine:
        with pytest.raises(creche.InvalidRequestError, match="--scheduling-policy"):
            await engine.generate("a", priority=-1)


async def test_a_small_pool_limits_requests_and_says_so(autojump_clock, caplog):
    async with open_simulated_engine(SimulatedHardware(4)) as engine:
        with pytest.raises(creche.InvalidRequestError, match=r"64 tokens \(all that the KV pool holds\).* 70 "):
            await engine.generate("x" * 30, tokens(40))
        result = await engine.generate([{"role": "user", "content": "hi"}], Sampling(ignore_eos=True))
    assert result.usage.prompt_tokens + result.usage.completion_tokens == 64
    assert "limited" in caplog.text


async def test_a_flood_of_urgent_followers_is_looked_at_only_as_far_as_the_slots_go(
    autojump_clock, monkeypatch
):
    lookups, find = [], BlockPool.find
    monkeypatch.setattr(BlockPool, "find", lambda pool, keys: lookups.append(1) or find(pool, keys))
    async with (
        open_simulated_engine(max_num_seqs=4) as engine,
        engine.stream("ordinary", tokens(200)) as ordinary,
    ):
        await anext(ordinary)
        async with engine.stream([[1] * 2000 + [i] for i in range(200)], tokens(1, n=2), priority=-1):
            await trio.sleep(0.1)
    assert len(lookups) < 50
