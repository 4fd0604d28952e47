import math

import attrs
import pytest

import creche
from creche import Sampling
from creche.engine.door.door import Door
from creche.engine.door.intake import Intake
from creche.engine.models.config import GenerationConfig
from creche.engine.scheduling.input import Input
from creche.engine.startup import assemble, parse_options
from creche.fuzz import SimulatedHardware, open_simulated_engine
from creche.fuzz.simulator.engine import simulated_parts
from creche.fuzz.simulator.model import ByteTokenizer


@pytest.mark.parametrize(
    "field, values",
    {
        "max_tokens": [-1, 1.5, True],
        "temperature": [-0.1, math.nan, math.inf, "1", 10**400],
        "top_k": [-2, 0.5],
        "top_p": [-0.01, 1.01, math.nan],
        "min_p": [-1, 2],
        "seed": [2**64, -(2**63) - 1, 1.0],
        "n": [0, 1_000_000, None],
        "stop": ["", [""], [1], ["a"] * 65, "\ud83d", 7],
        "logprobs": [-1, 1025],
        "ignore_eos": ["no"],
    }.items(),
)
def test_a_value_out_of_range_is_refused_by_name(field, values):
    for value in values:
        with pytest.raises(creche.InvalidRequestError, match=f"^{field} must be") as caught:
            Sampling(**{field: value})
        assert caught.value.param == field


@pytest.mark.parametrize(
    "prompt, message",
    [
        ("", "empty"),
        ([], "empty"),
        ([[]], "empty"),
        (["fine", ""], "empty"),
        ([-1], "id from 0 to 256"),
        ([1, 257], "token 1"),
        ([1, "a"], "token 1"),
        ([True], "token 0"),
        (b"bytes", "must be text"),
        (None, "must be text"),
        ("\ud83d", "surrogate"),
        ("x" * 4096, "maximum context length is 4096"),
        ([1] * 5000, "maximum context length is 4096"),
        ([{"content": "no role"}], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "assistant", "tool_calls": [{"function": "f"}]}], "each with a function"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "text parts"),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_a_prompt_that_cannot_run_is_refused_on_entry(prompt, message):
    async with open_simulated_engine() as engine:
        with pytest.raises(creche.InvalidRequestError, match=message):
            async with engine.stream(prompt):
                pytest.fail("it was let in")
        assert not engine.status().requests


async def test_defaults_come_from_the_request_then_the_checkpoint_then_nothing():
    door = Door(ByteTokenizer(), GenerationConfig(eos_token_id=[7, 8], temperature=0.6, top_k=20), 257, 100)

    async def inline(job, size):
        return job(door)

    (order,) = await Intake(door, inline, None).to_generate(
        ["hi"], [Sampling(top_k=-1, stop_token_ids=[9])], 5, Input(())
    )
    recipe = order.recipe
    assert (recipe.temperature, recipe.top_k, recipe.top_p, recipe.seed) == (0.6, 0, 1.0, 5)
    assert (recipe.stop_token_ids, recipe.max_length) == ((7, 8, 9, 256), 100)


async def test_a_bad_option_is_refused_and_a_mistyped_one_gets_a_hint():
    with pytest.raises(creche.StartupError, match="--max-num-seqs must be an integer"):
        open_simulated_engine(max_num_seqs=0)
    with pytest.raises(TypeError, match="did you mean max_num_seqs"):
        async with creche.open_engine("unused", max_num_seq=1):
            pass


@pytest.mark.parametrize(
    "options, lengths",
    [({}, [5, 3, 9, 30]), ({"override_generation_config": {"max_new_tokens": 5}}, [5, 3, 5, 5])],
)
async def test_max_new_tokens_is_a_default_in_a_checkpoint_and_a_cap_from_the_operator(
    autojump_clock, options, lengths
):
    parsed = parse_options(options | {"max_model_len": 32})
    parts = simulated_parts(SimulatedHardware(), lambda device: device, parsed)
    asked = [Sampling(max_tokens=n, ignore_eos=True, clamp_max_tokens=n == 99) for n in (None, 3, 9, 99)]
    async with assemble(attrs.evolve(parts, defaults=GenerationConfig(max_new_tokens=5)), parsed) as engine:
        assert [(await engine.generate("hi", one)).usage.completion_tokens for one in asked] == lengths
