"""Fair shares of the device and of the queue, on the simulated device in virtual time."""

from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import count

import pytest
import trio

import creche
from creche import Sampling, Tenant, events
from creche.fuzz import SimulatedHardware, open_simulated_engine
from support.simulated import gather, settled, solo

SHORT = Sampling(max_tokens=16, temperature=0, ignore_eos=True)
LONG = Sampling(max_tokens=200, temperature=0, ignore_eos=True)
NUMBERS = count()


def open_engine(num_blocks=4000, **options):
    return open_simulated_engine(
        SimulatedHardware(num_blocks, tokens_per_tick=4), **{"max_num_seqs": 8} | options
    )


@asynccontextmanager
async def busy(engine, tenant, num_clients, length=20, max_tokens=100):
    async def client():
        sampling = Sampling(max_tokens=max_tokens, ignore_eos=True)
        while True:
            prompt = f"{next(NUMBERS)} ".ljust(length, "x")
            await engine.generate(prompt, sampling, tenant=tenant, request_id=getattr(tenant, "name", tenant))

    async with trio.open_nursery() as nursery:
        for _ in range(num_clients):
            nursery.start_soon(client)
        yield
        nursery.cancel_scope.cancel()


async def tokens_within(engine, seconds):
    tokens = Counter()

    def add(event):
        tokens[event.request_id] += event.num_tokens + event.num_prompt_tokens

    with engine.observe(add, only=[events.Generated]):
        await trio.sleep(seconds)
    return tokens


async def short_answer_s(engine, **terms):
    began = trio.current_time()
    assert (await engine.generate("light", SHORT, **terms)).token_ids == solo("light", SHORT)
    return trio.current_time() - began


@pytest.mark.parametrize(
    "weight, shape, options",
    [
        (1, {}, {}),
        (3, {}, {}),
        (10, {}, {}),
        (3, {"length": 400, "max_tokens": 4}, {}),
        (0.5, {"max_tokens": 400}, {}),
        (3, {}, {"num_blocks": 40, "max_num_seqs": 64}),
        (3, {}, {"data_parallel_size": 2, "max_num_seqs": 4}),
    ],
)
@pytest.mark.slow
async def test_busy_tenants_get_tokens_in_proportion_to_their_weights(autojump_clock, weight, shape, options):
    async with open_engine(**options) as engine:
        async with busy(engine, "many", 48), busy(engine, Tenant("weighted", weight), 16, **shape):
            tokens = await tokens_within(engine, 20)
        await settled(engine)
    assert tokens["weighted"] / tokens["many"] == pytest.approx(weight, rel=0.1)


@pytest.mark.slow
async def test_an_idle_tenant_saves_up_nothing_and_a_lone_one_owes_nothing(autojump_clock):
    async with open_engine() as engine:
        await engine.generate("early", SHORT, tenant="idle")
        async with busy(engine, "steady", 24):
            await trio.sleep(20)
            async with busy(engine, "idle", 24):
                tokens = await tokens_within(engine, 5)
    assert tokens["idle"] / tokens["steady"] == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("options", [{}, {"num_blocks": 64, "max_num_seqs": 64}], ids=["slots", "blocks"])
@pytest.mark.slow
async def test_a_light_tenant_behind_a_heavy_one_waits_little_more_than_beside_a_full_batch(
    autojump_clock, options
):
    async def beside(num_clients, tenant, **options):
        async with open_engine(**options) as engine, busy(engine, "heavy", num_clients, max_tokens=300):
            times = []
            for _ in range(4):
                await trio.sleep(0.7)
                times.append(await short_answer_s(engine, tenant=tenant))
        return max(times)

    full_s = await beside(7, "light")
    assert await beside(48, "light", **options) < 2 * full_s


async def test_a_long_prompt_does_not_hold_up_another_tenants_short_one(autojump_clock):
    async def wait_s(tenant):
        async with (
            open_engine(max_num_batched_tokens=64) as engine,
            engine.stream("x" * 4000, SHORT, tenant="long"),
        ):
            await trio.sleep(0.05)
            began = trio.current_time()
            await engine.generate("hi", Sampling(max_tokens=1), tenant=tenant)
            return trio.current_time() - began

    assert await wait_s("other") < await wait_s("long") / 10


async def test_a_resident_is_preempted_for_fairness_only_once_it_has_had_a_token(autojump_clock):
    async def ask(delay_s, prompt, tenant):
        await trio.sleep(delay_s)
        await engine.generate(prompt, LONG, tenant=tenant, request_id=prompt[0])

    seen = []
    async with open_engine(max_num_seqs=2) as engine:
        with engine.observe(seen.append, only=[events.Generated, events.Preempted]):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask, 0, "a", "heavy")
                nursery.start_soon(ask, 0.05, "b" * 3000, "heavy")
                nursery.start_soon(ask, 0.1, "c", "light")
    kinds = [type(event) for event in seen if event.request_id == "b"]
    assert kinds.index(events.Preempted) > kinds.index(events.Generated)


@pytest.mark.slow
async def test_priority_outranks_fairness_and_ever_new_names_starve_nobody(autojump_clock):
    async def nomad():
        while True:
            await engine.generate("hi", SHORT, tenant=f"name {next(NUMBERS)}")

    async with open_engine(max_num_seqs=2) as engine, busy(engine, "steady", 4), trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(nomad)
        await trio.sleep(10)
        assert (await tokens_within(engine, 10))["steady"] > 200
        assert await short_answer_s(engine, tenant="steady", priority=-1) < 0.15
        nursery.cancel_scope.cancel()


async def test_a_full_queue_is_at_the_cost_of_the_tenant_that_is_over_its_share(autojump_clock):
    async with open_engine(max_num_queued_reqs=8, max_num_seqs=2) as engine, AsyncExitStack() as stack:

        async def enter(tenant):
            return await stack.enter_async_context(engine.stream(str(next(NUMBERS)), LONG, tenant=tenant))

        heavy = [await enter("heavy") for _ in range(8)]
        with pytest.raises(creche.OverloadedError) as alone:
            await enter("heavy")
        assert not isinstance(alone.value, creche.OverShareError)
        with pytest.raises(creche.InvalidRequestError):
            await engine.generate([10**6], tenant="light")
        assert len(engine.status().requests) == 8

        light = [await enter("light") for _ in range(4)]
        for tenant in "heavy", "light":
            with pytest.raises(creche.OverShareError, match=tenant):
                await enter(tenant)
        for stream in heavy[4:]:
            with pytest.raises(creche.OverShareError):
                await stream.result()
        assert {len((await stream.result()).token_ids) for stream in heavy[:4] + light} == {200}


async def test_a_tenants_own_limits(autojump_clock):
    tenant = Tenant("t", most_urgent=-1, queue_share=0.25)
    async with open_engine(max_num_queued_reqs=8) as engine:
        with pytest.raises(creche.InvalidRequestError, match="priority may not be below -1"):
            await engine.generate("a", tenant=tenant, priority=-2)
        with pytest.raises(creche.InvalidRequestError, match="at most 2"):
            await engine.generate("a", Sampling(n=3), tenant=tenant)
        async with engine.stream(["a", "b"], LONG, tenant=tenant, priority=-1):
            with pytest.raises(creche.OverShareError):
                await engine.generate("c", tenant=tenant)
        await engine.generate("c", SHORT, tenant=tenant)
        for bad in "", 5, "x" * 129:
            with pytest.raises(creche.InvalidRequestError, match="a tenant's name"):
                await engine.generate("a", tenant=bad)


async def test_a_tenants_turn_does_not_put_it_ahead_of_a_request_that_would_preempt_it(autojump_clock):
    cached, preemptions = [1] * 40, []

    async def send(delay_ms, tenant, priority, prompt, max_tokens):
        await trio.sleep(delay_ms / 1000)
        sampling = Sampling(max_tokens=max_tokens, seed=1, ignore_eos=True)
        result = await engine.generate(prompt, sampling, tenant=tenant, priority=priority)
        return result.token_ids == solo(prompt, sampling)

    requests = [
        (0, "first in the queue", 0, cached, 30),
        (1, "first in the queue", 0, [2], 2),
        (5, "urgent", -1, [3], 2),
        (6, "urgent", -1, [4] * 60, 2),
        (7, "least served", 0, cached, 2),
    ]
    options = {"max_num_seqs": 1, "num_gpu_blocks_override": 5, "block_size": 16, "priority_aging": 0.001}
    async with open_simulated_engine(preemption_mode="swap", **options) as engine:
        with engine.observe(preemptions.append, only=(events.Preempted,)):
            assert all(await gather(*(partial(send, *request) for request in requests)))
    assert not preemptions
