"""Pooling models in this process, against transformers and sentence-transformers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

import creche
from creche.engine.scheduling import probes
from creche.engine.worker.backlog import Backlog
from creche.engine.worker.runner import Runner
from support.checkpoints import GEMMA4, edit_tensors, load
from support.pooling import save_modules, save_tiny_pooler, vectors, write_json

PROMPTS = [[5], [7, 1, 9, 1, 30], list(range(3, 250, 7)), [*range(2, 260), 17]]  # RoBERTa pads with 1
POOLS = {
    "CLS": lambda x: x[0],
    "MEAN": lambda x: x.mean(0),
    "MAX": lambda x: x.amax(0),
    "LAST": lambda x: x[-1],
}
RECORDED = json.loads((Path(__file__).parents[3] / "fixtures/sentence_transformers.json").read_text())


def runner_of(folder, **options):
    return Runner(load(folder, num_gpu_blocks_override=80, use_tqdm_on_load=False, **options))


@torch.no_grad()
def pooled(model, pooling_type):
    states = (model.base_model(torch.tensor([prompt])).last_hidden_state[0] for prompt in PROMPTS)
    return torch.stack([POOLS[pooling_type](own) for own in states])


def assert_near(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pooling_type", POOLS)
@pytest.mark.parametrize(
    "family, settings",
    [
        ("bert", {}),
        ("xlm-roberta", {"type_vocab_size": 1, "hidden_act": "gelu_new", "auto_class": AutoModelForMaskedLM}),
        ("camembert", {"hidden_act": "relu"}),
        ("qwen3", {}),
        ("gemma4_text", GEMMA4 | {"num_key_value_heads": 1, "vocab_size": 263}),
    ],
)
def test_embeddings_are_those_of_transformers_and_the_same_bits_alone(tmp_path, family, settings, pooling_type):
    expected = pooled(save_tiny_pooler(tmp_path, family, **settings), pooling_type)
    options = {"runner": "pooling", "pooler_config": {"pooling_type": pooling_type}}
    runner = runner_of(tmp_path, **options)
    assert_near(together := vectors(runner, PROMPTS), expected)
    assert torch.equal(together, torch.cat([vectors(runner, [prompt]) for prompt in PROMPTS]))
    assert_near(vectors(runner_of(tmp_path, kernels="reference", **options), PROMPTS), expected)


def test_a_causal_model_converts_and_its_last_token_has_the_same_bits_in_chunks(tmp_path):
    expected = pooled(save_tiny_pooler(tmp_path, "llama", AutoModelForCausalLM), "LAST")
    runner = runner_of(tmp_path, convert="embed")
    assert_near(whole := vectors(runner, PROMPTS), expected)
    assert torch.equal(vectors(runner, PROMPTS, chunk=23), whole)


def test_more_rows_than_the_head_takes_at_once_each_get_their_own_vector(tmp_path):
    save_tiny_pooler(tmp_path)
    runner, prompts = runner_of(tmp_path), [[n, n + 1] for n in range(70)]
    assert torch.equal(vectors(runner, prompts), torch.cat([vectors(runner, [prompt]) for prompt in prompts]))


@pytest.mark.parametrize("family, second_segment", [("bert", 3), ("roberta", 3), ("qwen3", None)])
def test_a_classifier_gives_the_logits_of_transformers_or_else_its_embeddings(tmp_path, family, second_segment):
    model = save_tiny_pooler(tmp_path, family, AutoModelForSequenceClassification, num_labels=3)
    for prompt, ours in zip(PROMPTS, vectors(runner_of(tmp_path), PROMPTS, second_segment), strict=True):
        types = {"token_type_ids": (torch.arange(len(prompt))[None] >= 3).long()} if second_segment else {}
        assert_near(ours, model(torch.tensor([prompt]), **types).logits[0].detach())
    expected = pooled(model, "CLS" if second_segment else "LAST")
    assert_near(vectors(runner_of(tmp_path, convert="embed"), PROMPTS), expected)


def test_dense_layers_follow_the_pooling_and_dimensions_cut_what_they_give(tmp_path):
    means = pooled(save_tiny_pooler(tmp_path), "MEAN")
    first, second = torch.nn.Linear(60, 130), torch.nn.Linear(130, 11, bias=False)
    save_modules(tmp_path, "Pooling", "Dense", "Dense", pooling={"pooling_mode": "mean"})
    for path, layer, activation in (
        ("2_Dense", first, "activation.Tanh"),
        ("3_Dense", second, "linear.Identity"),
    ):
        sizes = {"in_features": layer.in_features, "out_features": layer.out_features, "bias": layer is first}
        write_json(tmp_path / path / "config.json", sizes | {"activation_function": f"torch.nn.{activation}"})
        save_file(layer.state_dict(prefix="linear."), tmp_path / path / "model.safetensors")
    expected = second(first(means).tanh()).detach()
    assert_near(vectors(runner_of(tmp_path), PROMPTS), expected)
    assert_near(vectors(runner_of(tmp_path, pooler_config={"dimensions": 4}), PROMPTS), expected[:, :4])
    (tmp_path / "3_Dense/model.safetensors").rename(tmp_path / "3_Dense/pytorch_model.bin")
    with pytest.raises(creche.StartupError, match="3_Dense has only pickled weights"):
        runner_of(tmp_path)


def test_old_names_load_but_a_missing_head_or_an_unknown_tensor_stops_start_up(tmp_path):
    expected = pooled(save_tiny_pooler(tmp_path), "CLS")
    tensors = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors | {"bert.embeddings.position_ids": torch.arange(320)}, tmp_path / "model.safetensors")
    assert_near(vectors(runner_of(tmp_path), PROMPTS), expected)
    with pytest.raises(creche.StartupError, match=r"no tensor classifier\.weight, so it cannot classify"):
        runner_of(tmp_path, convert="classify")
    edit_tensors(tmp_path, **{"bert.encoder.adapter.weight": torch.ones(3)})
    with pytest.raises(creche.StartupError, match=r"extra tensor bert\.encoder\.adapter"):
        runner_of(tmp_path)


@pytest.mark.parametrize("options", [{"quantization": "int8"}, {"dtype": "bfloat16"}])
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_smaller_weights_stay_close_and_keep_their_bits_in_company(tmp_path, family, options):
    expected = pooled(save_tiny_pooler(tmp_path, family), "MEAN")
    save_modules(tmp_path, "Pooling", pooling={"pooling_mode": "mean"})
    runner = runner_of(tmp_path, **options)
    together = vectors(runner, PROMPTS)
    assert torch.cosine_similarity(together, expected).min() > 0.998
    assert not torch.allclose(together, expected, atol=1e-4)
    assert torch.equal(together, torch.cat([vectors(runner, [prompt]) for prompt in PROMPTS]))


@pytest.mark.model
@pytest.mark.parametrize("name", RECORDED)
def test_real_weights_give_what_sentence_transformers_gave(name):
    case, model = RECORDED[name], load(name, use_tqdm_on_load=False)
    ours = vectors(Runner(model), case["token_ids"], case["second_segment"])
    if model.decoder.config.pooler.activation == "normalize":
        ours = torch.nn.functional.normalize(ours)
    assert_near(ours[:, :24], torch.tensor(case["first_values"]))
    assert model.decoder.config.context_length == case["max_length"]


def test_a_pooling_worker_is_probed_with_a_whole_prompt_and_passes(tmp_path):
    save_tiny_pooler(tmp_path)
    runner, backlog = runner_of(tmp_path), Backlog()
    for probe in probes.probes_for(runner.warm_up(), max_length=64):
        assert probe.recipe.is_whole
        (step,) = probes.steps_of(probe, blocks=[0])
        backlog.accept(step)
        assert probes.has_passed(runner.run(backlog.take()))
