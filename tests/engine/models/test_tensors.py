"""Tensors that are tied, fused, renamed or left over mean what they mean to transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import creche
from creche.engine.machine.sizing import size_up
from creche.engine.models.checkpoints.weights import DummyWeights
from support.checkpoints import (
    assert_scores_like,
    edit_config,
    edit_tensors,
    fuse_experts,
    load,
    pack_awq,
    save_tiny,
    score,
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
TOKENS = list(range(30))
on_both_paths = pytest.mark.parametrize("model_impl", ["vllm", "transformers"])


@pytest.fixture
def tied(tmp_path):
    return save_tiny(tmp_path, "llama", torch.bfloat16, tie_word_embeddings=True)


def tensor(folder, name):
    return load_file(folder / "model.safetensors")[name]


@on_both_paths
def test_a_head_that_differs_from_the_embedding_is_not_tied_to_it(tied, model_impl):
    edit_tensors(tied, **{HEAD: tensor(tied, EMBEDDING).flip(0)})
    assert_scores_like(load(tied, model_impl=model_impl, dtype="float32"), tied)


def test_a_copy_of_the_embedding_takes_no_memory_but_a_head_with_another_last_weight_does(tied):
    def sized():
        decoder = load(tied).decoder
        return decoder.lm_head is decoder.embedding, size_up(decoder.config, creche.Options()).num_weights

    _, alone = sized()
    edit_tensors(tied, **{HEAD: (head := tensor(tied, EMBEDDING).clone())})
    assert sized() == (True, alone)
    head[-1, -1] += 1
    edit_tensors(tied, **{HEAD: head})
    assert sized() == (False, alone + head.numel())


@on_both_paths
def test_a_tied_pair_may_be_saved_under_the_heads_name(tied, model_impl):
    edit_tensors(tied, **{HEAD: tensor(tied, EMBEDDING), EMBEDDING: None})
    assert_scores_like(load(tied, model_impl=model_impl, dtype="float32"), tied)
    with pytest.raises(creche.StartupError, match=f"no tensor {EMBEDDING}"):
        load(tied, model_impl=model_impl, hf_overrides={"tie_word_embeddings": False})


@pytest.mark.parametrize("head", ["plain", "packed", "int8"])
def test_a_quantized_model_uses_its_own_head_though_the_config_ties_it(tmp_path, head):
    folder = save_tiny(tmp_path, "llama", hidden_size=96, intermediate_size=64, vocab_size=264)
    if head == "packed":  # `pack_awq` goes by names
        edit_tensors(folder, **{"head_proj.weight": tensor(folder, HEAD), HEAD: None})
    if head != "int8":
        pack_awq(folder, group_size=32)
    for part in ("qweight", "qzeros", "scales") * (head == "packed"):
        edit_tensors(
            folder, **{f"lm_head.{part}": tensor(folder, f"head_proj.{part}"), f"head_proj.{part}": None}
        )
    quantization = "int8" if head == "int8" else "awq"
    expected = score(load(folder, quantization=quantization), TOKENS)
    edit_config(folder, tie_word_embeddings=True)
    assert score(load(folder, quantization=quantization), TOKENS).equal(expected)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_fused_experts_give_the_same_bits_as_separate_ones(tmp_path, family):
    folder = save_tiny(tmp_path, family, **EXPERTS)
    separate = [score(load(folder, quantization=bits), TOKENS).tolist() for bits in (None, "int8")]
    fuse_experts(folder)
    assert [score(load(folder, quantization=bits), TOKENS).tolist() for bits in (None, "int8")] == separate
    assert_scores_like(load(folder, model_impl="vllm"), folder)

    name = "model.layers.1.mlp.experts.down_proj"
    down = tensor(folder, name)
    for damaged, message in (down.repeat(2, 1, 1), "extra tensor .*down_proj.3"), (down.mT, "has shape"):
        edit_tensors(folder, **{name: damaged})
        with pytest.raises(creche.StartupError, match=message):
            load(folder)


def test_a_tied_model_that_was_saved_without_its_head_loads(tied):
    for name, weight in load_file(tied / "model.safetensors").items():
        edit_tensors(tied, **{name: None, name.removeprefix("model."): weight})
    assert_scores_like(load(tied, dtype="float32"), tied)
    with pytest.raises(creche.StartupError, match="cannot generate text"):
        load(tied, hf_overrides={"tie_word_embeddings": False})


@on_both_paths
def test_what_generation_never_uses_is_skipped_but_a_classifier_is_refused(tiny_llama, tmp_path, model_impl):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    unused = "v_head.summary.weight", "mtp.fc.weight", "model.layers.0.self_attn.k_scale"
    edit_tensors(folder, **dict.fromkeys(unused, torch.ones(1)))
    model = load(folder, model_impl=model_impl, hf_overrides={"num_hidden_layers": 1})
    assert_scores_like(model, folder, num_hidden_layers=1)
    edit_tensors(folder, **{"score.weight": torch.ones(2, 72)})
    with pytest.raises(creche.StartupError, match="scores text and does not generate it"):
        load(folder, model_impl=model_impl)


def test_a_part_of_a_dummy_tensor_is_made_alone_and_is_what_the_whole_has_there():
    weights, rows, columns = DummyWeights(()), range(900, 1100), range(5, 1000)
    part = weights.read_part("table.weight", (1200, 1001), rows, columns)
    assert torch.equal(part, weights.read("table.weight", 1200, 1001)[900:1100, 5:1000])
    assert weights.read_part("table.weight", (2**30, 2**20), rows, columns).shape == part.shape
