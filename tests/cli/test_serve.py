import json
import socket
import subprocess
import sys
from pathlib import Path

import click
import httpx
import psutil
import pytest

import creche
from creche.cli.serve import serve
from creche.http.options import ServerOptions
from support.servers import CRECHE, server_process


def parse(line):
    return serve.make_context("serve", line.split()).params


def test_flags_take_the_spellings_of_vllm():
    values = parse("--enable_chunked_prefill False --max_num_seqs=10 --no-enable-prefix-caching m")
    assert (values["enable_chunked_prefill"], values["enable_prefix_caching"]) == (False, False)
    assert (values["max_num_seqs"], values["model_argument"]) == (10, "m")
    assert parse("--disable-async-output-proc m")["disable_async_output_proc"] is True
    assert parse("--model m --enable-prefix-caching=false")["enable_prefix_caching"] is False
    assert (parse("m")["host"], parse("m")["port"]) == ("127.0.0.1", 8000)


@pytest.mark.parametrize(
    "args, message",
    [
        ("/no/such/folder --port 0", "neither a folder nor a hub name"),
        ("{model} --port {busy}", "cannot listen on 127.0.0.1:"),
        ("{model} --port 0 --num-gpu-blocks-override 99999999999", "not enough memory"),
        ("{model} --port 0 --max-model-len 513", "the model's context is 512"),
        ("{model} --port 0 --max-model-len 500 --num-gpu-blocks-override 4", "the pool holds 64"),
        ("{model} --port 0 --dtype int3", "--dtype must be one of"),
    ],
)
@pytest.mark.slow
def test_a_server_that_cannot_start_says_why_in_one_line(tiny_llama, args, message):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        args = args.format(model=tiny_llama, busy=busy.getsockname()[1]).split()
        done = subprocess.run([*CRECHE, "serve", *args], capture_output=True, text=True, timeout=120)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line) == (1, True), line


def test_the_page_of_options_is_up_to_date():
    docs = Path(__file__).parents[2] / "docs"
    generated = subprocess.check_output([sys.executable, docs / "generate_options.py"], text=True)
    assert generated == (docs / "options.md").read_text()


def test_sizes_lists_and_json():
    values = parse(
        'm --max-model-len 1K --max-num-seqs 0.5k --served-model-name a b --hf-overrides {"x":1} -tp 1'
    )
    assert (values["max_model_len"], values["max_num_seqs"]) == (1024, 500)
    assert (values["served_model_name"], values["hf_overrides"]) == (("a", "b"), {"x": 1})
    values = parse('--served-model-name a m --allowed-origins ["http://a"] --max-model-len auto')
    assert (values["model_argument"], values["allowed_origins"], values["max_model_len"]) == (
        "m",
        ("http://a",),
        None,
    )


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_reads_like_its_flags_and_the_command_line_wins(tmp_path, encoding, newline):
    lines = ["model: m", "port: 1", "max_model_len: 2k", "enable-prefix-caching: no", "revision: 1.10", "seed:"]
    lines += ["served-model-name: [a, b]", "hf-overrides: {x: 1}"]
    (tmp_path / "c.yaml").write_bytes(newline.join(lines).encode(encoding))
    flags = "--model m --port 2 --max-model-len 2000 --no-enable-prefix-caching"
    flags += ' --revision 1.10 --hf-overrides {"x":1}'
    assert parse(f"--port 2 --config {tmp_path}/c.yaml") == parse(f"{flags} --served-model-name a b")


@pytest.mark.parametrize(
    "line, config, message",
    [
        ("m --max-num-seq 1", "", "did you mean --max-num-seqs"),
        ("m", "max_modle_len: 1", "no key 'max-modle-len'; did you mean --max-model-len"),
        ("m", "port: 1\nport: 2", "line 2: port is given twice"),
        ("m", "api-key: [secret", "line 1: expected"),
        ("m --port", "", "--port takes one value"),
        ("m --enable-sleep-mode", "", "does not have: sleep mode"),
        ("m -pp 2", "", "pipeline parallelism"),
    ],
)
def test_a_wrong_flag_or_key_says_what_to_do(tmp_path, line, config, message):
    (tmp_path / "c.yaml").write_text(config)
    with pytest.raises(click.ClickException, match=message) as caught:
        parse(f"{line} --config {tmp_path}/c.yaml")
    assert "secret" not in str(caught.value)


@pytest.mark.model
def test_a_vllm_command_line_serves_with_notices(tiny_llama, tmp_path):
    (tmp_path / "config.json").write_text((tiny_llama / "config.json").read_text())
    flags = "--gpu-memory-utilization 0.95 --enforce-eager --trust-remote-code --disable-custom-all-reduce"
    flags += (
        " --seed 42 --dtype half --load-format dummy --generation-config vllm --enable_chunked_prefill False"
    )
    more = [
        "--tokenizer",
        str(tiny_llama),
        "--hf-overrides",
        '{"max_position_embeddings": 99}',
        "--chat-template",
    ]
    template = "{{ messages[0].content if messages[0].role == 'user' else messages.__class__.__mro__ }}"
    with server_process(str(tmp_path), *flags.split(), *more, template) as server:
        user, other = (
            httpx.post(
                f"{server.url}/v1/chat/completions",
                json={"messages": [{"role": role, "content": "abc"}], "ignore_eos": True},
                timeout=60,
            )
            for role in ("user", "other")
        )
    assert (user.json()["usage"]["prompt_tokens"], user.json()["usage"]["total_tokens"]) == (3, 99)
    assert (other.status_code, "unsafe" in other.text) == (400, True)
    assert sum("no effect" in line or "no difference" in line for line in server.log) == 3


@pytest.mark.model
def test_with_json_logs_every_line_is_an_object_and_each_request_has_one(tiny_llama):
    with server_process(str(tiny_llama), "--log-format", "json", "--disable-custom-all-reduce") as server:
        body = {"prompt": "a private prompt", "max_tokens": 3, "ignore_eos": True, "request_id": 'a"\nb'}
        httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)
        server.process.terminate()
        server.process.wait()
    (entry,) = [entry for entry in map(json.loads, server.log) if "outcome" in entry]
    expected = {"request_id": 'a"\nb', "outcome": "finished", "num_prompt_tokens": 16, "num_tokens": 3}
    assert expected.items() <= entry.items() and "private" not in "".join(server.log)
    assert 0 <= entry["queue_s"] <= entry["first_token_s"] <= entry["duration_s"]

    failed = subprocess.run([*CRECHE, "serve", "m", "--port=-1", "--log-format=json"], capture_output=True)
    assert (failed.returncode, json.loads(failed.stderr)["level"]) == (1, "CRITICAL")


@pytest.mark.model
def test_the_servers_own_process_holds_no_torch(real_server):
    server = psutil.Process(real_server.process.pid)
    holders = [p for p in (server, *server.children()) if any("libtorch" in m.path for m in p.memory_maps())]
    assert holders and server not in holders


def test_a_key_in_the_environment_is_one_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "my long passphrase\n")
    monkeypatch.setenv("CRECHE_ADMIN_KEY", "root key\r\n")
    assert (parse("m")["api_key"], parse("m")["admin_key"]) == (("my long passphrase",), "root key")
    assert parse("m --api-key a b")["api_key"] == ("a", "b")
    monkeypatch.setenv("VLLM_API_KEY", " ")  # which must not mean that there is no key
    with pytest.raises(creche.StartupError, match="--api-key"):
        ServerOptions(api_key=parse("m")["api_key"])
