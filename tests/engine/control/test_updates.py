import pytest
import trio

import creche
from creche import Sampling
from creche.fuzz import Faults, open_simulated_engine
from support.simulated import settled, solo, until

SHORT = Sampling(max_tokens=8, seed=1, ignore_eos=True)
LONG = Sampling(max_tokens=200, seed=1, ignore_eos=True)
PROMPT = "x" * 40


@pytest.mark.parametrize("num_replicas", [1, 2])
async def test_running_answers_keep_the_old_weights_and_new_ones_wait_for_the_new(autojump_clock, num_replicas):
    async with open_simulated_engine(data_parallel_size=num_replicas, max_restarts=0) as engine:
        before = engine.status()
        async with trio.open_nursery() as nursery, engine.stream(PROMPT, LONG) as running:
            nursery.start_soon(engine.update_weights, "weights/1")
            await trio.sleep(0.1)
            async with engine.stream(PROMPT, SHORT) as waiting:
                await trio.sleep(0.1)
                assert [request.waiting_for for request in engine.status().requests] == [None, "weights"]
                assert (engine.is_ready, engine.is_paused) == (True, False)
                old, new = await running.result(), await waiting.result()
        after = engine.status()
        assert (old.token_ids, old.system_fingerprint) == (solo(PROMPT, LONG), before.system_fingerprint)
        assert (new.token_ids, new.usage.cached_tokens) == (solo(PROMPT, SHORT, weights=1), 0)
        assert new.system_fingerprint == after.system_fingerprint != before.system_fingerprint
        assert (after.weights.source, after.weights.version) == ("weights/1", 1)
        assert {worker.restarts for worker in after.workers} == {0}
        await settled(engine)


async def test_going_back_to_earlier_weights_brings_back_their_fingerprint_and_none_of_their_kv(autojump_clock):
    async with open_simulated_engine() as engine:
        first = await engine.generate(PROMPT, SHORT)
        for path in ("weights/1", "weights/0"):
            await engine.update_weights(path)
        again = await engine.generate(PROMPT, SHORT)
        assert (again, again.system_fingerprint) == (first, first.system_fingerprint)


async def test_an_update_that_is_refused_or_cancelled_leaves_the_old_model_serving(autojump_clock):
    async with open_simulated_engine() as engine, engine.stream("stalled", LONG):
        with pytest.raises(creche.InvalidRequestError):
            await engine.update_weights("broken")
        with trio.move_on_after(0.2) as scope:
            await engine.update_weights("weights/1")
        assert scope.cancelled_caught
        assert (await engine.generate(PROMPT, SHORT)).token_ids == solo(PROMPT, SHORT)
        await engine.pause("keep")
        with pytest.raises(creche.InvalidRequestError, match="resume"):
            await engine.update_weights("weights/1")
        assert engine.status().weights.version == 0


async def test_an_update_leaves_a_pause_in_place_and_keeps_the_adapters(autojump_clock):
    async with open_simulated_engine(enable_lora=True, lora_modules=("a=adapter/3",)) as engine:
        await engine.generate(PROMPT, SHORT, adapter="a")
        await engine.pause("wait")
        await engine.update_weights("weights/2")
        assert engine.is_paused
        engine.resume()
        result = await engine.generate(PROMPT, SHORT, adapter="a")
        assert result.token_ids == solo(PROMPT, SHORT, weights=2, adapter=3)


async def test_new_weights_get_a_new_trial_of_what_was_poison(autojump_clock):
    faults = Faults()
    faults.poison("bad")
    async with open_simulated_engine(wrap=faults) as engine:
        with pytest.raises(creche.GenerationError):
            await engine.generate("bad", SHORT)
        faults.poisons.clear()
        await until(lambda: engine.is_ready)
        await engine.update_weights("weights/1")
        assert (await engine.generate("bad", SHORT)).token_ids == solo("bad", SHORT, weights=1)


async def test_the_fingerprint_follows_what_changes_bits_and_nothing_else(autojump_clock):
    async def fingerprint(**options):
        async with open_simulated_engine(**options) as engine:
            return engine.status().system_fingerprint

    usual = await fingerprint()
    assert await fingerprint(block_size=8, max_num_seqs=3, speculation=False, data_parallel_size=2) == usual
    changes = [
        {"dtype": "float32"},
        {"quantization": "int8"},
        {"tensor_parallel_size": 2},
        {"max_model_len": 99},
    ]
    assert len({usual, *[await fingerprint(**change) for change in changes]}) == 5


@pytest.mark.parametrize("problem", ["'unread' needs the old weights", "the pause keeps"])
async def test_an_update_gives_up_on_an_answer_that_cannot_end(autojump_clock, problem):
    endless = Sampling(max_tokens=2000, ignore_eos=True)
    async with open_simulated_engine() as engine, engine.stream("a", endless, request_id="unread"):
        async with trio.open_nursery() as nursery:

            async def pause_later():
                await trio.sleep(0.5)
                await engine.pause("keep")

            if "pause" in problem:
                nursery.start_soon(pause_later)
            with trio.fail_after(20), pytest.raises(creche.InvalidRequestError, match=problem):
                await engine.update_weights("weights/1")
        engine.resume()
        assert (await engine.generate(PROMPT, SHORT)).token_ids == solo(PROMPT, SHORT)
