"""What becomes of vLLM's command lines. Nothing here starts a server."""

import shlex
import subprocess
import sys
from pathlib import Path

import attrs
import click
import pytest
import yaml

from creche import Options
from creche.cli import vllm_flags
from creche.cli.findings import current_findings
from creche.cli.flags import values_for
from creche.cli.serve import serve
from creche.cli.vllm_flags import idle, lacking
from creche.http.options import ServerOptions

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures/vllm"
VLLM_FLAGS = [line.split() for line in (FIXTURES / "flags.txt").read_text().splitlines()[1:]]
RECIPES = yaml.safe_load((FIXTURES / "recipes.yaml").read_text())
OURS = [param.opts[0] for param in serve.params]


def parse(line):
    return serve.make_context("serve", shlex.split(line)).params


def options(flags):
    return Options(**values_for(Options, parse(f"m {flags}")))


def findings(flags):
    with serve.make_context("serve", shlex.split(f"m {flags}")):
        return current_findings()


def problems(line):
    try:
        parse(line)
    except click.ClickException as error:
        lines = error.message.split("\n  ")
        return lines[1:] or lines
    return []


def test_every_flag_of_vllm_is_sorted_once():
    listed = [*OURS, *vllm_flags.NAMES]
    listed += [name for group in idle.GROUPS for name in group.names if idle.REASONS[name] != group.reason]
    assert len(VLLM_FLAGS) == 348
    assert [name for _, name, *_ in VLLM_FLAGS if name not in listed] == []
    assert [name for name in listed if listed.count(name) > 1] == []
    assert len(lacking.FLAGS) == len(" ".join(lacking.FEATURES.values()).split())


def test_a_switch_of_vllm_never_takes_the_model_for_its_value_and_any_other_flag_takes_one():
    switches = {param.opts[0] for param in serve.params if getattr(param, "is_flag", False)}
    switches |= vllm_flags.SWITCHES
    assert [name for kind, name, *_ in VLLM_FLAGS if (kind == "switch") != (name in switches)] == []
    assert parse("--enable-eplb --no-enable-lora --max-lora-rank 64 m")["model_argument"] == "m"


def test_a_short_flag_is_its_long_one():
    for _, name, *others in VLLM_FLAGS:
        for other in others:
            assert problems(f"m {other}=0.5") == problems(f"m {name}=0.5")
    assert options("-tp 2 -q int8") == Options(tensor_parallel_size=2, quantization="int8")


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe["line"].split()[0])
def test_a_public_recipe_is_taken_or_told_what_creche_lacks(tmp_path, recipe):
    (tmp_path / "c.yaml").write_text(recipe.get("config", ""))
    found = problems(recipe["line"].replace("{config}", f"{tmp_path}/c.yaml"))
    for parser in recipe.get("parsers", ()):
        found.remove(next(problem for problem in found if problem.endswith(f"not {parser!r}")))
    assert len(found) == len(recipe.get("lacks", ())), found
    for problem, feature in zip(found, recipe.get("lacks", ()), strict=True):
        assert f"asks for what creche does not have: {feature}" in problem


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--disable-prefix-caching", {"enable_prefix_caching": False}),
        ("--no-disable-prefix-caching --enable-log-stats", {}),
        ("--dtype float", {"dtype": "float32"}),
        ("--kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        (
            "--kv-cache-dtype-skip-layers 0 sliding_window",
            {"kv_cache_dtype_skip_layers": ("0", "sliding_window")},
        ),
        ("--kv-cache-dtype-skip-layers '[0, 2]'", {"kv_cache_dtype_skip_layers": ("0", "2")}),
        ("--quantization auto_awq", {"quantization": "awq"}),
        ("-q auto_gptq --load-format fastsafetensors", {"quantization": "gptq", "load_format": "safetensors"}),
        ("--max-logprobs -1 --logprobs-mode raw_logits", {"max_logprobs": -1, "logprobs_mode": "raw_logits"}),
        ("--hf-token hf_abc", {"hf_token": "hf_abc"}),
        ("--hf-token --seed 1", {"seed": 1}),
        ("--max-model-len 32_768", {"max_model_len": 32768}),
        ("--max-model-len None --quantization ''", {}),
        ("--tensor-parallel 2", {"tensor_parallel_size": 2}),
        ("--device-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("--max-num-active-seqs 8 --max-num-seqs 9", {"max_num_seqs": 8}),
        ("--max-num-scheduled-tokens 99 --max-num-batched-tokens 64", {"max_num_batched_tokens": 64}),
        ("--max-num-batched-tokens 128K", {"max_num_batched_tokens": 65536}),
        ("--override-generation-config.top_k=5", {"override_generation_config": {"top_k": 5}}),
        ("--default-chat-template-kwargs '{\"a\": false}'", {"default_chat_template_kwargs": {"a": False}}),
    ],
)
def test_a_spelling_of_vllm_sets_our_option(flags, expected):
    assert attrs.asdict(options(flags)) == attrs.asdict(Options()) | expected


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--hf-overrides.x 1", {"x": 1}),
        ("--hf_overrides.a_b.c=1.5 --hf-overrides.a_b.d yarn", {"a_b": {"c": 1.5, "d": "yarn"}}),
        ("--hf-overrides.x 4k --hf-overrides.y False --hf-overrides.z -1", {"x": 4000, "y": False, "z": -1}),
        ("--hf-overrides.x+ a --hf-overrides.x+=b,c", {"x": ["a", "b", "c"]}),
        ("--hf-overrides.x.a 1 --hf-overrides.x '{\"b\": 2}'", {"x": {"a": 1, "b": 2}}),
        ("--hf-overrides.x 1 --hf-overrides '{\"y\": 2}'", {"x": 1}),
        ('--rope-theta 1e6 --hf-overrides \'{"rope_theta": 5, "x": 1}\'', {"rope_theta": 1e6, "x": 1}),
        ("--rope-scaling '{\"factor\": 2}' --hf-overrides.x 1", {"rope_scaling": {"factor": 2}, "x": 1}),
        ("--rope-theta 5 --hf-overrides None --rope-scaling None", {"rope_theta": 5}),
        ("--rope-scaling.factor 2", {"rope_scaling": {"factor": 2}}),
    ],
)
def test_dotted_keys_and_the_rope_flags_build_the_overrides(flags, expected):
    assert options(flags).hf_overrides == expected


def test_a_config_file_takes_grouped_digits_and_dotted_and_nested_keys(tmp_path):
    lines = ["max_model_len: 32_768", "hf-token: true", "disable-prefix-caching: true", "enable-lora: false"]
    lines += ["hf_overrides.a_b.c: 32_768", "hf-overrides.d: [x]", "hf-overrides.e: '1'", "hf-overrides.f: no"]
    lines += ["rope-scaling: {factor: 2}", "override-generation-config:", "  a:", "    b: 1_000"]
    (tmp_path / "c.yaml").write_text("\n".join(lines))
    overrides = {"a_b": {"c": 32768, "g": 2}, "d": ["x"], "e": "1", "f": False, "rope_scaling": {"factor": 2}}
    assert options(f"--config {tmp_path}/c.yaml --hf-overrides.a_b.g 2") == Options(
        max_model_len=32768,
        enable_prefix_caching=False,
        hf_overrides=overrides,
        override_generation_config={"a": {"b": 1000}},
    )


@pytest.mark.parametrize(
    "flags, parser",
    [
        ("--enable-reasoning", None),
        ("--enable-reasoning --reasoning-parser qwen3", "qwen3"),
        ("--no-enable-reasoning", "none"),
        ("--structured-outputs-config.reasoning_parser qwen3", "qwen3"),
        ("--reasoning-config.reasoning_parser qwen3 --reasoning-parser deepseek_r1", "deepseek_r1"),
    ],
)
def test_each_way_to_ask_for_reasoning_picks_the_parser(flags, parser):
    assert parse(f"m {flags}")["reasoning_parser"] == parser


def test_request_logs_can_be_asked_for_in_vllms_newer_words():
    assert parse("m --no-enable-log-requests")["disable_log_requests"] is True
    assert parse("m --enable-log-requests")["disable_log_requests"] is False


@pytest.mark.parametrize(
    "flags",
    [
        "-O3",
        "-O 3",
        "-O.level=3",
        "-cc.pass_config.fuse_allreduce_rms true",
        "--compilation-config 3",
        "--cudagraph-capture-sizes 1 2 4",
        "--max-cpu-loras 64",
        "--disable-lora-bias",
        "--dtype half --lora-dtype float16",
        "--fingerprint-mode hash",
        "--cpu-offload-gb 0.0",
        "--speculative-config None",
        "-sc.method eagle3",
        "--allowed-methods '[ \"*\" ]'",
        "--ssl-cert-reqs 0",
        "--kv-cache-dtype fp8 --calculate-kv-scales",
        "--revision Abc --tokenizer-revision Abc",
        '--structured-outputs-config \'{"backend": "xgrammar", "enable_in_reasoning": false}\'',
        "-ac.backend FLASH_ATTN",
    ],
)
def test_a_flag_that_asks_for_nothing_gets_one_notice(flags):
    (notice,) = findings(flags).notices
    assert "makes no difference" in notice


@pytest.mark.parametrize(
    "flags, feature",
    [
        ("--enable-lora --lora-target-modules q_proj", "a part of each adapter"),
        ("--lora-dtype float16", "a type for adapters"),
        ("--fingerprint-mode custom --fingerprint-value x", "a system_fingerprint that is chosen"),
        ("-ep", "expert parallelism"),
        ("--ssl-cert-reqs 2", "TLS client certificates"),
        ("--middleware a.b", "middleware"),
        ("--allowed-methods '[\"GET\"]'", "CORS"),
        ("--kv-cache-dtype nvfp4", "a KV type"),
        ("--revision a --tokenizer-revision b", "a revision apart"),
        ("--revision a --tokenizer t --tokenizer-revision a", "a revision apart"),
        ("--structured-outputs-config.enable_in_reasoning true", "grammars that apply to reasoning"),
        ("--structured-outputs-config.new_key 1", "other settings of grammars"),
        ("-ac.use_non_causal true", "not causal"),
        ("--logprobs-mode processed_logits", "logprobs taken after"),
        ("--quantization bitsandbytes", "that quantization"),
    ],
)
def test_a_flag_that_asks_for_what_creche_lacks_names_the_feature(flags, feature):
    (problem,) = problems(f"m {flags}")
    assert feature in problem.partition("does not have: ")[2]


def test_adapters_are_named_in_any_of_vllms_forms_or_by_a_dict(tmp_path):
    wanted, as_json = {"a": "p=1", "b": "q"}, '{"name": "b", "path": "q", "base_model_name": "m"}'
    (tmp_path / "c.yaml").write_text("lora-modules:\n  - a=p=1\n  - name: b\n    path: q")
    lines = [
        f"--lora-modules {words}" for words in ("a=p=1 b=q", f"a=p=1 '{as_json}'", f"'[\"a=p=1\", {as_json}]'")
    ]
    for flags in *lines, f"--config {tmp_path}/c.yaml":
        assert options(f"--enable-lora {flags}").adapter_sources == wanted
    for given in {"a": "p=1", "b": Path("q")}, ["a=p=1", "b=q"]:
        assert Options(enable_lora=True, lora_modules=given).adapter_sources == wanted
    assert options("--lora-modules ''") == Options()


@pytest.mark.parametrize(
    "flags, words",
    [
        ("a=p", "needs --enable-lora"),
        ("a=p a=q --enable-lora", "'a' more than once"),
        *(
            (f"'{item}' --enable-lora", "NAME=PATH")
            for item in ("p", "a=", "=p", '{"name": "a=b", "path": "p"}')
        ),
        ("""'{"name": "a", "path": "p=1", "rank": 2}' --enable-lora""", "NAME=PATH"),
    ],
)
def test_a_mistake_in_naming_adapters_is_refused(flags, words):
    (problem,) = problems(f"m --lora-modules {flags}")
    assert problem.startswith("--lora-modules") and words in problem


def test_every_problem_is_reported_at_once(tmp_path):
    (tmp_path / "c.yaml").write_text("prot: 1\nswap-space: -1")
    flags = "--wrong 1 --grpc --port 70000 --max-num-seqs many --tool-call-parser nobodys --dtype int3"
    flags += " --rope-scaling yarn --hf-overrides [] --seed -tp 2 --distributed-executor-backend uni"
    found = problems(f"m {flags} --config {tmp_path}/c.yaml")
    expected = (
        "--wrong 'prot' gRPC 70000 many nobodys int3 --rope-scaling --hf-overrides --seed --swap-space uni"
    )
    assert [sum(word in problem for problem in found) for word in expected.split()] == [1] * len(found)


def test_a_missing_model_is_reported_with_the_rest():
    assert [problem.split()[0] for problem in problems("--port -1")] == ["name", "--port"]


@pytest.mark.parametrize(
    "typed, suggestion",
    [
        ("--disable-prefix-cache", "--disable-prefix-caching"),
        ("--dissable-prefix-caching", "--disable-prefix-caching"),
        ("--no-prefix-caching", "--disable-prefix-caching"),
        ("--prefix-caching", "--enable-prefix-caching"),
        ("--disable-enforce-eager", "--no-enforce-eager"),
        ("--enable-log-stat", "--enable-log-stats"),
        ("--tp", "--tensor-parallel-size"),
        ("--ssl-cert", "--ssl-certfile"),
        ("--min-model-len", None),
        ("--no-max-model-length", None),
        ("--enable-loras", "--enable-lora"),
        ("--enable-sleep-modes", None),
        ("--pipeline-paralel-size", None),
        ("--enable-everything", None),
    ],
)
def test_a_suggestion_is_never_an_opposite_or_a_refused_flag(typed, suggestion):
    hint = f"; did you mean {suggestion}?" if suggestion else ""
    assert problems(f"m {typed}") == [f"there is no flag {typed}{hint}"]


@pytest.mark.parametrize(
    "flags",
    [
        "--api-kye=hunter2",
        "--api-kye hunter2",
        "--api-key -hunter2",
        "--admin-key a hunter2",
        f"--hf-token {'hunter2' * 1000}",
        '--kv-transfer-config \'{"password": "hunter2"}\'',
        "--model-loader-extra-config.key hunter2",
    ],
    ids=lambda flags: flags[:30],
)
def test_a_problem_never_shows_a_secret(flags):
    found = problems(f"m {flags}")
    assert found and "hunter2" not in "".join(found)


@pytest.mark.parametrize("name", ["api_key", "admin_key", "ssl_certfile"])
def test_an_empty_value_never_turns_a_protection_off(name):
    assert name in attrs.fields_dict(ServerOptions) and problems(f"m --{name} ''")


def test_the_page_of_flags_is_up_to_date():
    generated = subprocess.check_output([sys.executable, ROOT / "docs/generate_flags.py"], text=True)
    assert generated == (ROOT / "docs/flags.md").read_text()
