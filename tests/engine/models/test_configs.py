"""What config.json and generation_config.json mean, alone and under overrides."""

import json
import shutil

import pytest

import creche
from creche.engine.models.checkpoints.generation import read_generation_config
from creche.engine.models.overrides import read_config_fields
from creche.engine.models.recognition import read_model_config
from creche.engine.models.transformers.config import read_settings
from support.checkpoints import assert_scores_like, edit_config, load, save_tiny

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
PLAIN = {"rope_type": "default"}
SPELLINGS = {
    "newer": {"rope_parameters": LINEAR | {"rope_theta": 50.0}},
    "older": {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 50.0},
    "theta inside": {"rope_parameters": None, "rope_scaling": LINEAR | {"rope_theta": 50.0}},
}


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize(
    "overrides, meant",
    [
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 50.0}),
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 50.0}),
        ({"rope_parameters": YARN | {"rope_theta": 9.0}}, YARN | {"rope_theta": 9.0}),
        ({"rope_parameters": YARN, "rope_theta": 9.0}, YARN | {"rope_theta": 9.0}),
        ({"rope_theta": 9.0}, LINEAR | {"rope_theta": 9.0}),
        ({"rope_scaling": None}, PLAIN | {"rope_theta": 50.0}),
    ],
)
def test_a_rope_override_counts_in_either_spelling_and_keeps_theta(tiny_llama, tmp_path, overrides, meant):
    expected = read_model_config(tiny_llama, {"rope_parameters": meant}).rope
    assert (expected.rope_type, expected.rope_theta) == (meant["rope_type"], meant["rope_theta"])
    for spelling in SPELLINGS.values():
        shutil.copy(tiny_llama / "config.json", tmp_path)
        edit_config(tmp_path, **spelling)
        assert read_model_config(tmp_path, overrides).rope == expected
        settings = read_settings(tmp_path, read_config_fields(tmp_path, overrides), creche.Options())
        assert meant.items() <= settings.rope_parameters.items()


@pytest.mark.parametrize("spelling", ["newer", "older"])
def test_an_overridden_rope_gives_the_logits_of_a_checkpoint_that_has_it(folder, spelling):
    edit_config(folder, **SPELLINGS[spelling])
    overrides = {"rope_parameters": YARN}
    models = [load(folder, hf_overrides=overrides, model_impl=impl) for impl in ("vllm", "transformers")]
    edit_config(folder, rope_parameters=YARN | {"rope_theta": 50.0}, rope_scaling=None, rope_theta=None)
    for model in models:
        assert_scores_like(model, folder)


@pytest.mark.parametrize(
    "overrides", [{"rope_scaling": LINEAR}, {"rope_parameters": {"full_attention": LINEAR}}]
)
@pytest.mark.parametrize("older", [False, True])
def test_an_override_keeps_the_theta_of_each_type_of_layer(tmp_path, overrides, older):
    ropes = {"sliding_attention": PLAIN | {"rope_theta": 9.0}, "full_attention": PLAIN | {"rope_theta": 50.0}}
    folder = save_tiny(tmp_path, "gemma3_text", head_dim=16, layer_types=list(ropes), rope_parameters=ropes)
    if older:
        edit_config(folder, rope_parameters=None, rope_theta=50.0, rope_local_base_freq=9.0)
    model = load(folder, hf_overrides=overrides)
    edit_config(folder, rope_parameters=ropes | {"full_attention": LINEAR | {"rope_theta": 50.0}})
    assert_scores_like(model, folder)
    assert model.decoder.config.context_length == 512


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": YARN, "original_max_position_embeddings": 256},
        {"rope_parameters": YARN | {"factor": None}},
        {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
    ],
)
def test_rarer_ropes_match_transformers(folder, changes):
    edit_config(folder, **changes)
    assert_scores_like(load(folder), folder)


@pytest.mark.parametrize("model_impl", ["vllm", "transformers"])
def test_mistral_with_layer_types_slides_only_where_they_say(tmp_path, model_impl):
    folder = save_tiny(tmp_path, "mistral", sliding_window=8, head_dim=12)
    edit_config(folder, layer_types=["full_attention", "sliding_attention"])
    assert_scores_like(load(folder, model_impl=model_impl), folder)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"rope_parameters": {"factor": 4}}, "names no rope_type"),
        ({"rope_scaling": "yarn"}, "rope_scaling in --hf-overrides must be an object"),
        ({"is_causal": False}, "not causal"),
    ],
)
def test_an_override_that_would_be_misread_is_refused(tiny_llama, overrides, message):
    with pytest.raises(creche.StartupError, match=message):
        read_model_config(tiny_llama, overrides)


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
@pytest.mark.parametrize(
    "changes, length",
    [
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, 16384),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 2048}}, 8192),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 1024}}, 4096),
        (
            {"rope_scaling": YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
            4096,
        ),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}, "model_max_length": 9000}, 4096),
        ({"model_max_length": 9000}, 9000),
        ({"model_max_length": 10**30}, 4096),
    ],
)
def test_the_context_is_as_long_as_the_rope_makes_it(tiny_llama, model_impl, changes, length):
    overrides, options = {"max_position_embeddings": 4096} | changes, creche.Options(model_impl=model_impl)
    assert read_model_config(tiny_llama, overrides, options).context_length == length


def test_learned_positions_are_never_stretched(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1, "model_max_length": 9000}')
    assert read_model_config(tmp_path).context_length == 1024


def defaults(folder, fields, **options):
    (folder / "config.json").write_text('{"eos_token_id": 2}')
    (folder / "generation_config.json").write_text(json.dumps(fields))
    return read_generation_config(folder, creche.Options(**options))


@pytest.mark.parametrize("source, top_p", [("auto", 0.9), ("vllm", None), ("folder", 0.9)])
def test_sampling_overrides_apply_over_any_source(tmp_path, source, top_p):
    overrides = {"temperature": 0, "top_k": None, "max_new_tokens": 7, "eos_token_id": 4}
    found = defaults(
        tmp_path,
        {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "eos_token_id": 3},
        generation_config=str(tmp_path) if source == "folder" else source,
        override_generation_config=overrides | {"do_sample": True, "presence_penalty": 0.0, "pad_token_id": 1},
    )
    assert (found.temperature, found.top_p, found.top_k, found.max_new_tokens) == (0, top_p, None, 7)
    assert set(found.eos_token_ids) == {2, 3, 4}


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"presence_penalty": 1.5, "top_k": 1, "num_beams": 4}, "cannot set presence_penalty, num_beams"),
        ({"do_sample": False}, "cannot set do_sample"),
        ({"max_tokens": 9}, "cannot set max_tokens.*max_new_tokens"),
        ({"max_new_tokens": 0}, "not valid.*max_new_tokens"),
        ({"temperature": "hot"}, "not valid.*temperature"),
    ],
)
def test_a_sampling_override_that_cannot_be_honoured_is_refused_by_name(tmp_path, overrides, message):
    with pytest.raises(creche.StartupError, match=f"--override-generation-config.*{message}"):
        defaults(tmp_path, {}, override_generation_config=overrides)


def test_an_odd_max_new_tokens_in_a_checkpoint_means_no_limit(tmp_path):
    values = [64, 64.0, "64", None, 0, -1, 1.5, "many", [], True]
    assert [defaults(tmp_path, {"max_new_tokens": v}).max_new_tokens for v in values] == [64] * 3 + [None] * 7
