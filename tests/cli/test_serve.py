import socket
import subprocess
import sys
from pathlib import Path

import pytest

from creche.cli.serve import serve
from support.servers import CRECHE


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
