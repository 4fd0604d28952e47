"""Finding the weights and the tokenizer among a folder's files."""

import json
import shutil
import sys

import pytest
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import creche
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.processes import fleet
from creche.engine.startup import open_parts
from creche.engine.text.tokenizer import HubTokenizer
from support.checkpoints import assert_scores_like, load, save_tiny_llama

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def names(folder, **options):
    return [file.name for file in find_checkpoint(str(folder), creche.Options(**options)).files]


def test_a_model_saved_over_a_sharded_one_is_read_and_not_the_stale_index(tiny_llama, tmp_path):
    folder = save_tiny_llama(tmp_path / "model", shard_size="200KB", initializer_range=0.1)
    shutil.copytree(folder, tmp_path / "earlier")
    AutoModelForCausalLM.from_pretrained(tiny_llama).save_pretrained(folder)
    shutil.copy(tmp_path / "earlier" / INDEX, folder)
    assert_scores_like(load(folder), tiny_llama)
    shutil.copytree(tmp_path / "earlier", folder, dirs_exist_ok=True)  # now its shards are there too
    assert_scores_like(load(folder), folder)


@pytest.mark.parametrize("model_impl", ["vllm", "transformers"])
def test_the_only_weights_are_read_whatever_their_name(tiny_llama, folder, model_impl):
    (folder / SINGLE).rename(folder / "gptq_model-4bit-128g.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {"x": "model-00001-of-00002.safetensors"}}))
    (folder / "consolidated.safetensors").touch()
    assert_scores_like(load(folder, model_impl=model_impl), tiny_llama)


def test_of_several_sets_of_weights_one_must_be_named(folder):
    shutil.copy((folder / SINGLE).rename(folder / "a.safetensors"), folder / "b.safetensors")
    with pytest.raises(creche.StartupError, match=r"several sets.*a\.safetensors, b\..*transformers_weights"):
        names(folder)
    assert names(folder, hf_overrides={"transformers_weights": "b.safetensors"}) == ["b.safetensors"]
    with pytest.raises(creche.StartupError, match="inside the model's folder"):
        names(folder, hf_overrides={"transformers_weights": "../model/b.safetensors"})


def test_shards_load_under_any_index_or_none_and_a_missing_one_is_named(tmp_path):
    folder = save_tiny_llama(tmp_path, shard_size="200KB")
    shards = names(folder)
    index = (folder / INDEX).rename(folder / "other.safetensors.index.json")
    assert names(folder) == shards
    index.rename(folder / "unused")
    assert names(folder) == shards
    with pytest.raises(creche.StartupError, match="shards but no index"):
        names(folder, model_impl="transformers")
    (folder / shards[1]).unlink()
    for index in "unused", INDEX:
        (folder / "unused").rename(folder / index)
        with pytest.raises(creche.StartupError, match=f"has no {shards[1]}.*download or save it again"):
            names(folder)


@pytest.mark.parametrize(
    "instead, has_config, message",
    [
        ("training_args.bin", True, "has no weights"),
        ("pytorch_model-00001-of-00002.bin", True, "only pickled weights"),
        ("model-Q4_K_M.gguf", False, "GGUF"),
        ("consolidated.safetensors", True, "Mistral's or Meta's own format"),
        ("params.json", False, "Mistral's or Meta's own format"),
        (SINGLE, True, "Git LFS pointer"),
    ],
)
def test_a_folder_without_usable_weights_is_told_what_it_has(folder, instead, has_config, message):
    (folder / SINGLE).unlink()
    (folder / instead).write_text("version https://git-lfs.github.com/spec/v1\n")
    if not has_config:
        (folder / "config.json").unlink()
    with pytest.raises(creche.StartupError, match=message):
        names(folder)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gemma", "gpt2"])
def test_a_model_without_tokenizer_files_is_refused(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(creche.StartupError, match=r"has no tokenizer files.*--tokenizer"):
        HubTokenizer(tmp_path)


@pytest.mark.parametrize(
    "name, content, package",
    [
        ("tokenizer.model", b"\n\x0e\n\x05<unk>", "sentencepiece"),
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", "tiktoken"),
        ("tekken.json", b"{}", "mistral-common"),
    ],
)
def test_a_tokenizer_in_another_format_names_the_package_that_reads_it(
    folder, monkeypatch, name, content, package
):
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    (folder / "tokenizer.json").unlink()
    (folder / name).write_bytes(content)
    with pytest.raises(creche.StartupError, match=f"only in {name}.*pip install {package}"):
        HubTokenizer(folder)


def test_a_tokenizer_json_is_read_though_the_config_names_mistrals_own_tokenizer(folder):
    expected = HubTokenizer(folder).encode("a b", add_special_tokens=False)
    (folder / "tekken.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "MistralCommonBackend"}')
    assert HubTokenizer(folder).encode("a b", add_special_tokens=False) == expected


def test_a_tokenizer_with_code_of_its_own_names_the_flag(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "vocab.txt").touch()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["a.B", None]}}))
    with pytest.raises(creche.StartupError, match="give --trust-remote-code"):
        HubTokenizer(tmp_path)


async def test_grammars_work_without_a_tokenizer_json_and_loaders_get_no_hub_token(folder, monkeypatch):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))  # vocab.json and merges.txt
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    assignments, workers = [], fleet.Workers
    monkeypatch.setattr(
        fleet, "Workers", lambda own: assignments.append(own.edition.assignment) or workers(own)
    )
    async with open_parts(str(folder), creche.Options(hf_token="hf_secret")) as parts:
        expected = (await parts.load_tokenizer()).encode("a b", add_special_tokens=False)
    assert assignments[0].vocabulary.load().tokenize_str("a b") == expected
    assert assignments[0].options.hf_token is None
