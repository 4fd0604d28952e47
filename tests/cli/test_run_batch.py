"""The command itself: its flags, its exit status, and a real kill."""

import json
import signal
import subprocess
import time
from importlib import import_module

import pytest
import trio
from click.testing import CliRunner

from creche.cli import main
from creche.cli.signals import until_signal
from support.batches import answers, line, rows_in, save
from support.servers import CRECHE

module = import_module("creche.cli.run_batch")  # in `creche.cli`, the command has its name


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Runs the command in this process, in a folder with an input."""
    monkeypatch.chdir(save(tmp_path, [line()]))
    monkeypatch.setattr(module, "run_and_exit", lambda main, values: main(values))
    return lambda args: CliRunner().invoke(main, ["run-batch", *args.split()])


@pytest.mark.parametrize(
    "args, words",
    [
        ("-i in.jsonl", "name both files"),
        ("-i https://example.invalid/in.jsonl -o out.jsonl", "-i takes a file"),
        ("-i in.jsonl -o -", "-o takes a file"),
        ("-i missing.jsonl -o out.jsonl", "cannot read missing.jsonl: No such file"),
        ("-i . -o out.jsonl", "must be a file"),
        ("-i in.jsonl -o .", "must be a file"),
        ("-i in.jsonl -o missing/out.jsonl", "cannot write missing/out.jsonl: No such file"),
        ("-i in.jsonl -o link.jsonl", "link.jsonl is the input"),
        ("-i in.jsonl -o out.jsonl --enable-metrics", "does not have: a metrics server"),
        ("-i in.jsonl --ouput-file out.jsonl", "did you mean --output-file?"),
    ],
)
def test_a_mistake_shows_before_the_model_is_looked_for(invoke, tmp_path, args, words):
    (tmp_path / "link.jsonl").hardlink_to(tmp_path / "in.jsonl")
    result = invoke(f"{args} --model ./no-such-model")
    assert result.exit_code and words in f"{result.output}{result.exception}"
    assert (tmp_path / "in.jsonl").read_text(encoding="utf-8") == line() + "\n"


def test_vllms_flags_are_taken_and_the_servers_have_no_effect(invoke, monkeypatch):
    calls = []
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setattr(module, "_run_batch", lambda *args: calls.append(args))
    invoke("m --input_file=a --output b -tp 2 --port 1 --output-tmp-dir c --no-enable-metrics --api-key k")
    ((model, input_path, output_path, values),) = calls
    assert (model, input_path.name, output_path.name, values["tensor_parallel_size"]) == ("m", "a", "b", 2)
    assert values["disable_log_requests"] and not {"api_key", "port"} & values.keys()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_cancels_the_work(signum):
    async def work():
        signal.raise_signal(signum)
        await trio.sleep_forever()

    assert await until_signal(work) == signum


@pytest.mark.model
def test_a_real_run_that_is_killed_goes_on_with_the_same_answers(tmp_path, tiny_llama):
    files = "-i", "in.jsonl", "-o", "out.jsonl"
    command = [*CRECHE, "run-batch", *files, "--model", str(tiny_llama), "--log-format", "json"]
    output = save(tmp_path, [*[line(max_tokens=40, ignore_eos=True)] * 60, "{oops"]) / "out.jsonl"

    def finish(*flags):
        result = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
        return result.returncode, json.loads(result.stderr.splitlines()[-1])

    with subprocess.Popen([*command, "--max-num-seqs", "1"], cwd=tmp_path) as process:
        while not (output.exists() and output.stat().st_size > 4000):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    # Take some rows away too, so that both runs answer those lines.
    written = output.read_bytes().split(b"\n")
    removed = [json.loads(data) for data in written[:3]]
    output.write_bytes(b"\n".join(written[3:]))

    code, summary = finish()
    assert (code, summary["num_answered"], summary["num_failed"], summary["num_left"]) == (0, 60, 1, 0)
    assert 3 * 40 < summary["num_tokens"] == 40 * (60 - len(written[3:-1])) < 40 * 60
    resumed = answers(rows_in(tmp_path))
    assert [row["line"] for row in resumed] == list(range(1, 62))
    assert [resumed[row["line"] - 1] for row in answers(removed)] == answers(removed)

    code, refusal = finish("--seed", "1")
    assert code == 1 and "other settings" in refusal["message"]
