"""SmolLM2 in a worker process: right by transformers, and bit-identical in any company."""

from functools import partial

import attrs
import pytest
import torch
import trio
from transformers import AutoModelForImageTextToText, AutoTokenizer

import creche
from creche import Sampling, events
from support import MODEL
from support.adapters import merged_logprobs, save_adapter
from support.checkpoints import expected_logprobs, load, logprob_errors, score
from support.simulated import gather, settled

pytestmark = [pytest.mark.model, pytest.mark.usefixtures("preloaded")]

# Lincoln's Gettysburg Address, and the opening of Austen's Pride and Prejudice.
TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in "
    "Liberty, and dedicated to the proposition that all men are created equal. Now we are engaged in a great "
    "civil war, testing whether that nation, or any nation so conceived and so dedicated, can long endure. We "
    "are met on a great battle-field of that war. We have come to dedicate a portion of that field, as a final "
    "resting place for those who here gave their lives that that nation might live.\n\nIt is a truth "
    "universally acknowledged, that a single man in possession of a good fortune, must be in want of a wife. "
    "However little known the feelings or views of such a man may be on his first entering a neighbourhood, "
    "this truth is so well fixed in the minds of the surrounding families, that he is considered as the "
    "rightful property of some one or other of their daughters."
)
PROMPTS = [[*range(2000, 2032), *range(3000 + 100 * i, 3040 + 100 * i)] for i in range(8)]  # 72 tokens each
SEEDED = Sampling(max_tokens=80, seed=7, top_p=0.95, ignore_eos=True, logprobs=2)


@pytest.mark.parametrize("dtype", ["float32", "auto"])
async def test_logprobs_match_transformers(dtype):
    prompt = AutoTokenizer.from_pretrained(MODEL).encode(TEXT)
    async with creche.open_engine(MODEL, dtype=dtype) as engine:
        result = await engine.generate(TEXT, Sampling(max_tokens=24, seed=1, logprobs=0, prompt_logprobs=0))
    errors = logprob_errors(result, prompt, expected_logprobs(MODEL, prompt + list(result.token_ids)))
    print(f"{dtype}: largest error {errors.max():.2g}, mean {errors.mean():.2g}")
    assert errors.max() < 0.002 if dtype == "float32" else errors.mean() < 0.05


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"])
async def test_other_published_checkpoints_match_transformers(model):
    prompt = AutoTokenizer.from_pretrained(model).encode(TEXT)
    async with creche.open_engine(model, dtype="float32", max_num_batched_tokens=100) as engine:
        result = await engine.generate(TEXT, Sampling(max_tokens=12, seed=1, logprobs=0, prompt_logprobs=0))
    errors = logprob_errors(result, prompt, expected_logprobs(model, prompt + list(result.token_ids)))
    print(f"{model}: largest error {errors.max():.2g}")
    assert errors.max() < 0.002


async def test_a_published_checkpoint_with_a_vision_tower_chats_as_in_transformers():
    model, chat = "HuggingFaceTB/SmolVLM-256M-Instruct", [{"role": "user", "content": TEXT[:400]}]
    prompt = (
        AutoTokenizer.from_pretrained(model).apply_chat_template(chat, add_generation_prompt=True).input_ids
    )
    async with creche.open_engine(model, dtype="float32") as engine:
        result = await engine.generate(chat, Sampling(max_tokens=12, seed=1, logprobs=0, prompt_logprobs=0))
    expected = expected_logprobs(model, prompt + list(result.token_ids), kind=AutoModelForImageTextToText)
    assert logprob_errors(result, prompt, expected).max() < 0.002


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    kinds = {
        "all": {"r": 16, "lora_alpha": 32},
        "mixed": {"use_rslora": True, "rank_pattern": {"v_proj": 11}, "alpha_pattern": {"down_proj": 2}},
        "narrow": {"target_modules": ["q_proj", "up_proj"], "r": 3, "dtype": torch.bfloat16},
    }
    return {
        name: save_adapter(MODEL, tmp_path_factory.mktemp(name), seed=seed, size=0.02, **settings)
        for seed, (name, settings) in enumerate(kinds.items())
    }


async def test_adapters_that_peft_made_match_the_merged_model(adapters):
    prompt = AutoTokenizer.from_pretrained(MODEL).encode(TEXT[:330])
    sampling = Sampling(max_tokens=8, seed=1, logprobs=0, prompt_logprobs=0)
    async with creche.open_engine(MODEL, dtype="float32", enable_lora=True, lora_modules=adapters) as engine:
        names = None, "all", "mixed"
        plain, *tuned = await gather(*(partial(engine.generate, prompt, sampling, adapter=n) for n in names))
    for name, result in zip(names[1:], tuned, strict=True):
        expected = merged_logprobs(MODEL, adapters[name], prompt + list(result.token_ids))
        errors = logprob_errors(result, prompt, expected)
        changes = [
            abs(entry.logprob - expected[i, entry.token_id])
            for i, entry in enumerate(plain.prompt_logprobs[1:])
        ]
        print(f"{name}: largest error {errors.max():.2g}, largest change {max(changes):.2g}")
        assert errors.max() < 0.002 and max(changes) > 0.1


async def test_an_answer_has_the_same_bits_whichever_adapters_are_beside_it(adapters):
    """The base model's are those of an engine without adapters."""
    repeat = f"{TEXT[:150]}\n\nOnce more:\n\n{TEXT[:40]}"
    sampling = Sampling(max_tokens=12, temperature=0, logprobs=2)
    on, steps = {"enable_lora": True, "lora_modules": adapters}, []
    base = PROMPTS[0], attrs.evolve(SEEDED, max_tokens=16)
    async with creche.open_engine(MODEL, speculation=False) as engine:
        untuned = await engine.generate(*base)
    async with creche.open_engine(MODEL, max_loras=1, num_threads=1, speculation=False, **on) as engine:
        alone = [await engine.generate(repeat, sampling, adapter=name) for name in adapters]
    async with creche.open_engine(MODEL, max_loras=2, max_lora_rank=40, num_threads=3, **on) as engine:
        tuned = [partial(engine.generate, repeat, sampling, adapter=name) for name in reversed(adapters)]
        *crowded, plain = await gather(*tuned, partial(engine.generate, *base))
        with engine.observe(steps.append, only=[events.Stepped]):
            drafted = await tuned[0]()
    assert [result.choices for result in reversed(crowded)] == [result.choices for result in alone]
    assert (plain.choices, drafted.choices) == (untuned.choices, alone[-1].choices)
    assert len({result.logprobs[0].logprob for result in alone}) == 3
    assert any(accepted for step in steps for _, accepted in step.drafts)


def test_quantizing_at_load_keeps_the_model():
    prompt = AutoTokenizer.from_pretrained(MODEL).encode(TEXT)
    expected = expected_logprobs(MODEL, prompt)[range(len(prompt) - 1), prompt[1:]]
    errors = [
        (score(load(MODEL, quantization=name), prompt) - expected).abs().mean() for name in ("int8", "int4")
    ]
    assert 0.01 < errors[0] < 0.1 < errors[1] < 0.7


async def test_a_seeded_request_is_bit_identical_alone_in_a_crowd_and_at_any_chunk_size(shallow_model):
    sampling = Sampling(max_tokens=16, seed=3, top_k=40, logprobs=3, prompt_logprobs=1)
    other = Sampling(max_tokens=24, ignore_eos=True)
    answers = []
    for options in (
        {},
        {"max_num_batched_tokens": 1, "num_threads": 1},
        {"max_num_batched_tokens": 13, "num_threads": 3, "block_size": 32},
    ):
        async with creche.open_engine(shallow_model, **options) as engine:
            ours = partial(engine.generate, TEXT[:330], sampling)
            crowd = [partial(engine.generate, TEXT[i * 30 : i * 45], other) for i in range(1, 8)]
            answers.append(await ours())
            if engine.options.num_slots > 1:
                answers.append((await gather(*crowd, ours))[-1])
    assert len(answers[0].logprobs) == 16
    assert all(answer.choices == answers[0].choices for answer in answers)


@pytest.fixture(scope="module")
def solo_answers(shallow_model):
    async def run():
        options = {"enable_prefix_caching": False, "num_scheduler_steps": 1, "speculation": False}
        async with creche.open_engine(shallow_model, **options) as engine:
            return [(await engine.generate(prompt, SEEDED)).choices for prompt in PROMPTS]

    return trio.run(run)


@pytest.mark.parametrize("mode", ["recompute", "swap"])
@pytest.mark.parametrize("depth", [1, 2, 8])
@pytest.mark.parametrize("caching", [True, False])
async def test_eight_requests_in_a_pool_of_512_tokens_get_their_solo_answers(
    shallow_model, solo_answers, mode, depth, caching
):
    options = {"preemption_mode": mode, "num_scheduler_steps": depth, "enable_prefix_caching": caching}
    seen = []
    async with creche.open_engine(
        shallow_model, num_gpu_blocks_override=32, swap_space=0.1, **options
    ) as engine:
        with engine.observe(seen.append):
            results = await gather(*(partial(engine.generate, prompt, SEEDED) for prompt in PROMPTS))
        await settled(engine)
    assert [result.choices for result in results] == solo_answers
    assert {event.swapped for event in seen if isinstance(event, events.Preempted)} == {mode == "swap"}


async def test_speculation_changes_no_bit_of_any_kind_of_answer():
    repeat = f"{TEXT[:330]}\n\nOnce more:\n\n{TEXT[:40]}"
    keys = "name_of_the_speaker", "place_of_the_speech", "number_of_years_since"
    schema = {"properties": {key: {"type": "string", "maxLength": 12} for key in keys}, "required": list(keys)}
    kinds = [
        {"temperature": 0},
        {"temperature": 0.6, "top_p": 0.9, "prompt_logprobs": 0},
        {"temperature": 0.3, "repetition_penalty": 1.02, "frequency_penalty": 0.1, "bad_words": ["Liberty"]},
        {"temperature": 0, "stop": "conceived"},
        {"structured": creche.Structured(json_schema={"type": "object", **schema})},
    ]
    runs = []
    for speculation in False, True:
        async with creche.open_engine(MODEL, speculation=speculation) as engine:
            runs.append([])
            for number, kind in enumerate(kinds):
                sampling, steps = Sampling(max_tokens=32, seed=5, logprobs=2, **kind), []
                with engine.observe(steps.append, only=[events.Stepped]):
                    runs[-1].append((await engine.generate(repeat, sampling, cache_salt=str(number))).choices)
                assert any(accepted for step in steps for _, accepted in step.drafts) == speculation, kind
    assert runs[0] == runs[1]
