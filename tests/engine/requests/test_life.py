"""A request's life through the public API, on the simulated device in virtual time."""

from functools import partial

import pytest
import trio

import creche
from creche import Sampling, events
from creche.fuzz import SimulatedHardware, open_simulated_engine
from support.simulated import Tap, gather, settled, solo, until

LONG = Sampling(max_tokens=1000, temperature=0, ignore_eos=True)
SHORT = Sampling(max_tokens=20, temperature=0, ignore_eos=True)


async def test_the_whole_answer_is_the_fold_of_the_stream(autojump_clock):
    sampling = Sampling(max_tokens=60, seed=3, ignore_eos=True, logprobs=2, prompt_logprobs=0)
    async with open_simulated_engine() as engine:
        result = await engine.generate("hello", sampling)
        async with engine.stream("hello", sampling) as stream:
            deltas = [delta async for delta in stream]
    assert result.token_ids == solo("hello", sampling) == tuple(delta.token_ids[0] for delta in deltas)
    assert result.text == "".join(delta.text for delta in deltas)
    assert result.text == bytes(t for t in result.token_ids if t < 256).decode(errors="replace")
    assert result.logprobs == tuple(delta.logprobs[0] for delta in deltas)
    assert [entry and entry.token_id for entry in result.prompt_logprobs] == [None, *b"ello"]
    assert [delta.finish_reason for delta in deltas] == [None] * 59 + ["length"]
    assert result.usage == stream.usage == creche.Usage(5, 60, 0)


async def test_end_of_sequence_stops_the_answer_and_adds_no_text(autojump_clock):
    sampling = Sampling(max_tokens=2000, temperature=0)
    async with open_simulated_engine(num_scheduler_steps=8) as engine:
        result = await engine.generate("hello", sampling)
        await settled(engine)
    assert (result.token_ids, result.token_ids[-1]) == (solo("hello", sampling), 256)
    assert result.finish_reason == "stop" and "<eos>" not in result.text


async def test_a_stop_string_drops_what_look_ahead_had_computed(autojump_clock):
    async with open_simulated_engine(num_scheduler_steps=8) as engine:
        text = (await engine.generate("hello", LONG)).text
        stop = text[30:33]
        result = await engine.generate(
            "hello", Sampling(max_tokens=999, temperature=0, ignore_eos=True, stop=stop)
        )
        await settled(engine)
    assert (result.text, result.finish_reason) == (text.partition(stop)[0], "stop")


async def test_no_new_tokens_still_scores_the_prompt_the_same_with_or_without_the_cache(autojump_clock):
    sampling = Sampling(max_tokens=0, prompt_logprobs=1)
    async with open_simulated_engine(max_num_batched_tokens=7) as engine:
        first, second = [await engine.generate("x" * 100, sampling) for _ in range(2)]
    assert (len(first.prompt_logprobs), first.token_ids, first.finish_reason) == (100, (), "length")
    assert first == second


async def test_a_request_with_no_seed_is_given_its_own(autojump_clock):
    async def two_answers():
        async with open_simulated_engine(seed=1) as engine:
            return [(await engine.generate("hi", Sampling(max_tokens=20))).token_ids for _ in range(2)]

    first, second = await two_answers()
    assert first != second
    assert await two_answers() == [first, second]


@pytest.mark.parametrize("depth", [1, 2, 8])
@pytest.mark.parametrize("after_s", [0, 0.001, 0.3, 2.5], ids=["at the door", "just in", "prefill", "decoding"])
async def test_leaving_at_any_moment_costs_at_most_the_running_step(autojump_clock, depth, after_s):
    seen = []
    async with open_simulated_engine(num_scheduler_steps=depth) as engine:
        with trio.move_on_after(after_s) as scope:
            await engine.generate("x" * 2000, LONG)
        assert scope.cancelled_caught and not engine.status().requests
        with engine.observe(seen.append):
            await settled(engine)
        assert sum(isinstance(event, events.Stepped) for event in seen) <= 1
        assert (await engine.generate("next", SHORT)).token_ids == solo("next", SHORT)


async def test_a_step_in_flight_keeps_the_blocks_of_a_request_that_has_left(autojump_clock):
    tap = Tap()
    async with open_simulated_engine(wrap=tap) as engine:
        tap.gate = trio.Event()
        async with engine.stream("x" * 40, LONG):
            await until(lambda: tap.steps)
        await trio.sleep(2)  # the watchdog allows three
        assert (engine.status().requests, engine.status().blocks.held) == ((), 3)
        tap.gate.set()
        await settled(engine)


async def test_a_timeout_covers_queueing_and_the_engines_limit_caps_it(autojump_clock):
    async with (
        open_simulated_engine(max_num_seqs=1, request_timeout=3) as engine,
        engine.stream("a", LONG) as first,
    ):
        began = trio.current_time()
        with pytest.raises(creche.DeadlineError, match="1 s"):
            await engine.generate("b", SHORT, timeout=1)
        assert trio.current_time() - began == 1
        with pytest.raises(creche.DeadlineError, match="3 s"):
            await engine.generate("c", LONG, timeout=100)
        with pytest.raises(creche.DeadlineError):
            await first.result()
        await settled(engine)


async def test_a_full_queue_refuses_at_once_and_recovers(autojump_clock):
    async with open_simulated_engine(max_num_queued_reqs=3) as engine:
        async with engine.stream(["a", "b"], LONG):
            with pytest.raises(creche.OverloadedError):
                await engine.generate("c", Sampling(n=2))
            await engine.generate("c", SHORT)
        await engine.generate("c", Sampling(n=3, max_tokens=1))
        with pytest.raises(creche.InvalidRequestError, match="at most 3"):
            await engine.generate("c", Sampling(n=4))


async def test_a_stalled_reader_gives_up_its_blocks_and_loses_nothing(autojump_clock):
    async with open_simulated_engine() as engine, engine.stream("hello", LONG) as stream:
        await trio.sleep(100)
        status = engine.status()
        assert (status.requests[0].state, status.blocks.held) == ("stalled", 0)
        assert status.requests[0].num_output_tokens < 300
        assert (await stream.result()).token_ids == solo("hello", LONG)


@pytest.mark.parametrize("caching", [True, False])
async def test_siblings_share_their_prompt_and_each_gets_its_solo_answer(autojump_clock, caching):
    prompts, sampling, tap = (
        ["p" * 161, "q" * 161],
        Sampling(n=4, seed=5, max_tokens=10, ignore_eos=True),
        Tap(),
    )
    async with open_simulated_engine(wrap=tap, enable_prefix_caching=caching) as engine:
        result = await engine.generate(prompts, sampling)
        await settled(engine)
        assert (engine.status().blocks.cached > 0) == caching
    assert [c.token_ids for c in result.choices] == [solo(p, sampling, i) for p in prompts for i in range(4)]
    assert sum(row.stop - row.start for step in tap.steps for row in step.rows) == 2 * (160 + 4 * 10)
    assert result.usage == creche.Usage(322, 80, 0)


async def test_requests_that_share_an_id_are_still_apart(autojump_clock):
    async with open_simulated_engine() as engine:
        results = await gather(*(partial(engine.generate, p, SHORT, request_id="same") for p in "ab"))
    assert [result.token_ids for result in results] == [solo(p, SHORT) for p in "ab"]


async def test_an_observer_that_raises_harms_nothing(autojump_clock, caplog):
    async with open_simulated_engine() as engine:
        with engine.observe(lambda event: 1 / 0):
            assert (await engine.generate("a", SHORT)).token_ids == solo("a", SHORT)
    assert "ZeroDivisionError" in caplog.text


async def test_closing_the_engine_tells_its_requests_and_refuses_more(autojump_clock):
    async def doomed(engine):
        with pytest.raises(creche.EngineStoppedError):
            await engine.generate("a", LONG)

    async with trio.open_nursery() as nursery, open_simulated_engine() as engine:
        nursery.start_soon(doomed, engine)
        await trio.sleep(1)
    await doomed(engine)
    assert engine.status().blocks.held == 0


async def test_status_shows_each_request_in_the_tree_and_no_prompt(autojump_clock):
    async with (
        open_simulated_engine(SimulatedHardware(num_blocks=100), max_num_seqs=1) as engine,
        engine.stream("secret", LONG, request_id="one", priority=2),
        engine.stream("secret", LONG, request_id="two", priority=2),
    ):
        await trio.sleep(0.5)
        status = engine.status()
    assert [(r.id, r.state, r.priority) for r in status.requests] == [
        ("one", "running", 2),
        ("two", "waiting", 2),
    ]
    assert status.blocks.free + status.blocks.cached + status.blocks.held == status.blocks.total == 100
    (requests,) = [node for node in status.tree.children if node.name == "requests"]
    assert [node.name for node in requests.children] == ["request one", "request two"]
    assert "secret" not in repr(status)


@pytest.mark.parametrize("prompts, n", [(["x" * 3000] * 16, 128), ([f"{i:04}" * 100 for i in range(100)], 1)])
@pytest.mark.slow
async def test_a_request_of_many_choices_lets_a_later_one_through(autojump_clock, prompts, n):
    sampling = Sampling(n=n, max_tokens=2, temperature=0, ignore_eos=True)
    hardware = SimulatedHardware(9000, tokens_per_tick=64)
    async with open_simulated_engine(hardware) as engine, engine.stream(prompts, sampling) as many:
        await trio.sleep(0.01)
        await engine.generate("later", Sampling(max_tokens=1))
        assert engine.status().requests[0].num_output_tokens < len(prompts) * n / 2
        assert [c.token_ids for c in (await many.result()).choices[::n]] == [solo(p, sampling) for p in prompts]


async def test_more_choices_than_slots_leave_some_free(autojump_clock):
    async with open_simulated_engine(max_num_seqs=8) as engine, engine.stream(["a"] * 20, LONG):
        await trio.sleep(0.1)
        with trio.fail_after(0.1):
            await engine.generate("later", Sampling(max_tokens=1))
