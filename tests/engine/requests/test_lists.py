import pytest

import creche
from creche import Sampling
from creche.fuzz import Faults, open_simulated_engine
from support.simulated import settled, solo

SHORT = Sampling(max_tokens=3, seed=1)


async def test_each_prompt_may_have_its_own_sampling(autojump_clock):
    colour = creche.Structured(choice=["red", "green"])
    samplings = [
        Sampling(max_tokens=5, seed=1, n=2),
        Sampling(seed=2, structured=colour),
        Sampling(seed=3, stop="a"),
    ]
    prompts = ["one", "three", "x" * 40]
    async with open_simulated_engine() as engine:
        together = await engine.generate(prompts, samplings)
        engine.reset_prefix_cache()
        assert together.by_prompt() == [
            await engine.generate(*own) for own in zip(prompts, samplings, strict=True)
        ]
        assert [choice.index for choice in together.choices] == [0, 1, 2, 3]


async def test_a_list_longer_than_the_queue_runs_and_leaves_room_for_others(autojump_clock):
    prompts = [str(i) for i in range(100)]
    async with open_simulated_engine(max_num_queued_reqs=16, max_num_seqs=8) as engine:
        async with engine.stream(prompts, SHORT) as stream:
            assert (await engine.generate("other", SHORT)).token_ids == solo("other", SHORT)
            result = await stream.result()
        assert [choice.token_ids for choice in result.choices] == [solo(prompt, SHORT) for prompt in prompts]
        await settled(engine)


async def test_copies_of_a_prompt_differ_unless_they_have_a_seed(autojump_clock):
    async with open_simulated_engine() as engine:
        for seed, num_different in [(None, 4), (7, 1)]:
            result = await engine.generate(["a"] * 4, Sampling(max_tokens=9, seed=seed, ignore_eos=True))
            assert len({choice.token_ids for choice in result.choices}) == num_different


@pytest.mark.parametrize(
    "last, sampling, problem",
    [
        ("", SHORT, "must not be empty"),
        ("x" * 99, SHORT, "maximum context length"),
        ("a", [SHORT, SHORT, Sampling(stop_token_ids=[999])], "stop_token_ids"),
        ("a", [SHORT, SHORT, Sampling(min_tokens=99)], "min_tokens"),
        ("a", [SHORT, SHORT, Sampling(structured=creche.Structured(regex="("))], "cannot be used"),
        ("nan", SHORT, "not finite"),
        ("crash", SHORT, "crashes or hangs"),
    ],
)
async def test_an_error_names_its_prompt(autojump_clock, last, sampling, problem):
    faults = Faults()
    faults.poison("nan", "nan")
    faults.poison("crash")
    async with open_simulated_engine(wrap=faults, max_model_len=50) as engine:
        with pytest.raises(creche.CrecheError, match=f"^prompt 2: .*{problem}") as raised:
            await engine.generate(["a", "b", last], sampling)
        assert raised.value.index == 2


async def test_the_lists_must_be_equally_long(autojump_clock):
    async with open_simulated_engine() as engine:
        with pytest.raises(creche.InvalidRequestError, match="each of 3 prompts, not 2"):
            await engine.generate(["a", "b", "c"], [SHORT] * 2)
