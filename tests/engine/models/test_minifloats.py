"""FP8 checkpoints, and gpt-oss with its MXFP4 experts, against transformers on the same weights in fp32."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import creche
from creche.engine.machine.sizing import size_up
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.kernels.cpu.packing import Format
from support.adapters import ATTENTION, merged_logprobs, read, save_adapter
from support.checkpoints import (
    assert_scores_like,
    edit_config,
    edit_tensors,
    expected_logprobs,
    load,
    save_tiny,
    score,
)
from support.minifloats import compressed, pack_fp8, pack_mxfp4, save_gpt_oss
from support.ranks import matrices_in, run_split

TOKENS = list(range(3, 263, 5))
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCKS = FP8 | {"fmt": "e4m3", "weight_block_size": [128, 128]}
WIDE = {"hidden_size": 136, "intermediate_size": 300, "head_dim": 32, "initializer_range": 0.1}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
SMALL_BLOCKS = (16, 32), FP8 | {"weight_block_size": [16, 32]}, "weight_scale_inv"
DOWN = "model.layers.0.mlp.down_proj"
# Each with its family, its settings, and the arguments of `pack_fp8`.
CHECKPOINTS = {
    "tensors, with scales for inputs": (
        "llama",
        {"attention_bias": True, "mlp_bias": True},
        (
            (None, None),
            FP8 | {"activation_scheme": "static", "ignored_layers": ["lm_head"]},
            "weight_scale",
            (),
        ),
    ),
    "blocks that are cut short": ("qwen3", WIDE, ((128, 128), BLOCKS, "weight_scale_inv")),
    "experts in blocks": ("qwen3_moe", EXPERTS, SMALL_BLOCKS),
    "fused projections in blocks": ("phi3", {}, SMALL_BLOCKS),
    "ignored modules": (
        "llama",
        {},
        (
            (None, None),
            FP8 | {"ignored_layers": [DOWN], "modules_to_not_convert": ["model.layers.*.self_attn.k_proj"]},
            *("weight_scale_inv", (), (DOWN, "k_proj")),
        ),
    ),
    "compressed tensors": ("mixtral", {}, ((None, None), compressed(strategy="tensor"), "weight_scale", (1,))),
    "compressed channels": ("qwen2", {"intermediate_size": 101}, ((1, None), compressed(strategy="channel"))),
    "compressed blocks, of the MLPs alone": (
        "llama",
        {},
        (
            (16, 32),
            compressed([r"re:.*\.mlp\."], strategy="block", block_structure=[16, 32]),
            *("weight_scale", None, ("q_proj", "k_proj", "v_proj", "o_proj")),
        ),
    ),
}


def save_fp8(folder, name):
    family, settings, packing = CHECKPOINTS[name]
    plain = save_tiny(folder / "plain", family, num_hidden_layers=1, **settings)
    return plain, pack_fp8(plain, folder / "packed", *packing)


def save_either(folder, name):
    if name in CHECKPOINTS:
        return save_fp8(folder, name)
    return (plain := save_gpt_oss(folder / "plain")), pack_mxfp4(plain, folder / "packed")


def assert_matches_on_any_ranks_and_is_foreseen(folder, plain, num_ranks=2, **options):
    def compute(model):
        config, rank = (
            find_checkpoint(str(folder), model.options).config,
            model.group.rank if model.group else 0,
        )
        held = sum(matrix.data.nbytes for matrix in matrices_in(model.decoder))
        scores = score(model, TOKENS, chunk=17)
        assert held == size_up(config, model.options, rank=rank).weight_bytes
        return scores

    expected = expected_logprobs(plain, TOKENS)[range(len(TOKENS) - 1), TOKENS[1:]]
    split = run_split(folder, num_ranks, compute, **options)
    for ours in compute(load(folder, **options)), compute(load(folder, kernels="reference", **options)), split:
        torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def formats_in(part):
    return {matrix.format for matrix in matrices_in(part)}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_an_fp8_checkpoint_stays_in_8_bits_and_matches_transformers(tmp_path, name):
    plain, packed = save_fp8(tmp_path, name)
    assert Format.FP8 in formats_in(load(packed, quantization="fp8").decoder.layers)
    assert_matches_on_any_ranks_and_is_foreseen(packed, plain)


@pytest.mark.parametrize(
    "flag, block", [("fp8", (None, None)), ("fp8_per_channel", (1, None)), ("fp8_per_block", (128, 128))]
)
def test_the_flag_rounds_the_layers_of_a_plain_checkpoint_as_it_loads(tmp_path, flag, block):
    original = save_tiny(tmp_path / "original", "qwen3_moe", num_hidden_layers=1, **WIDE | EXPERTS)
    plain = shutil.copytree(original, tmp_path / "plain")
    pack_fp8(plain, tmp_path / "unused", block, FP8)
    assert_matches_on_any_ranks_and_is_foreseen(original, plain, quantization=flag)


def test_fused_experts_in_fp8_and_scales_that_are_exponents_are_read(tmp_path):
    _, packed = save_fp8(tmp_path, "experts in blocks")
    tensors = load_file(packed / "model.safetensors")
    powers = {name: t.log2().ceil().exp2() for name, t in tensors.items() if name.endswith("_inv")}
    edit_tensors(packed, **powers)
    expected = score(load(packed), TOKENS)

    tensors |= {name: scales.to(torch.float8_e8m0fnu) for name, scales in powers.items()}
    experts = "model.layers.0.mlp.experts"
    for suffix, ending in ("weight", ""), ("weight_scale_inv", "_scale_inv"):
        for fused, parts in ("gate_up", ("gate", "up")), ("down", ("down",)):
            own = [[tensors.pop(f"{experts}.{n}.{part}_proj.{suffix}") for part in parts] for n in range(3)]
            tensors[f"{experts}.{fused}_proj{ending}"] = torch.stack([torch.cat(pair) for pair in own])
    edit_tensors(packed, **dict.fromkeys(load_file(packed / "model.safetensors")) | tensors)
    assert score(load(packed), TOKENS).equal(expected)


@pytest.mark.parametrize(
    "settings, tensors, options, message",
    [
        ({"fmt": "e5m2"}, {}, {}, "FP8 in the 'e5m2' format is not supported"),
        ({"weight_block_size": [128]}, {}, {}, "weight_block_size"),
        (compressed(symmetric=False), {}, {}, "FP8 with zero points"),
        ({}, {}, {"quantization": "int8"}, "is int8, but the checkpoint is fp8"),
        ({}, {}, {"model_impl": "transformers"}, "fp8 weights run only on creche's decoder"),
        ({}, {"weight_scale": None}, {}, f"no tensor {DOWN}.weight_scale"),
        ({}, {"weight_scale": torch.ones(7, 3)}, {}, r"shape \(7, 3\), which fits no blocks"),
        ({}, {"weight": torch.full((72, 100), torch.nan).to(torch.float8_e4m3fn)}, {}, "holds NaN"),
        ({}, {"weight": torch.ones(72, 100).to(torch.float8_e5m2)}, {}, "is F8_E5M2"),
    ],
)
def test_an_fp8_checkpoint_that_cannot_run_is_told_why(tmp_path, settings, tensors, options, message):
    _, packed = save_fp8(tmp_path, "tensors, with scales for inputs")
    edit_config(packed, quantization_config=FP8 | settings)
    edit_tensors(packed, **{f"{DOWN}.{name}": tensor for name, tensor in tensors.items()})
    with pytest.raises(creche.StartupError, match=message):
        load(packed, **options)


def test_gpt_oss_matches_transformers_in_floats_and_with_experts_that_stay_in_4_bits(tmp_path):
    plain, packed = save_either(tmp_path, "gpt-oss")
    assert formats_in(load(packed, quantization="mxfp4").decoder.layers[0].feed_forward.experts) == {
        Format.MXFP4
    }
    assert_matches_on_any_ranks_and_is_foreseen(plain, plain)
    assert_matches_on_any_ranks_and_is_foreseen(packed, plain, num_ranks=5)  # which cut its groups


@pytest.mark.parametrize(
    "changes",
    [
        dict.fromkeys(("rope_scaling", "rope_theta", "layer_types", "swiglu_limit", "attention_bias")),
        {"swiglu_alpha": 1.0, "layer_types": ["full_attention", "sliding_attention"], "hidden_act": "gelu"},
    ],
)
def test_gpt_oss_takes_from_its_config_what_transformers_does(tmp_path, changes):
    edit_config(folder := save_gpt_oss(tmp_path), **changes)
    assert_scores_like(load(folder, model_impl="vllm"), folder)


@pytest.mark.parametrize("kind", ["fused projections in blocks", "gpt-oss"])
def test_an_adapter_adds_to_them_on_two_ranks(tmp_path, kind):
    plain, packed = save_either(tmp_path, kind)
    adapter = save_adapter(
        plain, tmp_path / "adapter", target_modules=ATTENTION if kind == "gpt-oss" else "all-linear"
    )
    compute = partial(score, token_ids=TOKENS, adapter=read(packed, adapter))
    expected = merged_logprobs(plain, adapter, TOKENS)[range(len(TOKENS) - 1), TOKENS[1:]]
    torch.testing.assert_close(run_split(packed, 2, compute, enable_lora=True), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["blocks that are cut short", "gpt-oss"])
def test_made_up_weights_are_packed_as_real_ones_are(tmp_path, kind):
    model = load(save_either(tmp_path, kind)[1], load_format="dummy")
    assert (Format.MXFP4 if kind == "gpt-oss" else Format.FP8) in formats_in(model.decoder)
    held = sum(matrix.data.nbytes for matrix in matrices_in(model.decoder))
    assert held == size_up(model.decoder.config, model.options).weight_bytes
    assert score(model, TOKENS).isfinite().all()
