"""A model with an adapter gives what PEFT's merged model gives, and the same bits in any company."""

import os
import signal
from functools import partial
from pathlib import Path

import attrs
import pytest
import torch
from transformers import AutoModel

import creche
from creche import Sampling
from creche.engine.machine.sizing import size_up
from creche.engine.models.adapters import pieces
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.worker.adapters import AdapterStore
from creche.engine.worker.runner import Runner
from support.adapters import ATTENTION, merged, merged_logprobs, read, save_adapter
from support.checkpoints import GEMMA4, LARGE_GEMMA4, fill, load, logprob_errors, save_tiny, score
from support.pooling import save_tiny_pooler, vectors
from support.ranks import matrices_in, run_split
from support.simulated import gather, until

QUANTIZED = Path(__file__).parents[3] / "fixtures/quantized"
TOKEN_IDS = list(range(3, 120, 5))
ON = {"enable_lora": True, "num_gpu_blocks_override": 16}
near = partial(torch.testing.assert_close, atol=1e-3, rtol=0)


def expected(base, folder):
    return merged_logprobs(base, folder, TOKEN_IDS)[range(len(TOKEN_IDS) - 1), TOKEN_IDS[1:]]


def scored(base, folder, num_ranks=1, **options):
    compute = partial(score, token_ids=TOKEN_IDS, chunk=17, adapter=read(base, folder))
    return run_split(base, num_ranks, compute, enable_lora=True, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": None},
        {"target_modules": ["k_proj", "up_proj"], "use_rslora": True, "dtype": torch.bfloat16},
        {"target_modules": r".*\.1\.mlp\.(gate|down)_proj", "dtype": torch.float64},
        {"target_modules": ["o_proj", "model.layers.1.mlp.up_proj"], "layers_to_transform": [0]},
        {"exclude_modules": ["0.self_attn.v_proj"], "dtype": torch.float16},
        {
            "rank_pattern": {"^model.layers.0.mlp.*": 1, "up_proj": 16},
            "alpha_pattern": {"[qk]_proj": 3},
        },
    ],
)
def test_what_peft_saves_gives_the_merged_models_logprobs(tiny_llama, tmp_path, monkeypatch, settings):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2000)
    folder = save_adapter(tiny_llama, tmp_path, **settings)
    wanted = expected(tiny_llama, folder)
    near(scored(tiny_llama, folder), wanted)
    assert (score(load(tiny_llama), TOKEN_IDS) - wanted).abs().max() > 0.1


@pytest.mark.parametrize(
    "family, targets",
    [
        ("qwen2", "all-linear"),
        ("qwen3", "all-linear"),
        ("mixtral", ATTENTION),
        ("phi3", "all-linear"),
        ("gemma3_text", "all-linear"),
    ],
)
def test_each_family_takes_adapters_whole_split_and_on_the_reference(tmp_path, family, targets):
    base = save_tiny(tmp_path / "base", family)
    folder = save_adapter(base, tmp_path / "adapter", target_modules=targets)
    wanted = expected(base, folder)
    for options in {}, {"num_ranks": 3}, {"kernels": "reference"}:
        near(scored(base, folder, **options), wanted)


@pytest.mark.parametrize("settings", [GEMMA4, LARGE_GEMMA4])
def test_layers_of_different_shapes_take_adapters(tmp_path, settings):
    base = save_tiny(tmp_path / "base", "gemma4_text", **settings)
    folder = save_adapter(base, tmp_path / "adapter", target_modules=[*ATTENTION, "up_proj", "down_proj"])
    near(scored(base, folder, num_ranks=2), expected(base, folder))


@pytest.mark.parametrize("name", ["awq-qwen2", "gptq-act-order-llama"])
def test_a_quantized_checkpoint_takes_adapters_whole_and_split(tmp_path, name):
    base = QUANTIZED / name
    wanted = scored(base, save_adapter(base, tmp_path), kernels="reference", dtype="float32")
    for num_ranks in 1, 2:
        near(scored(base, tmp_path, num_ranks, dtype="float32"), wanted)
    assert (score(load(base), TOKEN_IDS) - wanted).abs().max() > 0.1


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_weights_that_are_quantized_as_they_load_take_adapters(tiny_llama, tmp_path, quantization):
    ours = scored(tiny_llama, save_adapter(tiny_llama, tmp_path), quantization=quantization)
    wanted = scored(tiny_llama, tmp_path, quantization=quantization, kernels="reference")
    plain = score(load(tiny_llama, quantization=quantization), TOKEN_IDS)
    assert (ours - wanted).abs().mean() < (plain - wanted).abs().mean() / 10


@pytest.mark.parametrize("method", ["LAST", "MEAN"])
def test_a_pooling_decoder_takes_an_adapter_that_was_trained_without_a_head(tmp_path, method):
    base, options = tmp_path / "base", {"convert": "embed", "pooler_config": {"pooling_type": method}}
    save_tiny_pooler(base, "qwen3")
    folder = save_adapter(base, tmp_path / "adapter", kind=AutoModel)
    states = merged(base, folder, AutoModel)(torch.tensor([TOKEN_IDS])).last_hidden_state[0]
    runner = Runner(load(base, **ON, **options))
    (ours,) = vectors(runner, [TOKEN_IDS], adapter_slot=fill(runner, 2, read(base, folder, **options)))
    near(ours, states[-1] if method == "LAST" else states.mean(0))


def test_the_slots_take_the_memory_that_was_foreseen(tiny_llama):
    model = load(tiny_llama, 1, tensor_parallel_size=2, max_loras=3, max_lora_rank=5, dtype="bfloat16", **ON)
    store = AdapterStore(model.decoder, model.adapter_spec, model.options)
    held = sum(m.low_rank.a.nbytes + m.low_rank.b.nbytes for m in matrices_in(store.decoder) if m.low_rank)
    config = find_checkpoint(str(tiny_llama), model.options).config
    assert held == size_up(config, model.options, rank=1).adapter_bytes
    plain = creche.Options(max_num_seqs=65536)
    roomy, tight = (
        size_up(config, o).num_blocks(2**31) for o in (plain, attrs.evolve(plain, enable_lora=True))
    )
    assert tight < roomy


@pytest.mark.model
@pytest.mark.restarts
@pytest.mark.usefixtures("preloaded")
async def test_an_adapter_that_is_served_as_the_model_outlives_its_files_on_every_rank(tiny_llama, tmp_path):
    async def kill():
        await until(lambda: any(request.num_output_tokens for request in engine.status().requests))
        os.kill(engine.status().workers[1].pid, signal.SIGKILL)

    folder = save_adapter(tiny_llama, tmp_path / "adapter", r=20)
    sampling = Sampling(max_tokens=400, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    async with creche.open_engine(folder, tensor_parallel_size=2) as engine:
        moved = folder.rename(tmp_path / "moved")
        first = await engine.generate(TOKEN_IDS, sampling)
        again, _ = await gather(partial(engine.generate, TOKEN_IDS, sampling), kill)
        assert engine.status().workers[0].restarts == 1
    assert again.choices == first.choices
    wanted = merged_logprobs(tiny_llama, moved, TOKEN_IDS + list(first.token_ids))
    assert logprob_errors(first, TOKEN_IDS, wanted).max() < 1e-3
