"""Which checkpoints may take the place of the one that is served. No process is started."""

import json
import os
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

import creche
from creche.engine.grammars.compiler import Vocabulary
from creche.engine.machine.gpus import INTERPRETER
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.models.checkpoints.succession import Incumbent, find_successor
from creche.engine.worker import audition
from creche.engine.worker.messages import Assignment, Audition
from support.checkpoints import edit_config, edit_tensors, save_tiny_llama

UP = "model.layers.1.mlp.up_proj.weight"


def examine(served, folder, **options):
    """All that is checked for a GPU, where no load follows. Returns the digest."""
    options = creche.Options(**options)
    old = find_checkpoint(str(served), options)
    incumbent = Incumbent.read(old.config, [str(file) for file in old.files])
    new = find_successor(str(folder), incumbent, options)
    assignment = Assignment(new.checkpoint.config, tuple(new.stamps), new.options, gpu=INTERPRETER)
    assignment = replace(assignment, vocabulary=Vocabulary.read(served, old.config.vocab_size, ()))
    identity = audition.audit(Audition(assignment, (folder / "tokenizer.json").read_bytes()), lambda: None)
    return identity.digest(assignment.config)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "new")


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("sharded"), shard_size="150KB")


def cut(folder, num_bytes, refill=False):
    size = (file := folder / "model.safetensors").stat().st_size
    os.truncate(file, size - num_bytes)
    os.truncate(file, size if refill else size - num_bytes)


def set_one_value(folder, value):
    (tensor := load_file(folder / "model.safetensors")[UP].clone())[50, 7] = value
    edit_tensors(folder, **{UP: tensor})


def swap_two_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


FLAWS = {
    "no such folder": shutil.rmtree,
    "holds adapter_config.json": lambda folder: (folder / "adapter_config.json").touch(),
    "cannot read .*config.json": lambda folder: (folder / "config.json").unlink(),
    "its model_type is 'gpt2'": lambda folder: edit_config(folder, model_type="gpt2"),
    "its num_hidden_layers is 3, .* served 2": lambda folder: edit_config(folder, num_hidden_layers=3),
    "its rope.rope_theta is 5.0": lambda folder: edit_config(folder, rope_parameters={"rope_theta": 5}),
    "its activation is gelu": lambda folder: edit_config(folder, hidden_act="gelu"),
    "has no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "model.safetensors is damaged": lambda folder: cut(folder, 1),
    "ends in zeros where tensor model.norm.weight": lambda folder: cut(folder, 100_001, refill=True),
    f"no tensor {UP}": lambda folder: edit_tensors(folder, **{UP: None}),
    "extra tensor model.more": lambda folder: edit_tensors(folder, **{"model.more": torch.ones(3)}),
    rf"{UP} has shape \(3, 3\)": lambda folder: edit_tensors(folder, **{UP: torch.ones(3, 3)}),
    f"{UP} holds nan": lambda folder: set_one_value(folder, torch.nan),
    f"{UP} holds -inf": lambda folder: set_one_value(folder, -torch.inf),
    "another vocabulary": swap_two_tokens,
    "its tokenizer is damaged": lambda folder: (folder / "tokenizer.json").write_text(""),
}


@pytest.mark.parametrize("message", FLAWS)
def test_a_flaw_is_named(tiny_llama, folder, message):
    FLAWS[message](folder)
    with pytest.raises(creche.StartupError, match=message):
        examine(tiny_llama, folder)


def test_the_digest_follows_the_weights_and_nothing_else(tiny_llama, folder):
    edit_config(folder, use_cache=False, dtype="float16", transformers_version="4.1")
    (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text())))
    assert examine(tiny_llama, folder) == examine(tiny_llama, tiny_llama)
    set_one_value(folder, 0.5)
    assert examine(tiny_llama, folder)[:12] != examine(tiny_llama, tiny_llama)[:12]


def test_another_stored_type_needs_a_named_dtype_that_it_fits(tiny_llama, folder):
    edit_tensors(folder, **{name: t.bfloat16() for name, t in load_file(folder / "model.safetensors").items()})
    with pytest.raises(creche.StartupError, match=r"are bfloat16.*--dtype float32"):
        examine(tiny_llama, folder)
    assert examine(tiny_llama, folder, dtype="float32") == examine(tiny_llama, folder, load_format="dummy")
    set_one_value(folder, 2.0**17)
    with pytest.raises(creche.StartupError, match="holds 131072, which is no finite float16"):
        examine(tiny_llama, folder, dtype="half")


def test_shards_may_be_cut_anew_but_none_may_be_missing(tiny_llama, sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "new")
    assert examine(tiny_llama, folder)
    (last := max(folder.glob("*.safetensors"))).unlink()
    with pytest.raises(creche.StartupError, match=f"has no {last.name}"):
        examine(tiny_llama, folder)


def test_a_save_into_the_served_folder_must_have_reached_every_shard(sharded, tmp_path):
    options, folder = creche.Options(), shutil.copytree(sharded, tmp_path / "served")
    old = find_checkpoint(str(folder), options)
    incumbent = Incumbent.read(old.config, [str(file) for file in old.files])
    for file in old.files[:-1]:
        shutil.copy(sharded / file.name, file)
    with pytest.raises(creche.StartupError, match=f"{old.files[-1].name} is still the file that is served"):
        find_successor(str(folder), incumbent, options)
    old.files[-1].touch()
    assert find_successor(str(folder), incumbent, options).checkpoint.files == old.files


def test_rows_of_padding_at_the_end_of_a_file_are_not_taken_for_unwritten(tiny_llama, folder, tmp_path):
    def pad(folder, num_rows, dtype):
        """safetensors puts the narrowest type last."""
        head = load_file(tiny_llama / "model.safetensors")["lm_head.weight"].to(dtype, copy=True)
        head[-num_rows:] = 0
        edit_tensors(folder, **{"lm_head.weight": head})

    pad(served := shutil.copytree(tiny_llama, tmp_path / "served"), 6, torch.float32)
    pad(folder, 6, torch.float16)
    assert examine(served, folder)
    pad(folder, 7, torch.float16)
    with pytest.raises(creche.StartupError, match=r"ends in zeros where tensor lm_head\.weight"):
        examine(served, folder)


def test_a_cpu_needs_room_for_a_second_copy_on_every_rank(tiny_llama, monkeypatch):
    options, file = creche.Options(), tiny_llama / "model.safetensors"
    alone = Assignment(find_checkpoint(str(tiny_llama), options).config, (str(file),), options)
    monkeypatch.setattr(
        audition, "available_memory_bytes", lambda: audition.RESERVE_BYTES + 2 * file.stat().st_size
    )
    assert audition.audit(Audition(alone, None), lambda: None)
    with pytest.raises(creche.StartupError, match="not enough memory for a second copy"):
        audition.audit(Audition(replace(alone, num_neighbours=3), None), lambda: None)
