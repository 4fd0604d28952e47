"""What a checkpoint's files and the flags say about pooling. No weights are read."""

import re

import pytest

import creche
from creche.engine.machine.sizing import GIB, size_up
from creche.engine.models.recognition import read_model_config
from support.pooling import save_modules, write_json

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
BERT = SIZES | {"model_type": "bert", "num_attention_heads": 2}
QWEN = BERT | {"model_type": "qwen3", "num_key_value_heads": 1, "max_position_embeddings": 131072}
CLASSIFIER = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"1": "good", "0": "bad"}}
SCORER = CLASSIFIER | {"id2label": {"0": "LABEL_0"}}
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.fixture
def read(tmp_path):
    def read(fields, **options):
        write_json(tmp_path / "config.json", fields)
        return read_model_config(tmp_path, options=creche.Options(**options))

    return read


@pytest.mark.parametrize(
    "pooling, method",
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, "last"),
        ({"pooling_mode_max_tokens": True}, "max"),
        ({"pooling_mode": "lasttoken", "include_prompt": False}, "last"),
        ({"pooling_mode": ["cls"]}, "cls"),
        ({}, "mean"),
    ],
)
def test_either_spelling_of_the_pooling_makes_even_a_causal_model_embed(tmp_path, read, pooling, method):
    save_modules(tmp_path, "Pooling", pooling=pooling)
    fields = QWEN | {"architectures": ["Qwen3ForCausalLM"]}
    config = read(fields)
    assert (config.pooler.task, config.pooler.method, config.pooler.activation) == ("embed", method, None)
    assert config.context_length == (131072 if method == "last" else 65536), "a whole prompt must fit a step"
    assert read(fields, runner="generate").pooler is None


def test_the_prompt_the_case_and_the_length_come_from_the_files(tmp_path, read):
    assert read(BERT | {"model_type": "roberta", "max_position_embeddings": 514}).context_length == 512
    modules = [("", "base.modules.transformer.Transformer"), ("p", "x.Pooling"), ("n", "x.Normalize")]
    write_json(
        tmp_path / "modules.json", [{"path": p, "type": f"sentence_transformers.{t}"} for p, t in modules]
    )
    write_json(tmp_path / "p/config.json", {})
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 10**30})
    assert read(BERT).context_length == 512
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 300})
    assert read(BERT).context_length == 300
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 128, "do_lower_case": True})
    prompts = {"prompts": {"query": "Q: ", "document": None}, "default_prompt_name": "query", "truncate_dim": 8}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    pooler = (config := read(BERT)).pooler
    assert (config.context_length, pooler.prefix, pooler.lowercase, pooler.width) == (128, "Q: ", True, 8)
    assert pooler.activation == "normalize"
    assert read(BERT, max_model_len=400).context_length == 512
    write_json(tmp_path / "p/config.json", {"include_prompt": False})
    with pytest.raises(creche.StartupError, match="include_prompt"):
        read(BERT)


@pytest.mark.parametrize(
    "fields, options, activation",
    [
        (BERT, {}, "normalize"),
        (BERT, {"pooler_config": {"normalize": False, "enable_chunked_processing": False}}, None),
        (CLASSIFIER, {}, "softmax"),
        (CLASSIFIER | {"problem_type": "multi_label_classification"}, {}, "sigmoid"),
        (SCORER, {}, "sigmoid"),
        (SCORER | {"problem_type": "regression"}, {}, None),
        (SCORER | {"sbert_ce_default_activation_function": IDENTITY}, {}, None),
        (SCORER | {"sentence_transformers": {"activation_fn": IDENTITY}}, {}, None),
        (SCORER | {"problem_type": "regression"}, {"pooler_config": {"use_activation": True}}, "sigmoid"),
    ],
)
def test_the_activation_follows_the_checkpoint_and_then_the_flag(read, fields, options, activation):
    assert read(fields, **options).pooler.activation == activation


def test_a_cross_encoder_has_its_labels_and_the_activation_that_it_was_saved_with(tmp_path, read):
    save_modules(tmp_path)
    settings = {"model_type": "CrossEncoder", "activation_fn": IDENTITY}
    write_json(tmp_path / "config_sentence_transformers.json", settings)
    pooler = read(CLASSIFIER).pooler
    assert (pooler.task, pooler.labels, pooler.activation) == ("classify", ("bad", "good"), None)


@pytest.mark.parametrize(
    "fields, options, complaint",
    [
        (BERT | {"model_type": "mpnet", "architectures": ["MPNetModel"]}, {}, "'mpnet'.*encoder among bert"),
        (BERT | {"model_type": "distilbert", "architectures": ["DistilBertForMaskedLM"]}, {}, "encoder among"),
        (CLASSIFIER | {"model_type": "deberta-v2"}, {}, "'deberta-v2'.*encoder among bert"),
        (BERT | {"position_embedding_type": "alibi"}, {}, "absolute positions"),
        (BERT | {"hidden_act": "mish"}, {}, "'mish'"),
        (BERT | {"architectures": ["BertForTokenClassification"]}, {}, "ForTokenClassification"),
        (BERT | {"quantization_config": {"quant_method": "awq", "bits": 4}}, {}, "4-bit encoders"),
        (BERT, {"runner": "generate"}, "is an encoder"),
        (BERT, {"model_impl": "transformers"}, "cannot pool"),
        (QWEN, {"runner": "generate", "convert": "embed"}, "cannot be combined"),
        (BERT, {"convert": "embed", "pooler_config": {"task": "classify"}}, "leave one out"),
        (BERT, {"pooler_config": {"pooling_type": "ALL"}}, "one of CLS, MEAN"),
        (BERT, {"pooler_config": {"logit_mean": 0.5}}, "cannot set logit_mean"),
        (BERT, {"pooler_config": {"dimensions": 65}}, "at most 64"),
        (BERT | {"matryoshka_dimensions": [8, 16]}, {"pooler_config": {"dimensions": 9}}, "one of 8, 16"),
        (SCORER, {"pooler_config": {"dimensions": 1}}, "classifies"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(read, fields, options, complaint):
    with pytest.raises(creche.StartupError, match=complaint):
        read(fields, **options)


@pytest.mark.parametrize(
    "kinds, pooling, complaint",
    [
        (["Pooling", "LayerNorm"], {}, "lists Transformer, Pooling, LayerNorm"),
        (["Dense"], {}, "lists Transformer, Dense"),
        (["Pooling"], {"pooling_mode_weightedmean_tokens": True}, "pools by weightedmean_tokens"),
        (["Pooling"], {"pooling_mode": ["cls", "mean"]}, "pools by cls and mean"),
        (["Pooling", "Dense"], {}, "2_Dense/config.json"),
    ],
)
def test_modules_that_would_be_left_out_are_refused(tmp_path, read, kinds, pooling, complaint):
    save_modules(tmp_path, *kinds, pooling=pooling)
    with pytest.raises(creche.StartupError, match=re.escape(complaint)):
        read(BERT)


def test_an_encoders_pool_takes_no_memory_and_has_room_for_every_slot(read):
    sizing = size_up(read(BERT), creche.Options(preemption_mode="swap", swap_space=0.1))
    assert (sizing.block_bytes, sizing.num_host_blocks) == (0, 0)
    assert sizing.num_blocks(GIB) == sizing.num_gpu_blocks(GIB, 0, GIB) == 256 * 512 // 16
