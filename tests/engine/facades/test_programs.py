"""`creche.LLM` in whole programs: how they end, and a Jupyter kernel."""

import subprocess
import sys
import time

import psutil
import pytest
from jupyter_client.manager import run_kernel

SIMULATED = """
import contextlib, creche, creche.fuzz, creche.engine.startup

@contextlib.asynccontextmanager
async def open_engine(model):
    async with creche.fuzz.open_simulated_engine() as engine:
        yield engine
    print("closed in order")

creche.engine.startup.open_engine = open_engine
llm = creche.LLM("m")
endless = creche.Sampling(max_tokens=4000, ignore_eos=True)
"""


@pytest.mark.parametrize(
    ("ending", "last_words"), [("", []), ("1 / 0", ["ZeroDivisionError: division by zero"])]
)
@pytest.mark.slow
def test_a_program_that_ends_in_mid_stream_closes_its_engine(ending, last_words):
    program = f"{SIMULATED}\nstream = llm.stream('one', endless)\nnext(stream)\n{ending}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr.splitlines()[-1:]) == ("closed in order\n", last_words)


@pytest.mark.model
def test_no_process_outlives_a_program_that_is_killed(tiny_llama):
    program = """if True:
        import sys, threading, creche
        made = []  # by a thread that ends, which must not take the engine's processes with it
        thread = threading.Thread(target=lambda: made.append(creche.LLM(sys.argv[1])))
        thread.start(), thread.join()
        (result,) = made[0].generate([1, 2, 3], creche.Sampling(max_tokens=4, ignore_eos=True))
        print(len(result.token_ids), flush=True)
        sys.stdin.read()
    """
    command = [sys.executable, "-c", program, tiny_llama]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "4\n"
        children = process.children(recursive=True)
        process.kill()
    assert len(children) >= 2
    deadline = time.monotonic() + 30
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_interrupting_a_jupyter_cell_frees_its_request_and_the_next_cell_runs(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    interrupted = """
def say_so_once(event, said=[]):
    if not said:
        said.append(print("generating", flush=True))

with llm.observe(say_so_once, only=[creche.events.Generated]):
    llm.generate("one", endless)
"""
    after = """
assert llm.status().requests == ()
assert len(llm.generate("one", creche.Sampling(max_tokens=4, ignore_eos=True))[0].token_ids) == 4
assert llm.status().blocks.held == 0
"""
    with run_kernel() as kernel:

        def run(cell):
            def interrupt_on_output(message):
                if "generating" in message["content"].get("text", ""):
                    kernel.parent.interrupt_kernel()

            reply = kernel.execute_interactive(
                cell, timeout=60, output_hook=interrupt_on_output, stop_on_error=False
            )
            return reply["content"].get("ename", "ok")

        assert [run(cell) for cell in (SIMULATED, interrupted, after)] == ["ok", "KeyboardInterrupt", "ok"]
