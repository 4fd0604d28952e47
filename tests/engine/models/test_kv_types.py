"""`--kv-cache-dtype`, against transformers with its keys and values rounded by torch."""

import os
import signal

import attrs
import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import creche
from creche import events
from creche.engine.control.fingerprint import Fingerprints
from creche.engine.tuning import WeightsId
from support.checkpoints import GEMMA3, GEMMA4, edit_config, edit_tensors, load, save_tiny, score
from support.paged import saturated
from support.ranks import run_split
from support.simulated import until

TOKENS = list(range(3, 250, 7))
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# By layer: those of keys, and of values. They make the largest numbers saturate, so that they matter.
SCALES = [
    (torch.tensor(0.007), torch.tensor([0.003])),
    (torch.tensor([0.3, 0.005]), torch.tensor([0.004, 7.0])),
]
KV_ONLY = {
    "quant_method": "compressed-tensors",
    "format": "dense",
    "config_groups": {},
    "kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False},
}


def expected_scores(folder, dtypes, scales=None):
    """Both lists are by layer."""

    def rounded(x, dtype, scale):
        scale = torch.as_tensor(scale).view(-1, 1, 1)
        return saturated(x / scale, dtype).float() * scale

    def attend(module, query, key, value, *rest, **keywords):
        dtype, pair = dtypes[module.layer_idx], scales[module.layer_idx] if scales else (1, 1)
        key, value = rounded(key, dtype, pair[0]), rounded(value, dtype, pair[1])
        return sdpa_attention_forward(module, query, key, value, *rest, **keywords)

    transformers.AttentionInterface.register("rounded", attend)
    transformers.AttentionMaskInterface.register("rounded", sdpa_mask)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="rounded")
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]


def assert_near(ours, expected, wrong):
    """A last bit may tip one number's rounding, so the test is that `ours` is far nearer than `wrong` is."""
    assert (ours - expected).abs().median() < (wrong - expected).abs().median() / 30


def add_scales(folder, scales, names=("k_scale", "v_scale")):
    for layer, pair in enumerate(scales):
        for name, scale in zip(names, pair, strict=False):
            edit_tensors(folder, **{f"model.layers.{layer}.self_attn.{name}": scale})


@pytest.mark.parametrize(
    "name, dtype, options",
    [
        ("fp8_e4m3", E4M3, {}),
        ("fp8_e5m2", E5M2, {"kernels": "reference"}),
        ("bfloat16", torch.bfloat16, {}),
    ],
)
def test_keys_and_values_are_rounded_to_the_type_that_is_asked_for(tiny_llama, name, dtype, options):
    plain, model = load(tiny_llama), load(tiny_llama, kv_cache_dtype=name, **options)
    expected = expected_scores(tiny_llama, [dtype] * 2)
    assert_near(score(model, TOKENS, chunk=10), expected, score(plain, TOKENS))
    assert f"KV {str(dtype).removeprefix('torch.')}, " in model.summary


@pytest.mark.parametrize(
    "names, impl",
    [
        (("k_scale", "v_scale"), "transformers"),
        (("k_proj.k_scale", "v_proj.v_scale"), "vllm"),
        (("k_proj.output_scale", "v_proj.output_scale"), "vllm"),
        (("kv_scale",), "vllm"),
    ],
)
def test_a_checkpoints_scales_are_used_for_8_bits_and_are_harmless_otherwise(tmp_path, names, impl):
    folder = save_tiny(tmp_path, "llama")
    scales = SCALES if len(names) == 2 else [(keys, keys) for keys, _ in SCALES]
    expected, plain = expected_scores(folder, [E4M3] * 2, scales), score(load(folder, model_impl=impl), TOKENS)
    unscaled = score(load(folder, kv_cache_dtype="fp8"), TOKENS)
    add_scales(folder, scales, names)
    edit_config(folder, quantization_config=KV_ONLY)
    assert_near(score(load(folder, kv_cache_dtype="fp8", model_impl=impl), TOKENS), expected, unscaled)
    assert torch.equal(score(load(folder, model_impl=impl), TOKENS), plain)


def test_ranks_take_their_own_heads_scales_and_a_layer_that_shares_kv_takes_its_owners(tmp_path):
    folder, scales = save_tiny(tmp_path, "gemma4_text", **GEMMA4), [(k / 2, v / 2) for k, v in SCALES]
    expected = expected_scores(folder, [E4M3] * 4, scales * 2)
    unscaled = score(load(folder, kv_cache_dtype="fp8"), TOKENS)
    add_scales(folder, scales)
    assert_near(
        run_split(folder, 3, lambda model: score(model, TOKENS), kv_cache_dtype="fp8"), expected, unscaled
    )


@pytest.mark.parametrize("skipped", [["sliding_window"], [0, 2]])
def test_a_skipped_layer_keeps_the_models_type_and_takes_no_scales(tmp_path, skipped):
    folder = save_tiny(tmp_path, "gemma3_text", **GEMMA3)
    expected = expected_scores(folder, [torch.float32, E4M3, torch.float32], [(1, 1), SCALES[1], (1, 1)])
    add_scales(folder, SCALES)
    model = load(folder, kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=skipped)
    assert_near(score(model, TOKENS), expected, score(load(folder, kv_cache_dtype="fp8"), TOKENS))
    assert "KV float32 and float8_e4m3fn, " in model.summary


@pytest.mark.parametrize(
    "scale, skipped, words",
    [
        (torch.tensor(0.0), [], "k_scale holds a scale that is not a positive number"),
        (torch.ones(5), [], "not one scale or one for each of 2 KV heads"),
        (torch.tensor(1.0), [2], "has 2, but the model's layers are 0 to 1"),
        (torch.tensor(1.0), ["global"], "each a layer's number or sliding_window"),
    ],
)
def test_a_bad_scale_or_layer_is_refused(tmp_path, scale, skipped, words):
    add_scales(save_tiny(tmp_path, "llama"), [(scale,)])
    with pytest.raises(creche.StartupError, match=words):
        load(tmp_path, kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=skipped)


def test_the_type_and_the_skipped_layers_are_in_the_fingerprint():
    fp8 = creche.Options(kv_cache_dtype="fp8")
    every = creche.Options(), fp8, attrs.evolve(fp8, kv_cache_dtype_skip_layers=[0])
    assert len({Fingerprints("", options, list)(WeightsId("m", "abc"), None) for options in every}) == 3


@pytest.mark.model
@pytest.mark.restarts
@pytest.mark.usefixtures("preloaded")
async def test_8_bits_give_the_same_answer_through_a_cache_hit_a_swap_and_a_warm_restart(tiny_llama):
    sampling, seen = creche.Sampling(max_tokens=400, seed=1, ignore_eos=True, logprobs=1), []
    options = {"kv_cache_dtype": "fp8", "preemption_mode": "swap", "swap_space": 0.01, "max_num_seqs": 1}
    async with creche.open_engine(tiny_llama, **options) as engine:
        expected = await engine.generate(TOKENS, sampling)
        with engine.observe(seen.append):
            async with engine.stream(TOKENS, sampling) as stream:
                logprobs = list((await anext(stream)).logprobs)
                await engine.pause("keep")
                os.kill(engine.status().workers[0].pid, signal.SIGKILL)
                await until(lambda: engine.status().workers[0].restarts)
                async with engine.stream([1], creche.Sampling(max_tokens=1), priority=-1) as urgent:
                    engine.resume()
                    await urgent.result()
                logprobs += [logprob async for delta in stream for logprob in delta.logprobs]
    assert tuple(logprobs) == expected.logprobs
    assert any(isinstance(event, events.Admitted) and event.num_cached_tokens for event in seen)
    assert any(isinstance(event, events.Preempted) and event.swapped for event in seen)
    assert any(isinstance(event, events.DeviceFailed) and event.kept_kv for event in seen)
