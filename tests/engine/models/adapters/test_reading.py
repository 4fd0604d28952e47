"""Which files are taken as an adapter, and what is said of the rest."""

import json
import re
import shutil

import pytest
import torch

import creche
from creche.engine.models.adapters import pieces, settings
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from support.adapters import edit_adapter, edit_settings, read, save_adapter
from support.checkpoints import edit_config, save_tiny, save_tokenizer
from support.pooling import save_tiny_pooler

LAYER = "base_model.model.model.layers"
A = f"{LAYER}.1.mlp.down_proj.lora_A.weight"
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def saved(tiny_llama, tmp_path_factory):
    return save_adapter(tiny_llama, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


@pytest.fixture
def refused(tiny_llama, folder):
    def check(words, source=folder, **keywords):
        with pytest.raises(creche.InvalidRequestError, match=re.escape(words)):
            read(tiny_llama, source, **keywords)

    return check


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "'modules_to_save'"),
        ({"lora_bias": True}, "biases"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"target_parameters": ["experts.down_proj"]}, "experts"),
        ({"trainable_token_indices": [0]}, "embeddings"),
        ({"layer_replication": [[0, 1]]}, "repeated layers"),
        ({"use_next_years_idea": True}, "'use_next_years_idea', and creche does not know"),
        *(({"init_lora_weights": way}, way) for way in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga")),
        ({"r": "4"}, "is not valid"),
        ({"r": 8}, "has shape (4, 72), not (8, 72)"),
        ({"rank_pattern": {"q_proj": 0}}, "the rank 0"),
        ({"lora_alpha": 1e30}, "check lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "bad pattern"),
        ({"target_modules": ["q_proj"]}, "k_proj, which adapter_config.json does not target"),
        ({"exclude_modules": r".*\.1\.mlp.*"}, "1.mlp.gate_proj, which adapter_config.json does not target"),
        ({"target_modules": ["q_proj"], "layers_to_transform": 1}, "layers.0.self_attn.q_proj, which"),
    ],
)
def test_a_config_is_refused_by_what_it_asks_for(folder, refused, changes, words):
    edit_settings(folder, **changes)
    refused(words)


@pytest.mark.parametrize(
    "name, words",
    [
        ("base_model.model.lm_head.lora_A.weight", "the embedding or the head"),
        ("base_model.model.model.embed_tokens.weight", "the embedding or the head"),
        (f"{LAYER}.0.self_attn.q_proj.base_layer.bias", "biases"),
        (f"{LAYER}.0.self_attn.q_proj.lora_magnitude_vector", "DoRA"),
        (f"{LAYER}.0.mlp.experts.0.up_proj.lora_A.weight", "experts"),
        (f"{LAYER}.2.self_attn.q_proj.lora_A.weight", "not LoRA on one of this model's projections"),
        (A.removeprefix("base_model.model."), "not LoRA on one of this model's projections"),
    ],
)
def test_a_stray_tensor_is_refused_by_what_it_is(folder, refused, name, words):
    edit_adapter(folder, lambda tensors: tensors | {name: tensors[A]})
    refused(words)


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda tensors: {}, "has no tensors"),
        (lambda tensors: {n: t for n, t in tensors.items() if n != A}, "has no tensor model.layers.1.mlp.down"),
        (lambda tensors: {n: t for n, t in tensors.items() if ".1." not in n}, "targets model.layers.1"),
        (lambda tensors: tensors | {A: torch.empty(0)}, "has shape (0,), not (4, 100)"),
        (lambda tensors: tensors | {A: tensors[A].int()}, "'I32'"),
    ],
)
def test_tensors_that_are_missing_or_misshapen_are_refused(folder, refused, change, words):
    edit_adapter(folder, change)
    refused(words)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_each_float_type_is_taken_up_to_what_any_worker_can_hold(tiny_llama, folder, refused, dtype):
    def save(value):
        edit_adapter(folder, lambda tensors: tensors | {A: torch.full((4, 100), value).to(kind)})

    kind = getattr(torch, dtype)
    largest = min(torch.finfo(kind).max, 65280 if kind == torch.bfloat16 else 65504)
    save(-largest)
    assert read(tiny_llama, folder).rank == 4
    for value in torch.nan, *([-torch.inf, 65536.0] if largest > 448 else []):
        save(value)
        refused("not finite")


def test_a_file_that_is_cut_short_anywhere_or_is_no_safetensors_is_refused(folder, refused):
    whole = (folder / WEIGHTS).read_bytes()
    for data in *(whole[:size] for size in (0, 5, 100, len(whole) - 1)), whole + b"x", whole[:8] + whole[:7:-1]:
        (folder / WEIGHTS).write_bytes(data)
        refused("damaged or unfinished")
    (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("git lfs pull")
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    refused("a pickle can run code")
    (folder / "adapter_model.bin").unlink()
    refused(f"has no {WEIGHTS}")


def test_a_path_that_is_no_adapter_is_refused(tiny_llama, folder, refused):
    refused("has no adapter_config.json", tiny_llama)
    refused("is not a LoRA adapter", folder / WEIGHTS)
    refused("neither a folder nor a hub name", folder / "absent")
    refused("too long", "/" + "x" * 5000)


def test_an_adapter_must_fit_its_slot_and_the_memory(tiny_llama, tmp_path, refused):
    refused("not enough memory", max_bytes=1000)
    wide = save_adapter(tiny_llama, tmp_path / "wide", rank_pattern={"1.mlp.up_proj": 17})
    refused("has rank 17, and --max-lora-rank is 16", wide)


def test_a_pattern_that_would_match_for_years_is_given_up(folder, refused, monkeypatch):
    monkeypatch.setattr(settings, "MATCHING_S", 0.05)
    edit_settings(folder, alpha_pattern={r"(\D|\D\D|.|..)+\d\d": 1})
    refused("too long to match")


def test_the_digest_follows_what_decides_answers(tiny_llama, saved, folder):
    original = read(tiny_llama, saved).digest
    edit_settings(folder, lora_dropout=0.5, init_lora_weights="gaussian", bias="all", a_later_key=None)
    edit_adapter(folder, lambda tensors: {n.removeprefix("base_model.model."): t for n, t in tensors.items()})
    assert read(tiny_llama, folder).digest == original
    edit_settings(folder, use_rslora=True)
    rescaled = read(tiny_llama, folder).digest
    edit_adapter(folder, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    assert len({original, rescaled, read(tiny_llama, folder).digest}) == 3


def test_pieces_stay_small_even_when_one_matrix_is_not(tiny_llama, saved, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1500)
    assert max(map(len, read(tiny_llama, saved).pieces)) < 1500 + 300


def find(folder, **options):
    return find_checkpoint(str(folder), creche.Options(**options))


def test_an_adapter_finds_its_base_and_brings_any_tokenizer_and_defaults_of_its_own(tiny_llama, folder):
    shutil.copy(tiny_llama / "config.json", folder)  # as some trainers do
    found = find(folder)
    assert (found.folder, found.tokenizer_folder) == (tiny_llama, tiny_llama)
    assert found.adapter.digest == read(tiny_llama, folder).digest
    assert found.overrides(creche.Options(max_lora_rank=2)) == {"enable_lora": True, "max_lora_rank": 4}
    (save_tokenizer(folder) / "generation_config.json").write_text(json.dumps({"top_k": 3}))
    assert (find(folder).tokenizer_folder, find(folder).generation.top_k) == (folder, 3)


def test_an_adapter_beside_weights_is_applied_to_those_and_the_log_says_so(tiny_llama, folder, caplog):
    shutil.copytree(tiny_llama, folder, dirs_exist_ok=True)
    assert find(folder).files == (folder / "model.safetensors",) and find(folder).adapter.rank == 4
    assert "has an adapter beside its weights" in caplog.text


def test_an_adapter_whose_base_cannot_be_found_says_how_to_name_it(saved, folder):
    for base, words in (
        (None, "does not name"),
        (str(folder / "gone"), "gone.*--lora-modules"),
        (str(saved), "on another"),
    ):
        edit_settings(folder, base_model_name_or_path=base)
        with pytest.raises(creche.StartupError, match=words):
            find(folder)


def test_only_the_native_decoder_takes_adapters(tmp_path, folder):
    save_tiny_pooler(tmp_path / "bert", "bert")
    with pytest.raises(creche.StartupError, match=r"--enable-lora needs .* is an encoder"):
        find(tmp_path / "bert", enable_lora=True)
    edit_config(save_tiny(folder, "llama"), hidden_act="gelu")
    with pytest.raises(creche.StartupError, match=r"the adapter in .* its code in transformers"):
        find(folder)
