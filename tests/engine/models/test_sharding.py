"""The arithmetic of a split model, with threads for ranks. test_ranks.py has real ones."""

import json
import re
from pathlib import Path

import attrs
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import creche
from creche.engine.machine.sizing import size_up
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.models.config import ModelConfig, QuantFormat, Rope
from creche.engine.models.native.sharding import shards_of
from creche.engine.worker.runner import Runner
from creche.kernels.cpu.library import usable_libraries
from creche.kernels.cpu.packing import Format
from support import MODEL
from support.checkpoints import (
    GEMMA3,
    GEMMA4,
    LARGE_GEMMA4,
    PHI,
    SMOLLM,
    edit_tensors,
    fuse_experts,
    load,
    pack_awq,
    save_tiny,
    score,
)
from support.pooling import save_tiny_pooler, vectors
from support.ranks import matrices_in, run_split

FIXTURES = Path(__file__).parents[2] / "fixtures/quantized"
SMOL = ModelConfig(49152, 576, 1536, 30, 9, 3, 64, 8192, 1e-5, True, Rope())


def score_split(folder, token_ids, size, **options):
    return run_split(folder, size, lambda model: score(model, token_ids, chunk=17), **options)


@given(st.integers(1, 8), st.integers(1, 8), st.integers(64, 3000), st.sampled_from([32, 128]), st.data())
def test_the_parts_tile_the_model_and_each_query_has_its_kv_head(num_kv_heads, group, inner, unit, data):
    heads = {"num_heads": num_kv_heads * group, "num_kv_heads": num_kv_heads}
    config = attrs.evolve(SMOL, intermediate_size=inner, quant_format=QuantFormat("awq", unit), **heads)
    shards = shards_of(config, data.draw(st.integers(1, config.num_heads)))
    for name, total in ("heads", config.num_heads), ("inner", inner), ("vocabulary", config.vocab_size):
        parts = [getattr(shard, name) for shard in shards]
        assert all(parts) and [x for part in parts for x in part] == list(range(total))
    for shard in shards:
        per_kv_head, rest = divmod(len(shard.heads), len(shard.kv_heads))
        served = [kv for kv in shard.kv_heads for _ in range(per_kv_head)]
        assert not rest and served == [head // group for head in shard.heads]
        assert shard.inner.start % unit == 0 or inner // unit < len(shards)


def test_nine_heads_split_four_ways_and_no_more_than_nine():
    parts = [(len(shard.heads), list(shard.kv_heads)) for shard in shards_of(SMOL, 4)]
    assert parts == [(2, [0]), (1, [0]), (3, [1]), (3, [2])]
    with pytest.raises(creche.StartupError, match="at most 9 ways"):
        shards_of(SMOL, 10)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", sorted(path.parent.name for path in FIXTURES.glob("*/expected.json")))
def test_a_split_4_bit_checkpoint_matches_the_model_that_was_packed(name, size):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    ours = score_split(FIXTURES / name, expected["token_ids"], size, dtype="float32")
    torch.testing.assert_close(ours, torch.tensor(expected["logprobs"]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "family, settings, options",
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}),
        ("qwen3", {"head_dim": 16}, {"kernels": "reference"}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 44}, {}),
        ("mistral", {"sliding_window": 9}, {}),
        ("phi3", PHI, {}),
        ("smollm3", SMOLLM, {}),
        ("gemma4_text", GEMMA4, {}),
        ("gemma4_text", LARGE_GEMMA4, {}),
        ("gemma3_text", GEMMA3 | {"attention_bias": True}, {}),
    ],
)
def test_every_family_scores_alike_however_it_is_split(tmp_path, family, settings, options):
    folder, token_ids = save_tiny(tmp_path, family, **settings), list(range(3, 263, 7))
    expected = score(load(folder, **options), token_ids)
    for size in 2, 3, 5:
        torch.testing.assert_close(score_split(folder, token_ids, size, **options), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_fused_experts_and_a_head_that_only_claims_to_be_tied_split_as_they_load_whole(tmp_path, family):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
    folder, token_ids = save_tiny(tmp_path, family, tie_word_embeddings=True, **experts), list(range(3, 263, 7))
    edit_tensors(folder, **{"lm_head.weight": torch.randn(263, 72)})
    expected = score(load(folder), token_ids)
    torch.testing.assert_close(score_split(fuse_experts(folder), token_ids, 2), expected, atol=1e-4, rtol=0)


def test_fused_projections_in_4_bits_score_as_they_do_apart(tmp_path):
    sizes, token_ids = (
        {"hidden_size": 96, "intermediate_size": 96, "rms_norm_eps": 1e-5},
        list(range(3, 263, 7)),
    )
    apart, fused = (
        save_tiny(tmp_path / "apart", "llama", **sizes),
        save_tiny(tmp_path / "fused", "phi3", **sizes),
    )
    for name, tensor in load_file(fused / "model.safetensors").items():
        module = name.split(".")[-2]
        parts = {"qkv_proj": {"q": 96, "k": 32, "v": 32}, "gate_up_proj": {"gate": 96, "up": 96}}.get(module)
        names = [name.replace(module, f"{part}_proj") for part in parts] if parts else [name]
        edit_tensors(
            apart, **dict(zip(names, tensor.split([*parts.values()]) if parts else [tensor], strict=True))
        )
    expected = score(load(pack_awq(apart, 16)), token_ids)
    torch.testing.assert_close(score_split(pack_awq(fused, 16), token_ids, 2), expected, atol=1e-4, rtol=0)


def test_weights_that_are_quantized_as_they_load_keep_their_groups(tmp_path):
    folder = save_tiny(tmp_path, "llama", hidden_size=192, intermediate_size=160, num_hidden_layers=1)
    whole, split = (
        score_split(folder, list(range(40)), 2, quantization="int4"),
        score(load(folder, quantization="int4"), list(range(40))),
    )
    assert (whole - split).abs().median() < 1e-4  # a sum's last bit can move an input to the next level


@pytest.mark.model
@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_ranks_weights_shrink_in_proportion(tiny_mixtral, tiny_awq_llama, size):
    def held(model):
        return sum(matrix.data.nbytes for matrix in matrices_in(model.decoder))

    for folder, slack in (
        (MODEL, 1.15),
        (tiny_mixtral, 1.4),
        (tiny_awq_llama, 1.5),
    ):  # tiny ones are mostly padding
        whole = load(folder)
        parts = [load(folder, rank, tensor_parallel_size=size) for rank in range(size)]
        assert 1 <= max(map(held, parts)) / (held(whole) / size) < slack
        for rank, part in enumerate(parts):
            planned = size_up(whole.decoder.config, part.options, rank=rank).weight_bytes
            assert 1 <= held(part) / planned < slack


@pytest.mark.parametrize("kernels", [*usable_libraries(), "reference"])
def test_the_planned_weights_are_exactly_what_each_build_holds(tmp_path, tiny_mixtral, tiny_awq_llama, kernels):
    odd = save_tiny(tmp_path, "llama", torch.bfloat16, intermediate_size=101, tie_word_embeddings=True)
    fused, gemma = save_tiny(tmp_path / "phi", "phi3"), save_tiny(tmp_path / "gemma", "gemma4_text", **GEMMA4)
    for folder, quantization in [
        (fused, "int4"),
        (gemma, None),
        (odd, None),
        (odd, "int8"),
        (tiny_mixtral, None),
        (tiny_mixtral, "int4"),
        (tiny_awq_llama, None),
        (FIXTURES / "compressed-by-row-llama", None),
    ]:
        for size, rank in (1, 0), (4, 0), (4, 3):
            options = {"kernels": kernels, "quantization": quantization, "tensor_parallel_size": size}
            part = load(folder, rank, **options)
            config = find_checkpoint(str(folder), part.options).config
            held = sum(matrix.data.nbytes for matrix in matrices_in(part.decoder))
            assert held == size_up(config, part.options, rank=rank).weight_bytes, (folder, options, rank)


@pytest.mark.parametrize("size", [2, 3])
def test_act_order_keeps_its_mlps_in_4_bits_and_its_memory_is_foreseen(size):
    part = load(FIXTURES / "gptq-act-order-llama", tensor_parallel_size=size)
    (layer,) = part.decoder.layers
    assert {matrix.format for matrix in matrices_in((layer.mixer.qkv, layer.feed_forward))} == {Format.NIBBLES}
    config = find_checkpoint(str(FIXTURES / "gptq-act-order-llama"), part.options).config
    held = sum(matrix.data.nbytes for matrix in matrices_in(part.decoder))
    assert 1 <= held / size_up(config, part.options).weight_bytes < 1.15


@pytest.mark.parametrize("name", ["gptq-act-order-llama", "awq-mixtral"])
def test_a_ranks_progress_bar_ends_at_its_total(capsys, name):
    load(FIXTURES / name, tensor_parallel_size=2)
    done, total = re.findall(r"([\d.]+k?)/([\d.]+k?) \[", capsys.readouterr().err)[-1]
    assert done == total


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_split_pooling_model_gives_the_whole_ones_vectors_and_takes_the_memory_foreseen(tmp_path, family):
    save_tiny_pooler(tmp_path, family)
    options = {"convert": "embed", "pooler_config": {"pooling_type": "MEAN"}}

    def embed(model):
        packed = sum(matrix.data.nbytes for matrix in matrices_in(model.decoder))
        config = find_checkpoint(str(tmp_path), model.options).config
        assert (
            packed == size_up(config, model.options, rank=model.group.rank if model.group else 0).weight_bytes
        )
        return vectors(Runner(model), [[5], list(range(3, 250, 7))], second_segment=9)

    torch.testing.assert_close(run_split(tmp_path, 2, embed, **options), embed(load(tmp_path, **options)))
