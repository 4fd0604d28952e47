"""Models whose layers remember a window or a recurrent state, on the simulated device."""

from functools import partial

import pytest
import trio

from creche import Sampling, Structured, events
from creche.fuzz import Faults, SimulatedHardware, open_simulated_engine
from creche.fuzz.simulator.device import TICK_S
from support.simulated import Tap, gather, settled, solo, until

PROMPT = [97 + i * i % 26 for i in range(1000)]
SAMPLING = Sampling(max_tokens=200, seed=1, ignore_eos=True)
SPANS = [(40,), ("all", 40, 40), ("all", "state", "state")]


def open_engine(spans, num_blocks=256, **options):
    hardware = SimulatedHardware(num_blocks=num_blocks, tokens_per_tick=64, spans=spans)
    return open_simulated_engine(hardware, max_num_batched_tokens=64, **options)


async def test_a_long_request_holds_only_the_last_blocks_of_its_windows(autojump_clock):
    held = []
    async with open_engine(("all", *[40] * 5)) as engine:
        with engine.observe(lambda event: held.append(engine.status().blocks.held), only=(events.Stepped,)):
            result = await engine.generate(PROMPT, SAMPLING)
        await settled(engine)
    assert result.token_ids == solo(PROMPT, SAMPLING)
    # 75 blocks of full attention. Each window has 3 behind an edge, the one after it and 8 for two steps.
    assert 75 < max(held) <= 75 + 5 * 12


async def test_a_request_may_be_longer_than_a_pool_that_only_holds_windows(autojump_clock):
    async with open_engine((40,), num_blocks=12) as engine:
        assert (await engine.generate(PROMPT, SAMPLING)).token_ids == solo(PROMPT, SAMPLING)
    async with open_engine((40,), num_blocks=11) as engine:
        assert engine.max_model_len == 11 * 16


@pytest.mark.parametrize("spans", SPANS)
async def test_a_prefix_is_found_in_the_cache_after_its_first_request_has_passed_it(autojump_clock, spans):
    async with open_engine(spans) as engine:
        await engine.generate(PROMPT, SAMPLING)
        result = await engine.generate(branch := [*PROMPT[:500], 0], SAMPLING)
    assert (result.usage.cached_tokens, result.token_ids) == (496, solo(branch, SAMPLING))


@pytest.mark.parametrize("spans", SPANS)
async def test_siblings_compute_their_prompt_once_with_the_cache_off(autojump_clock, spans):
    seen = []
    async with open_engine(spans, enable_prefix_caching=False) as engine:
        with engine.observe(seen.append, only=(events.Admitted,)):
            await engine.generate(PROMPT[:992], Sampling(max_tokens=20, n=3, ignore_eos=True))
    assert [event.num_cached_tokens for event in seen] == [0, 976, 976]


@pytest.mark.parametrize("spans", SPANS)
async def test_a_preempted_request_is_restored_from_the_swap_space(autojump_clock, spans):
    options = {"max_num_seqs": 1, "scheduling_policy": "priority", "enable_prefix_caching": False}
    seen = []

    async def interrupt():
        await until(lambda: sum(isinstance(event, events.Generated) for event in seen) > 30)
        return await engine.generate("urgent", SAMPLING, priority=-1)

    async with open_engine(spans, preemption_mode="swap", **options) as engine:
        with engine.observe(seen.append):
            result, _ = await gather(partial(engine.generate, PROMPT, SAMPLING), interrupt)
    assert result.token_ids == solo(PROMPT, SAMPLING)
    assert [event for event in seen if isinstance(event, events.Admitted)][-1].num_restored_tokens >= 1024


async def test_a_recurrent_state_goes_back_only_to_its_last_snapshot_after_a_restart(autojump_clock):
    faults, seen = Faults(), []

    async def kill():
        await until(lambda: sum(isinstance(event, events.Generated) for event in seen) > 30)
        faults.kill_worker()

    async with open_engine(("all", "state"), wrap=faults) as engine:
        with engine.observe(seen.append):
            result, _ = await gather(partial(engine.generate, PROMPT, SAMPLING), kill)
    assert result.token_ids == solo(PROMPT, SAMPLING)
    assert [event.num_cached_tokens for event in seen if isinstance(event, events.Admitted)] == [0, 1024]


async def test_a_state_is_swapped_out_at_a_snapshot_since_the_running_step_overwrites_the_rest(autojump_clock):
    hardware, seen = SimulatedHardware(spans=("all", "state"), step_ticks=8), []
    options = {"max_num_seqs": 1, "scheduling_policy": "priority", "enable_prefix_caching": False}

    async def interrupt():
        await until(lambda: sum(isinstance(event, events.Stepped) for event in seen) == 3)
        await trio.sleep(2 * TICK_S)
        await engine.generate("urgent", SAMPLING, priority=-1)

    async with open_simulated_engine(
        hardware, max_num_batched_tokens=7, preemption_mode="swap", **options
    ) as engine:
        with engine.observe(seen.append):
            result, _ = await gather(partial(engine.generate, PROMPT[:60], SAMPLING), interrupt)
    assert result.token_ids == solo(PROMPT[:60], SAMPLING)
    assert [event for event in seen if isinstance(event, events.Admitted)][-1].num_restored_tokens == 16


async def test_a_state_survives_a_row_that_is_computed_again_because_its_mask_was_late(autojump_clock):
    sampling = Sampling(max_tokens=20, seed=1, structured=Structured(regex="[a-z]{20}"))
    answers = []
    for late_masks in 0, 1:
        hardware = SimulatedHardware(spans=("all", "state"), overlaps=True, late_masks=late_masks)
        async with open_simulated_engine(hardware, max_num_batched_tokens=7) as engine:
            answers.append([(await engine.generate(PROMPT[n : 2 * n], sampling)).text for n in range(40, 47)])
    assert answers[0] == answers[1]


@pytest.mark.parametrize("spans", [(256,), ("all", *[256] * 5)])
async def test_a_prompt_that_preempts_for_its_next_chunk_gets_its_victims_blocks(autojump_clock, spans):
    """If the victim could come straight back, the two would take turns for ever with no step between."""
    sampling, preemptions = Sampling(max_tokens=10, seed=1, ignore_eos=True), []

    def count(event):
        preemptions.append(event)
        if len(preemptions) > 20:
            scope.cancel()

    async def later(prompt, delay_s):
        await trio.sleep(delay_s)
        return (await engine.generate(prompt, sampling)).token_ids

    prompts = [[n] * length for n, length in enumerate([180, 40, 60, 70])]
    async with open_engine(spans, num_blocks=14) as engine:
        with trio.CancelScope() as scope, engine.observe(count, only=(events.Preempted,)):
            answers = await gather(*(partial(later, prompt, n * TICK_S) for n, prompt in enumerate(prompts)))
    assert not scope.cancel_called and answers == [solo(prompt, sampling) for prompt in prompts]


async def test_windows_do_not_cut_a_prompts_chunks_short(autojump_clock):
    counts = []
    for spans in ("all",), ("all", 40):
        hardware, tap = SimulatedHardware(tokens_per_tick=64, spans=spans), Tap()
        async with open_simulated_engine(hardware, wrap=tap, max_num_batched_tokens=60) as engine:
            await engine.generate(PROMPT, Sampling(max_tokens=1))
        counts.append(len(tap.steps))
    assert counts[0] == counts[1]
