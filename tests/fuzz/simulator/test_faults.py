"""Which requests `Faults.poison` picks."""

import pytest

import creche
from creche.fuzz import Faults, open_simulated_engine
from support.simulated import solo

SAMPLING = creche.Sampling(seed=1, max_tokens=40, ignore_eos=True)


@pytest.mark.parametrize("effect", ["crash", "nan"])
@pytest.mark.parametrize("prompt", ["word", "a word or two", [{"role": "user", "content": "a word or two"}]])
async def test_text_poisons_any_prompt_or_chat_that_holds_it(autojump_clock, prompt, effect):
    faults = Faults()
    faults.poison("word", effect)
    async with open_simulated_engine(wrap=faults) as engine:
        with pytest.raises(creche.GenerationError):
            await engine.generate(prompt, SAMPLING)
        assert (await engine.generate("a wor d", SAMPLING)).token_ids == solo("a wor d", SAMPLING)


async def test_an_answer_that_holds_the_text_is_not_poisoned_when_it_is_computed_again(autojump_clock):
    answer, faults, token_ids = solo("hi", SAMPLING), Faults(), []
    faults.poison(next(chr(token) for token in answer[:8] if token < 128 and token not in b"hi"))
    async with open_simulated_engine(wrap=faults) as engine, engine.stream("hi", SAMPLING) as stream:
        async for delta in stream:
            if len(token_ids) < 10 <= len(token_ids) + len(delta.token_ids):
                faults.corrupt_worker()
            token_ids += delta.token_ids
        assert (tuple(token_ids), engine.status().replicas[0].restarts) == (answer, 1)
