"""Checkpoints with a vision tower, of which only the text model is served."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import creche
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.models.checkpoints.succession import Incumbent, find_successor
from creche.engine.models.recognition import read_model_config
from creche.engine.text.prompts import Chat
from creche.engine.text.tokenizer import HubTokenizer
from support.adapters import merged, read, save_adapter
from support.checkpoints import (
    GEMMA3,
    GEMMA4,
    assert_scores_like,
    load,
    save_random,
    save_tokenizer,
    score,
    tiny_config,
)

BOTH = AutoModelForImageTextToText
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXTS = {
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4_text", GEMMA4 | {"pad_token_id": 0}),
    "idefics3": ("llama", {}),
    "smolvlm": ("llama", {}),
    "mistral3": ("mistral", {"head_dim": 16}),
}
# google/gemma-3-4b-it lists no more of its text model than this.
GEMMA_4B = {
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}


def save_with_tower(folder, wrapper):
    model_type, settings = TEXTS[wrapper]
    tower = TOWER | {"image_size": 32, "patch_size": 2}
    text = tiny_config(model_type, **settings).to_dict()
    return save_random(folder, AutoConfig.for_model(wrapper, text_config=text, vision_config=tower), BOTH)


@pytest.mark.parametrize("wrapper", TEXTS)
def test_the_text_model_matches_transformers_under_either_set_of_names(tmp_path, wrapper):
    saved = save_with_tower(tmp_path / "saved", wrapper)
    renamed = save_tokenizer(tmp_path / "renamed")
    BOTH.from_pretrained(saved).save_pretrained(renamed, save_original_format=False)
    for folder in saved, renamed:
        assert_scores_like(load(folder, model_impl="vllm"), saved, kind=BOTH)

    first = find_checkpoint(str(saved), options := creche.Options())
    incumbent = Incumbent.read(first.config, list(map(str, first.files)))
    assert find_successor(str(renamed), incumbent, options).checkpoint.config == first.config


def test_a_sparse_config_means_what_it_means_to_transformers(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_4B))
    ours, theirs = read_model_config(tmp_path), AutoConfig.from_pretrained(tmp_path).text_config
    sizes = theirs.vocab_size, theirs.num_attention_heads, theirs.num_key_value_heads, theirs.head_dim
    assert (ours.vocab_size, ours.num_heads, ours.num_kv_heads, ours.head_dim) == sizes
    assert (ours.context_length, ours.dtype) == (theirs.max_position_embeddings, "bfloat16")
    for kind, rope, window in zip(theirs.layer_types, ours.layer_ropes, ours.windows, strict=True):
        assert theirs.rope_parameters[kind].items() <= {n: getattr(rope, n) for n in dir(rope)}.items()
        assert window == theirs.sliding_window * (kind == "sliding_attention")


@pytest.mark.parametrize("overrides", [{"num_hidden_layers": 1}, {"text_config": {"num_hidden_layers": 1}}])
def test_an_override_reaches_the_text_model(tmp_path, overrides):
    config = load(save_with_tower(tmp_path, "idefics3"), hf_overrides=overrides).decoder.config
    assert (config.num_layers, config.hidden_size) == (1, 72)


def test_an_adapter_that_was_trained_with_the_tower_changes_the_text_model(tmp_path):
    base, token_ids = save_with_tower(tmp_path / "base", "gemma3"), list(range(3, 250, 7))
    tuned = save_adapter(base, tmp_path / "tuned", kind=BOTH, target_modules=["q_proj", "gate_proj"])
    expected = merged(base, tuned, BOTH)(torch.tensor([token_ids])).logits[0].log_softmax(-1)
    ours = score(load(base, enable_lora=True), token_ids, adapter=read(base, tuned))
    torch.testing.assert_close(ours, expected[range(len(ours)), token_ids[1:]], atol=1e-3, rtol=0)
    with pytest.raises(creche.InvalidRequestError, match="only the vision tower"):
        read(base, save_adapter(base, tmp_path / "eyes", kind=BOTH, target_modules=["fc1"]))


def test_a_template_of_the_processor_that_reads_only_parts_is_given_text_and_no_image(tmp_path):
    template = (
        "{% for m in messages %}{% for part in m['content'] %}[{{ part['text'] }}]{% endfor %}{% endfor %}"
    )
    (save_tokenizer(tmp_path) / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = HubTokenizer(tmp_path)
    assert tokenizer.render(Chat([{"role": "user", "content": "Hello"}])) == "[Hello]"
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(creche.InvalidRequestError, match="takes no images"):
        tokenizer.render(Chat([{"role": "user", "content": [image]}]))
