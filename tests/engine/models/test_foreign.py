"""What the transformers path refuses, and a checkpoint's own code."""

import pytest
import torch

import creche
from support.checkpoints import edit_config, edit_tensors, expected_logprobs, load, save_tiny, score

CONFIG_CODE = """
from transformers import LlamaConfig

class OwnConfig(LlamaConfig):
    model_type = "own"
"""
MODEL_CODE = """
from transformers import LlamaForCausalLM
from .own_config import OwnConfig

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda module, ids, x: {embedding})
"""


def with_own_code(folder, embedding):
    save_tiny(folder, "llama")
    (folder / "own_config.py").write_text(CONFIG_CODE)
    (folder / "own_model.py").write_text(MODEL_CODE.format(embedding=embedding))
    names = {"AutoConfig": "own_config.OwnConfig", "AutoModelForCausalLM": "own_model.OwnModel"}
    edit_config(folder, model_type="own", auto_map=names)
    return folder


@pytest.fixture(autouse=True)
def _own_code_is_copied_nowhere_lasting(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(cache))


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path):
    folder, ran = with_own_code(tmp_path / "trusted", "x"), tmp_path / "ran"
    (folder / "own_config.py").write_text(f"{CONFIG_CODE}\nopen({str(ran)!r}, 'w').close()")
    with pytest.raises(creche.StartupError, match="give --trust-remote-code"):
        load(folder)
    assert not ran.exists()

    tokens = list(range(30))
    expected = expected_logprobs(save_tiny(tmp_path / "plain", "llama"), tokens)[range(29), tokens[1:]]
    torch.testing.assert_close(score(load(folder, trust_remote_code=True), tokens), expected, atol=1e-3, rtol=0)
    assert ran.exists()


@pytest.mark.parametrize("strength", [1, 0.01])
def test_a_model_that_mixes_tokens_outside_attention_is_refused(tmp_path, strength):
    folder = with_own_code(tmp_path / f"mixing{int(100 * strength)}", f"x + {strength} * x.cumsum(1)")
    with pytest.raises(creche.StartupError, match="failed a trial on a paged cache"):
        load(folder, trust_remote_code=True)


@pytest.mark.parametrize(
    "model_type, settings, message",
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "would mix requests"),
        ("bert", {}, "not causal"),
        ("bloom", {}, "attention cannot be replaced"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 16}, "sinks"),
    ],
)
def test_an_architecture_that_cannot_share_a_batch_is_refused(tmp_path, model_type, settings, message):
    with pytest.raises(creche.StartupError, match=f"'{model_type}' is not supported.*{message}"):
        load(save_tiny(tmp_path, model_type, **settings), model_impl="transformers")


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda f: edit_tensors(f, **{"model.norm.weight": None}), "no tensor model.norm.weight"),
        (lambda f: edit_tensors(f, **{"model.more.weight": torch.ones(3)}), "extra tensor model.more.weight"),
        (lambda f: edit_tensors(f, **{"model.norm.weight": torch.ones(3)}), r"shape \(3,\), not \(72,\)"),
        (lambda f: (f / "model.safetensors").write_bytes(b"short"), "damaged"),
        (lambda f: edit_config(f, rope_parameters={"rope_type": "new", "rope_theta": 1e4}), "rope type 'new'"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "awq"}), "only on creche's decoder"),
    ],
)
def test_a_checkpoint_that_cannot_run_gets_one_clear_line(tmp_path, damage, message):
    damage(save_tiny(tmp_path, "gemma", head_dim=16))
    with pytest.raises(creche.StartupError, match=message) as caught:
        load(tmp_path)
    assert "\n" not in str(caught.value)


def test_longrope_ends_where_its_frequencies_would_depend_on_the_batch(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    folder = save_tiny(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert load(folder, model_impl="transformers").decoder.max_length == 64


def test_dummy_weights_and_quantizing_work_there_too(tmp_path):
    folder = save_tiny(tmp_path, "gemma", head_dim=16)
    (folder / "model.safetensors").unlink()
    assert score(load(folder, load_format="dummy", quantization="int4"), list(range(20))).isfinite().sum() == 19
