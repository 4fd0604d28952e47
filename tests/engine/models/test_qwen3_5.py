"""Qwen3.5, as tiny random checkpoints, against transformers' own answers."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

import creche
from creche.engine.machine.sizing import size_up
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.models.checkpoints.weights import Weights
from creche.engine.models.native.layout import Projection
from creche.engine.models.quantization.reading import read_quantized
from creche.engine.models.recognition import read_model_config
from support.adapters import edit_adapter, merged_logprobs, read, save_adapter
from support.checkpoints import (
    assert_scores_like,
    edit_config,
    edit_tensors,
    expected_logprobs,
    fuse_experts,
    load,
    pack_awq,
    score,
)
from support.minifloats import pack_fp8
from support.qwen3_5 import DENSE, MOE, SETTINGS, save_qwen3_5, save_qwen3_5_with_tower
from support.ranks import matrices_in, run_split

TOKENS = torch.randint(256, (100,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module", params=[DENSE, MOE])
def folder(request, tmp_path_factory):
    return save_qwen3_5(tmp_path_factory.mktemp("qwen"), request.param)


def picked(logprobs, token_ids=TOKENS):
    return logprobs[range(len(token_ids) - 1), token_ids[1:]]


def assert_near(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


def test_it_matches_transformers_and_no_bit_depends_on_its_chunks_or_blocks(folder):
    expected, whole = picked(expected_logprobs(folder, TOKENS)), score(model := load(folder), TOKENS)
    assert_near(whole, expected)
    assert_near(score(load(folder, kernels="reference"), TOKENS[:40], chunk=25), expected[:39])
    assert score(model, TOKENS[:40], chunk=1).equal(whole[:39])
    assert score(load(folder, block_size=48), TOKENS, chunk=37).equal(whole)


@pytest.mark.parametrize("size", [2, 5])
def test_it_scores_alike_however_it_is_split(folder, size):
    ours = run_split(folder, size, lambda model: score(model, TOKENS[:70], chunk=30))
    assert_near(ours, score(load(folder), TOKENS[:70]))


@pytest.mark.parametrize("model_type", [DENSE, MOE])
def test_a_checkpoint_as_published_serves_its_text_model(tmp_path, model_type):
    names = load_file(save_qwen3_5_with_tower(tmp_path, model_type) / "model.safetensors")
    assert {"model.language_model.layers.0.linear_attn.A_log", "model.visual.pos_embed.weight"} <= names.keys()
    assert_scores_like(load(tmp_path, model_impl="vllm"), tmp_path, kind=AutoModelForImageTextToText)


def test_experts_may_be_saved_one_by_one_or_fused(tmp_path):
    apart = score(load(save_qwen3_5(tmp_path, MOE)), TOKENS)
    assert "model.layers.0.mlp.experts.4.up_proj.weight" in load_file(tmp_path / "model.safetensors")
    assert score(load(fuse_experts(tmp_path)), TOKENS).equal(apart)


@pytest.mark.parametrize(
    "settings, changes",
    [
        (
            {"layer_types": None, "full_attention_interval": 2},
            {"layer_types": None, "full_attention_interval": 2},
        ),
        ({"attention_bias": True, "linear_conv_kernel_dim": 2, "linear_num_key_heads": 6}, {}),
        ({}, {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}, "partial_rotary_factor": None}),
    ],
)
def test_a_config_means_what_it_means_to_transformers(tmp_path, settings, changes):
    edit_config(save_qwen3_5(tmp_path, **settings), **changes)
    assert_scores_like(load(tmp_path, model_impl="vllm"), tmp_path)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"layer_types": ["linear_attention"]}, "layer_types needs an entry for each layer"),
        ({"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ({"linear_num_key_heads": 4}, "KV heads must divide heads"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
    ],
)
def test_a_config_that_it_cannot_follow_is_refused(tmp_path, changes, message):
    config = AutoConfig.for_model(DENSE, **SETTINGS[DENSE]).to_dict() | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(creche.StartupError, match=message):
        read_model_config(tmp_path, options=creche.Options(model_impl="vllm"))


def test_a_4_bit_checkpoint_keeps_its_heads_gates_as_floats_on_any_number_of_ranks(tmp_path):
    packed, plain = (save_qwen3_5(tmp_path / name, intermediate_size=96) for name in ("packed", "plain"))
    pack_awq(packed, 8)
    config, weights = read_model_config(packed), Weights([str(packed / "model.safetensors")])
    for name, tensor in load_file(plain / "model.safetensors").items():
        if not weights.has(name):
            part = Projection(name.removesuffix(".weight"), *tensor.shape)
            edit_tensors(plain, **{name: read_quantized(weights, config.quant_format, part).widen()})
    mixer = load(packed).decoder.layers[0].mixer
    assert [m.group_size for m in (mixer.qkv, mixer.output_gate, mixer.output, mixer.head_gates)] == [
        8,
        8,
        8,
        0,
    ]
    for size in 1, 2:
        ours = run_split(packed, size, lambda model: score(model, TOKENS), dtype="float32")
        assert_near(ours, picked(expected_logprobs(plain, TOKENS)))


def test_an_fp8_checkpoint_as_published_matches_transformers_and_its_memory_is_foreseen(tmp_path):
    plain, left = (
        save_qwen3_5_with_tower(tmp_path / "plain", MOE),
        ("in_proj_a", "in_proj_b", "shared_expert_gate"),
    )
    modules = [name.removesuffix(".weight") for name in load_file(plain / "model.safetensors")]
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
    settings["modules_to_not_convert"] = [module for module in modules if module.endswith(left)]
    model = load(
        packed := pack_fp8(plain, tmp_path / "packed", (16, 32), settings, "weight_scale_inv", leave=left)
    )
    assert_scores_like(model, plain, kind=AutoModelForImageTextToText)
    planned = size_up(find_checkpoint(str(packed), model.options).config, model.options)
    assert planned.weight_bytes == sum(matrix.data.nbytes for matrix in matrices_in(model.decoder))


def test_an_adapter_on_every_projection_matches_peft_on_one_rank_and_two(folder, tmp_path):
    targets = r".*(self_attn|linear_attn|mlp|shared_expert)\.(\w+_proj|in_proj_\w+)"
    tuned, token_ids = save_adapter(folder, tmp_path, target_modules=targets), TOKENS[:40]
    expected, adapter = picked(merged_logprobs(folder, tuned, token_ids), token_ids), read(folder, tuned)
    for size in 1, 2:
        ours = run_split(folder, size, lambda model: score(model, token_ids, adapter=adapter), enable_lora=True)
        assert_near(ours, expected)


@pytest.mark.parametrize(
    "module, feature",
    [
        ("linear_attn.conv1d", "a DeltaNet's convolution"),
        ("mlp.shared_expert_gate", "the shared expert's gate"),
    ],
)
def test_an_adapter_on_another_part_is_refused_by_name(folder, tmp_path, module, feature):
    tuned = save_adapter(folder, tmp_path, target_modules=["out_proj"])
    edit_adapter(
        tuned, lambda old: {name.replace("linear_attn.out_proj", module): t for name, t in old.items()}
    )
    with pytest.raises(creche.InvalidRequestError, match=f"does not run adapters on {feature}"):
        read(folder, tuned)


@pytest.mark.parametrize("options", [{}, {"quantization": "int4", "load_format": "dummy"}])
@pytest.mark.parametrize("size, rank", [(1, 0), (3, 2)])
def test_the_planned_weights_are_exactly_what_a_rank_holds(folder, options, size, rank):
    part = load(folder, rank, tensor_parallel_size=size, **options)
    planned = size_up(find_checkpoint(str(folder), part.options).config, part.options, rank=rank)
    assert planned.weight_bytes == sum(matrix.data.nbytes for matrix in matrices_in(part.decoder))


def test_the_weights_that_a_token_passes_through_are_counted(folder):
    tensors = load_file(folder / "model.safetensors")
    taken = [name for name in tensors if "proj" in name and not any(f"experts.{n}." in name for n in (2, 3, 4))]
    assert read_model_config(folder).num_layer_weights == sum(tensors[name].numel() for name in taken)
