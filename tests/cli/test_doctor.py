import json
import sys

import pytest
from click.testing import CliRunner

from creche.cli import main
from support.adapters import save_adapter

LLAMA_8B_AWQ = {
    "model_type": "llama",
    "torch_dtype": "float16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
}


def doctor(folder, monkeypatch, config, *flags, gib=16):
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(sys.modules["creche.cli.doctor"], "available_memory_bytes", lambda: gib * 2**30)
    result = CliRunner().invoke(main, ["doctor", str(folder), *flags])
    lines = (line.split(":", 1) for line in result.stdout.splitlines())
    return result, {label.strip(): finding.strip() for label, finding in lines}


def test_it_sizes_a_model_from_its_config_alone(tmp_path, monkeypatch):
    flags = "--enforce-eager", "--use-v2-block-manager", "--max-model-len", "32K", "--port", "1"
    result, report = doctor(tmp_path, monkeypatch, LLAMA_8B_AWQ, *flags)
    assert result.exit_code == 0
    assert report["Supported"] == "yes, on the native decoder"
    assert report["Back end"].startswith("cpu-")
    assert report["No effect"] == "--enforce-eager, --use-v2-block-manager"
    # 6.98 G weights in 4.25 bits, and two tables of 525 M in 16.
    assert report["Weights"] == "5.41 GiB, awq 4-bit"
    assert report["KV"] == "up to 4.92 GiB, float16, 128.0 KiB a token"
    assert report["Tokens that fit"].endswith(", and 32,768 in a request")


def test_it_finds_room_for_twice_the_tokens_in_8_bits(tmp_path, monkeypatch):
    _, report = doctor(tmp_path, monkeypatch, LLAMA_8B_AWQ, "--kv-cache-dtype", "fp8")
    assert report["KV"] == "up to 4.92 GiB, float8_e4m3fn, 64.0 KiB a token"


def test_it_counts_the_slots_for_adapters(tmp_path, monkeypatch):
    _, report = doctor(tmp_path, monkeypatch, LLAMA_8B_AWQ, "--enable-lora", "--max-loras", "8")
    assert report["Adapters"] == "up to 0.62 GiB, float16, 8 slots of rank 16"  # each has 41.9 M weights
    assert report["KV"].startswith("up to 4.61 GiB")


def test_it_checks_the_adapters_that_are_named(tiny_llama, tmp_path):
    flags = "--enable-lora", "--lora-modules", f"a={save_adapter(tiny_llama, tmp_path, r=20)}"
    result = CliRunner().invoke(main, ["doctor", str(tiny_llama), *flags])
    assert result.exit_code == 1 and "has rank 20, and --max-lora-rank is 16" in result.output
    assert "of rank 20, for every request" in CliRunner().invoke(main, ["doctor", str(tmp_path)]).output


def test_it_fails_if_the_model_does_not_fit(tmp_path, monkeypatch):
    result, report = doctor(tmp_path, monkeypatch, LLAMA_8B_AWQ, gib=4)
    assert (result.exit_code, report["Weights"]) == (1, "5.41 GiB, awq 4-bit")
    assert "not enough memory" in result.stderr


def test_it_says_why_a_model_is_not_supported(tmp_path, monkeypatch):
    result, report = doctor(tmp_path, monkeypatch, {"model_type": "mamba"})
    assert (result.exit_code, report["Supported"]) == (1, "no")
    assert "would mix requests" in result.stderr


def test_it_sizes_a_model_of_transformers_and_says_what_that_path_lacks(tmp_path, monkeypatch):
    result, report = doctor(tmp_path, monkeypatch, {"model_type": "gpt2"})
    assert result.exit_code == 0
    assert report["Weights"] == "0.61 GiB, float32"  # 124 M, and the head's own copy of 39 M
    assert "last bits" in report["Note"]


@pytest.mark.parametrize(
    "flags, task",
    [
        ([], "classify, 2 labels, cls pooling, then softmax"),
        (["--task", "embed"], "embed, 768 dimensions, cls pooling, then normalize"),
        (
            ["--override-pooler-config", '{"pooling_type": "MEAN"}'],
            "classify, 2 labels, mean pooling, then softmax",
        ),
    ],
)
def test_it_says_what_an_encoder_is_for(tmp_path, monkeypatch, flags, task):
    config = {"model_type": "bert", "vocab_size": 30522, "architectures": ["BertForSequenceClassification"]}
    result, report = doctor(tmp_path, monkeypatch, config, *flags)
    assert (result.exit_code, report["Task"], report["Tokens that fit"]) == (0, task, "512 in a request")
    assert report["KV"].startswith("none")
