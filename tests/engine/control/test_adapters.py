import attrs
import pytest
import trio

import creche
from creche import Sampling, events
from creche.fuzz import Faults, open_simulated_engine
from support.simulated import Tap, gather, settled, solo, until

SHORT = Sampling(max_tokens=8, seed=1, ignore_eos=True)
LONG = Sampling(max_tokens=200, seed=1, ignore_eos=True)
PROMPT = "x" * 40


def engine_with(count, **options):
    modules = tuple(f"a{number}=adapter/{number}" for number in range(1, count + 1))
    return open_simulated_engine(enable_lora=True, lora_modules=modules, **options)


def asking(engine, number, sampling=SHORT, **terms):
    async def ask():
        result = await engine.generate(PROMPT, sampling, adapter=number and f"a{number}", **terms)
        assert result.token_ids == solo(PROMPT, sampling, adapter=number)
        return trio.current_time()

    return ask


async def test_adapters_and_the_base_share_steps_and_no_prefix(autojump_clock):
    async with engine_with(2, wrap=(tap := Tap())) as engine:
        await gather(*(asking(engine, number, LONG) for number in (None, 1, 2)))
        assert len({solo(PROMPT, SHORT, adapter=number) for number in (None, 1, 2)}) == 3
        assert max(len(step.rows) for step in tap.steps) == 3
        assert (await engine.generate(PROMPT, SHORT, adapter="a1")).usage.cached_tokens == 32


@pytest.mark.parametrize("successor", ["adapter/2", None])
async def test_a_request_finishes_on_the_adapter_that_it_began_with(autojump_clock, successor):
    async with engine_with(1, max_loras=1) as engine, engine.stream(PROMPT, LONG, adapter="a1") as stream:
        first = await anext(stream)
        if successor:
            await engine.load_adapter("a1", successor, replace=True)
            result = await engine.generate(PROMPT, SHORT, adapter="a1")
            assert (result.token_ids, result.usage.cached_tokens) == (solo(PROMPT, SHORT, adapter=2), 0)
            assert result.system_fingerprint != stream.system_fingerprint
        else:
            engine.unload_adapter("a1")
            with pytest.raises(creche.InvalidRequestError, match="no adapter is loaded as 'a1'"):
                await engine.generate(PROMPT, adapter="a1")
        assert first.token_ids + (await stream.result()).token_ids == solo(PROMPT, LONG, adapter=1)


async def test_the_same_content_under_another_name_shares_its_slot_and_its_prefixes(autojump_clock):
    async with engine_with(1) as engine:
        await engine.load_adapter("twin", "adapter/1")
        first, second = [await engine.generate(PROMPT, SHORT, adapter=name) for name in ("a1", "twin")]
        assert (second.usage.cached_tokens, second.system_fingerprint) == (32, first.system_fingerprint)


async def test_a_busy_adapter_gives_up_its_slot_and_the_base_model_never_waits(autojump_clock):
    async with engine_with(2, max_loras=1) as engine, trio.open_nursery() as nursery:

        async def keep_asking(delay_s):
            await trio.sleep(delay_s)
            while True:
                await asking(engine, 1, LONG)()

        for client in range(4):  # they overlap, so the slot is never idle
            nursery.start_soon(keep_asking, client * 0.3)
        await trio.sleep(5)
        began = trio.current_time()
        with trio.fail_after(3):
            other, base = await gather(asking(engine, 2), asking(engine, None))
        assert base - began < 0.3 < other - began
        nursery.cancel_scope.cancel()


async def test_a_turn_serves_all_who_waited_for_it(autojump_clock):
    async with engine_with(3, max_loras=1, wrap=(tap := Tap())) as engine:
        await gather(*(asking(engine, 1 + number % 3) for number in range(30)))
        assert sum(getattr(command, "index", None) == 0 for command in tap.commands) <= 4


async def test_an_urgent_request_takes_a_slot_at_once(autojump_clock):
    seen = []
    async with engine_with(2, max_loras=1) as engine:

        async def urgent():
            await until(lambda: engine.status().requests and engine.status().requests[0].num_output_tokens)
            return await asking(engine, 2, priority=-1)()

        with engine.observe(seen.append, only=[events.Preempted]):
            slow, quick = await gather(asking(engine, 1, LONG), urgent)
        assert (quick < slow, len(seen)) == (True, 1)


async def test_adapters_outlive_the_worker(autojump_clock):
    faults = Faults()
    async with engine_with(2, wrap=faults) as engine:

        async def kill():
            await trio.sleep(0.4)
            faults.kill_worker()

        await gather(asking(engine, 1, LONG), asking(engine, 2, LONG), kill)
        assert engine.status().workers[0].restarts == 1
        await settled(engine)


async def test_a_load_that_is_refused_changes_nothing(autojump_clock):
    async with engine_with(1) as engine:
        before = engine.adapters
        for name, path, replace, problem in [
            ("a1", "broken", True, "takes a path"),
            ("a1", "adapter/2", False, "already loaded"),
            ("a,b", "adapter/2", False, "no comma"),
            ("", "adapter/2", False, "name"),
        ]:
            with pytest.raises(creche.InvalidRequestError, match=problem):
                await engine.load_adapter(name, path, replace=replace)
        assert engine.adapters == before
    async with open_simulated_engine() as engine:
        with pytest.raises(creche.InvalidRequestError, match="--enable-lora"):
            await engine.load_adapter("a", "adapter/1")
    with pytest.raises(creche.StartupError, match="--lora-modules a: "):
        async with open_simulated_engine(enable_lora=True, lora_modules=("a=broken",)):
            pass


@pytest.mark.parametrize("own, others", [({"tenant": "y"}, {"tenant": "y"}), ({"priority": -5}, {})])
async def test_neither_a_lighter_tenant_nor_a_request_that_is_stuck_keeps_a_slot(autojump_clock, own, others):
    """Base traffic keeps the queue busy, and the first adapter's clients are either favoured or held back."""
    first = {"tenant": "x"} if "tenant" in own else {"priority": 5}
    async with engine_with(2, max_loras=1, max_num_seqs=8) as engine, trio.open_nursery() as nursery:

        async def keep_asking(number, delay_s, terms):
            await trio.sleep(delay_s)
            while True:
                await asking(engine, number, attrs.evolve(LONG, max_tokens=40), **terms)()

        for client in range(5 if "tenant" in own else 9):
            nursery.start_soon(keep_asking, None, client * 0.03, others)
        for client in range(2):
            nursery.start_soon(keep_asking, 1, 0.5 + client * 0.2, first)
        await trio.sleep(2)
        with trio.fail_after(3):
            await asking(engine, 2, **own)()
        nursery.cancel_scope.cancel()
