"""The whole engine on the Triton back end, with padded steps, overlap and sampling on the device."""

import json
import os
import shutil
import signal
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import attrs
import psutil
import pytest
import torch

import creche
from creche import Sampling, events
from creche.engine.device.protocol import Opening, Recipe, Row, Steering, Step
from creche.engine.machine.gpus import INTERPRETER, Gpu, find_gpu
from creche.engine.machine.sizing import GIB, size_up
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.processes.workers import LOADER_COMMAND
from creche.engine.startup import assemble, open_parts
from creche.engine.worker.backlog import Backlog, ReadyRow
from creche.engine.worker.drafting.drafters import CERTAIN, Guess
from creche.engine.worker.drafting.speculator import Speculator
from creche.engine.worker.masking import Masker
from creche.engine.worker.messages import Assignment
from creche.engine.worker.pipeline import Pipeline
from creche.engine.worker.runner import Runner
from creche.engine.worker.steering import Steerer
from support import ON_GPU
from support.adapters import merged_logprobs, save_adapter
from support.checkpoints import (
    GEMMA4,
    PHI,
    SMOLLM,
    expected_logits,
    expected_logprobs,
    logprob_errors,
    save_tiny,
    save_tokenizer,
    score,
)
from support.minifloats import pack_fp8, pack_mxfp4, save_gpt_oss
from support.ports import listening_addresses
from support.qwen3_5 import MOE, save_qwen3_5
from support.ranks import matrices_in
from support.simulated import gather, settled, until

pytestmark = [pytest.mark.triton, pytest.mark.model, pytest.mark.usefixtures("preloaded")]

TESTS = Path(__file__).parents[1]
LOADER = LOADER_COMMAND if ON_GPU else (sys.executable, "-P", str(TESTS / "support/ordered_dot.py"))
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
OPTIONS = {
    "kernels": "triton",
    "dtype": "float32",
    "max_num_batched_tokens": 200 if ON_GPU else 6,
    "block_size": 4,
}
PROMPTS = [[5, 6, 7, 8, 9, 40], [5, 6, 7, 8, 50]]


@asynccontextmanager
async def open_triton(folder, **options):
    options = creche.Options(**OPTIONS | {"num_gpu_blocks_override": 64} | options)
    async with open_parts(str(folder), options, LOADER) as parts, assemble(parts, options) as engine:
        yield engine


@pytest.mark.parametrize(
    "family, settings, mode",
    [("llama", {}, "swap"), ("mixtral", {"num_local_experts": 3, "num_hidden_layers": 1}, "recompute")],
)
@pytest.mark.restarts
async def test_a_model_matches_transformers_and_itself_through_preemption_and_a_restart(
    tmp_path, family, settings, mode
):
    async def start_together():
        await until(lambda: len(engine.status().requests) == len(PROMPTS))
        engine.resume()

    async def kill():
        await until(lambda: any(request.num_output_tokens for request in engine.status().requests))
        os.kill(engine.status().workers[0].pid, signal.SIGKILL)

    folder, seen = save_tiny(tmp_path, family, **SMALL | settings), []
    sampling = Sampling(
        max_tokens=200 if ON_GPU else 13, seed=1, ignore_eos=True, logprobs=2, prompt_logprobs=0
    )
    options = {"num_gpu_blocks_override": 70 if ON_GPU else 6, "preemption_mode": mode, "swap_space": 0.001}
    # With drafts, one that starts a moment sooner takes the whole pool, and the other waits instead.
    async with open_triton(folder, num_scheduler_steps=4, speculation=False, **options) as engine:
        requests = [partial(engine.generate, prompt, sampling) for prompt in PROMPTS]
        alone = [await request() for request in requests]
        await engine.pause()
        with engine.observe(seen.append):
            *crowded, _ = await gather(*requests, start_together)
        restarted, _ = await gather(requests[0], kill)
        await settled(engine)
        assert engine.status().workers[0].restarts == 1
    assert (mode == "swap") in {event.swapped for event in seen if isinstance(event, events.Preempted)}
    assert [result.choices for result in crowded] == [result.choices for result in alone]
    assert restarted.choices == alone[0].choices
    for prompt, result in zip(PROMPTS, crowded, strict=True):
        expected = expected_logprobs(folder, prompt + list(result.token_ids))
        assert logprob_errors(result, prompt, expected).max() < 1e-3
        assert [i for i, _ in result.logprobs[0].top] == expected[len(prompt) - 1].topk(2).indices.tolist()


@pytest.mark.parametrize(
    "family, settings",
    [
        ("phi3", PHI),
        ("smollm3", SMOLLM | {"num_hidden_layers": 2}),
        ("gemma4_text", GEMMA4 | {"sliding_window": 3}),
    ],
)
def test_the_other_dense_families_match_transformers(tmp_path, family, settings):
    folder, prompt = save_tiny(tmp_path, family, **settings | SMALL), PROMPTS[0]
    expected = expected_logprobs(folder, prompt)[range(5), prompt[1:]]
    torch.testing.assert_close(
        score(on_triton(folder, block_size=16), prompt, chunk=4), expected, atol=1e-3, rtol=0
    )


def test_a_family_with_recurrent_layers_matches_transformers_in_padded_steps(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_experts": 2}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    folder, prompt = save_qwen3_5(tmp_path, MOE, **SMALL | layers | heads), PROMPTS[0]
    expected = expected_logprobs(folder, prompt)[range(5), prompt[1:]]
    torch.testing.assert_close(
        score(on_triton(folder, block_size=16), prompt, chunk=3), expected, atol=1e-3, rtol=0
    )


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
async def test_two_ranks_match_transformers_and_themselves_with_tokens_fed_on_the_device(tmp_path):
    folder = save_tiny(tmp_path, "llama", **SMALL, num_hidden_layers=1)
    sampling = Sampling(max_tokens=200 if ON_GPU else 5, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    async with open_triton(folder, tensor_parallel_size=2, num_scheduler_steps=4) as engine:
        requests = [partial(engine.generate, prompt, sampling) for prompt in PROMPTS]
        alone, crowded = await requests[0](), await gather(*requests)
        assert listening_addresses(engine.status().workers) == {"127.0.0.1"}
    assert crowded[0].choices == alone.choices
    for prompt, result in zip(PROMPTS, crowded, strict=True):
        expected = expected_logprobs(folder, prompt + list(result.token_ids))
        assert logprob_errors(result, prompt, expected).max() < 1e-3


async def test_adapters_share_padded_and_overlapping_steps_with_the_base_model(tmp_path):
    base = save_tiny(tmp_path / "base", "llama", **SMALL, num_hidden_layers=1)
    folders = {name: save_adapter(base, tmp_path / name, seed=seed) for seed, name in enumerate("ab")}
    sampling = Sampling(max_tokens=200 if ON_GPU else 3, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    options = {"enable_lora": True, "lora_modules": folders, "num_gpu_blocks_override": 256}
    prompt = PROMPTS[0][:2]
    async with open_triton(base, max_num_batched_tokens=200 if ON_GPU else 4, **options) as engine:
        requests = [partial(engine.generate, prompt, sampling, adapter=name) for name in ("a", "b", None)]
        plain, crowded = await requests[-1](), await gather(*requests)
    assert crowded[-1].choices == plain.choices
    for folder, result in zip(folders.values(), crowded, strict=False):
        expected = merged_logprobs(base, folder, prompt + list(result.token_ids))
        assert logprob_errors(result, prompt, expected).max() < 1e-3


async def test_an_awq_checkpoint_in_half_precision_matches_transformers(tmp_path):
    folder = save_tokenizer(shutil.copytree(TESTS / "fixtures/quantized/awq-mixtral", tmp_path / "awq"))
    expected = json.loads((folder / "expected.json").read_text())
    async with open_triton(
        folder, dtype="half", num_gpu_blocks_override=None, max_num_seqs=2, gpu_memory_utilization=0.1
    ) as engine:
        result = await engine.generate(expected["token_ids"][:12], Sampling(max_tokens=1, prompt_logprobs=0))
    ours = torch.tensor([entry.logprob for entry in result.prompt_logprobs[1:]])
    torch.testing.assert_close(ours, torch.tensor(expected["logprobs"][:11]), atol=0.03, rtol=0)


@pytest.mark.parametrize("form", ["mxfp4", "fp8"])
def test_small_floats_match_transformers_and_take_the_memory_foreseen(tmp_path, form):
    plain, packed, token_ids = tmp_path / "plain", tmp_path / "packed", list(range(3, 60, 7))
    if form == "mxfp4":
        pack_mxfp4(save_gpt_oss(plain, **SMALL, num_local_experts=3, sliding_window=3), packed)
    else:
        blocks = {"quant_method": "fp8", "weight_block_size": [24, 24]}
        pack_fp8(save_tiny(plain, "llama", **SMALL, num_hidden_layers=1), packed, (24, 24), blocks)
    model = on_triton(packed, block_size=16)
    expected = expected_logprobs(plain, token_ids)[range(len(token_ids) - 1), token_ids[1:]]
    torch.testing.assert_close(score(model, token_ids, chunk=5), expected, atol=1e-3, rtol=0)
    held = sum(m.data.nbytes + (0 if m.scales is None else m.scales.nbytes) for m in matrices_in(model.decoder))
    assert held == size_up(model.decoder.config, model.options, gpu=INTERPRETER).weight_bytes


def on_triton(folder, **options):
    from creche.engine.worker.gpu.model import load_onto_gpu

    options = creche.Options(**OPTIONS | {"num_gpu_blocks_override": 16} | options)
    checkpoint = find_checkpoint(str(folder), options)
    gpu = find_gpu() if ON_GPU else INTERPRETER
    return load_onto_gpu(Assignment(checkpoint.config, tuple(map(str, checkpoint.files)), options, 16, gpu=gpu))


def launcher(folder, *, warm=True, **options):
    runner = Runner(on_triton(folder, **options))
    if warm:
        runner.warm_up()
    for cache in runner.store.layers:
        cache[:, :16] = 7
    return runner


def decode(runner, stop_token_ids=(), num_steps=4, answers=None):
    """Three rows, with all their steps queued at once. Returns each step's tokens by row."""
    answers, backlog = [] if answers is None else answers, Backlog()
    pipeline = Pipeline(runner, backlog, Masker(None, answers.append), Speculator(()), answers.append)
    recipe = Recipe(stop_token_ids=stop_token_ids, max_length=99, logprobs=0)
    openings = tuple(Opening(row, (10 + row,), recipe) for row in range(3))
    for at in range(num_steps):
        backlog.accept(
            Step(
                tuple(Row(row, at, at + 1, (2 * row + 1,) * (at == 0)) for row in range(3)),
                openings * (at == 0),
            )
        )
    while not pipeline.is_idle:
        pipeline.advance()
    return [
        {row.residency_id: (row.token_ids[0], row.logprobs[0].logprob) for row in answer.rows}
        for answer in answers
    ]


def test_tokens_are_fed_forward_before_the_host_sees_them_and_padding_touches_no_block(tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, "llama", **SMALL, num_hidden_layers=1)
    runner, fed = launcher(folder), []
    monkeypatch.setattr(
        runner, "forward", lambda rows, real=runner.forward: (fed.append(rows[0].fed), real(rows))
    )
    steps = decode(runner)
    assert fed == [False, True, True, True]
    for row in range(3):
        token_ids = [10 + row, *(step[row][0] for step in steps)]
        assert expected_logprobs(folder, token_ids[:-1]).argmax(-1).tolist() == token_ids[1:]
    touched = (torch.stack(runner.store.layers)[:, :, :16] != 7).movedim(2, 0).flatten(1).any(1)
    assert touched.nonzero().flatten().tolist() == [1, 3, 5]

    stopped = decode(runner, stop_token_ids=(steps[1][0][0],))
    assert stopped == [*steps[:2], *({1: step[1], 2: step[2]} for step in steps[2:])]


def test_drafts_between_overlapped_steps_change_no_bit(tmp_path):
    class Peeking:
        """From the third token on it is sure of the next three, and wrong about the last of them."""

        def guess(self, row):
            right = [token_id for token_id, _ in plain[row.residency_id][len(row.known) - 1 :]]
            return Guess([*right[:2], right[2] ^ 1], CERTAIN) if len(row.known) > 2 else None

    def run(drafters, num_steps):
        answers, backlog = [], Backlog()
        pipeline = Pipeline(runner, backlog, Masker(None, answers.append), Speculator(drafters), answers.append)
        openings = tuple(Opening(row, (10 + row,), Recipe(max_length=99, logprobs=0)) for row in range(2))
        for at in range(num_steps):
            blocks = [tuple(range(4 * row, 4 * row + 4)) * (at == 0) for row in range(2)]
            rows = (Row(row, at, at + 1, blocks[row], draft_room=3, draft_cost=0.01) for row in range(2))
            backlog.accept(Step(tuple(rows), openings * (at == 0)))
        while not pipeline.is_idle:
            pipeline.advance()
        results = zip(*(answer.rows for answer in answers), strict=True)
        return [[pair for r in row for pair in zip(r.token_ids, r.logprobs, strict=True)] for row in results]

    runner = launcher(save_tiny(tmp_path, "llama", **SMALL, num_hidden_layers=1), max_num_batched_tokens=8)
    plain = run((), num_steps=9)
    assert run([Peeking()], num_steps=5) == plain


@pytest.mark.parametrize("faulty", [1, 2])
def test_a_fault_that_makes_every_cuda_call_raise_is_the_first_unanswered_steps(tmp_path, monkeypatch, faulty):
    class Broken:
        """The step before the faulty one ended well, but its event is asked about only after the fault."""

        def synchronize(self):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def fence():
        real_fence = real()
        real_fence.synchronize()
        if len(answers) == faulty:
            real_fence.ended.zero_()  # a fault stops all that was launched after it
        return attrs.evolve(real_fence, event=Broken()) if len(answers) >= faulty - 1 else real_fence

    runner, answers = launcher(save_tiny(tmp_path, "llama", **SMALL, num_hidden_layers=1)), []
    real = runner._driver.fence
    monkeypatch.setattr(runner._driver, "fence", fence)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        decode(runner, answers=answers)
    assert len(answers) == faulty


def test_many_raw_logits_match_transformers_and_do_not_depend_on_their_company(tmp_path):
    folder = save_tiny(tmp_path, "llama", **SMALL, num_hidden_layers=1)
    runner = launcher(folder, warm=False, logprobs_mode="raw_logits")
    openings = [Opening(i, (10,), Recipe(max_length=9, logprobs=num_top)) for i, num_top in enumerate((2, 24))]
    rows = [
        ReadyRow(opening=o, start=0, token_ids=(10,), block_table=[i], samples=True)
        for i, o in enumerate(openings)
    ]
    few, many = runner.run(rows)
    assert runner.run(rows[:1]) == [few]
    ours = torch.tensor([logit for _, logit in many.logprobs[0].top])
    torch.testing.assert_close(ours, expected_logits(folder, [10])[0].topk(24).values, atol=1e-3, rtol=0)


def test_a_row_whose_steering_raises_fails_alone(tmp_path, monkeypatch):
    runner = launcher(save_tiny(tmp_path, "llama", **SMALL, num_hidden_layers=1))
    recipe = Recipe(max_length=9, steering=Steering(repetition_penalty=2.0))
    openings = [Opening(row, (10,), recipe) for row in range(2)]
    rows = [
        ReadyRow(opening=o, start=0, token_ids=(10,), block_table=[i], samples=True, steerer=Steerer(o))
        for i, o in enumerate(openings)
    ]
    monkeypatch.setattr(rows[0].steerer, "prepare_mask", lambda: 1 / 0)
    failed, fine = runner.run(rows)
    assert "sampling failed with ZeroDivisionError" in failed.error
    assert fine.error is None and len(fine.token_ids) == 1


@pytest.mark.skipif(not ON_GPU, reason="needs CUDA")
def test_the_swap_space_pins_no_more_than_it_holds():
    from creche.engine.worker.gpu.cuda import Cuda

    cuda, process = Cuda(), psutil.Process()
    cuda.memory()
    before = process.memory_info().rss
    space = cuda.pinned_for_good((5, 64 << 20), torch.uint8)
    assert space.is_pinned() and process.memory_info().rss - before < 1.2 * space.nbytes


@pytest.mark.skipif(not ON_GPU, reason="needs CUDA")
def test_graphs_give_the_bits_of_eager_steps_and_neither_waits_for_the_device(tmp_path):
    folder = save_tiny(tmp_path, "mixtral", torch.bfloat16)
    runners = [launcher(folder, dtype="auto", enforce_eager=eager) for eager in (False, True)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert decode(runners[0]) == decode(runners[1])
    finally:
        torch.cuda.set_sync_debug_mode("default")


async def test_steering_on_the_device_picks_the_tokens_that_a_cpu_picks(tmp_path):
    folder = save_tiny(tmp_path, "llama", **SMALL, num_hidden_layers=1)
    plain = Sampling(max_tokens=6, seed=2)
    samplings = [
        attrs.evolve(
            plain, repetition_penalty=3.0, frequency_penalty=0.5, logit_bias={5: 9.0, 8: 8.0}, top_p=0.9
        ),
        attrs.evolve(plain, structured=creche.Structured(regex="[a-c]{2}x")),
        attrs.evolve(plain, structured=creche.Structured(regex="a+"), allowed_token_ids=[5]),
    ]

    async def answer(engine, sampling):
        try:
            return (await engine.generate(PROMPTS[1], sampling)).token_ids
        except creche.CrecheError as error:
            return str(error)

    async with open_triton(folder, num_scheduler_steps=8) as engine:
        ours = await gather(*(partial(answer, engine, sampling) for sampling in samplings))
    async with creche.open_engine(folder, device="cpu", kernels="reference") as engine:
        assert ours == [await answer(engine, sampling) for sampling in samplings]
    assert "allow no next token" in ours[2]


def test_the_pool_gets_what_the_model_leaves_of_its_share(tiny_llama):
    def pool_gib(used_gib, free_gib, **options):
        options = creche.Options(**options)
        sizing = size_up(find_checkpoint(str(tiny_llama), options).config, options, gpu=Gpu("card", 9, 0, 0))
        return sizing.num_gpu_blocks(80 * GIB, used_gib * GIB, free_gib * GIB) * sizing.block_bytes / GIB

    assert pool_gib(20, 60) == pytest.approx(52, abs=0.01)
    assert pool_gib(20, 60, gpu_memory_utilization=0.5) == pytest.approx(20, abs=0.01)
    assert pool_gib(20, 10) == pytest.approx(9.75, abs=0.01)  # another program has the rest
    with pytest.raises(creche.StartupError, match=r"not enough GPU memory.*raise --gpu-memory-utilization"):
        pool_gib(75, 5)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"device": "cuda"}, "hides every GPU: use --device cpu"),
        ({"device": "cuda", "quantization": "int8"}, "cannot be combined with --quantization int8"),
    ],
)
async def test_a_gpu_that_cannot_be_had_is_refused(tiny_llama, monkeypatch, options, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(creche.StartupError, match=message):
        async with creche.open_engine(tiny_llama, **options):
            pass
