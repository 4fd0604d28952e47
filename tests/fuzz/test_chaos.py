import subprocess
from functools import partial

import pytest
import trio
from click.testing import CliRunner

from creche.cli import main
from creche.engine.memory.lease import Lease
from creche.fuzz import SimulatedHardware, chaos, model
from creche.fuzz.vitals import Vitals
from support import MODEL
from support.servers import CRECHE, simulated_server

pytestmark = pytest.mark.slow


async def verdicts():
    async with simulated_server(
        SimulatedHardware(4000, tokens_per_tick=16), http={"api_key": ("k",)}
    ) as server:
        args = ["chaos", server.url, "--time", "2", "--api-key", "k", "--clients", "16"]
        result = await trio.to_thread.run_sync(partial(CliRunner().invoke, main, args))
    return result.exit_code, [
        line.partition(":")[0] for line in result.stdout.splitlines() if "PASS" not in line
    ][1:]


async def test_a_sound_server_passes_every_check():
    assert await verdicts() == (0, [])


async def test_a_server_that_leaks_fails_the_gauges(monkeypatch):
    monkeypatch.setattr(chaos, "GRACE_S", 8)
    close = Lease.close
    monkeypatch.setattr(Lease, "close", lambda self: len(self.blocks) > 30 or close(self))
    assert await verdicts() == (1, ["FAIL  the gauges return to zero"])


async def test_a_server_whose_answers_drift_fails_the_witnesses(monkeypatch):
    calls, next_token = iter(range(10**9)), model.next_token
    monkeypatch.setattr(
        model,
        "next_token",
        lambda entries, recipe, steerer: next_token([*entries, next(calls)], recipe, steerer),
    )
    assert await verdicts() == (1, ["FAIL  witnesses get their solo answers"])


@pytest.mark.model
def test_the_real_model_survives_kills_and_freezes():
    flags = ["--num-gpu-blocks-override", "48", "--num-scheduler-steps", "8", "--preemption-mode", "swap"]
    command = [*CRECHE, "chaos", "--spawn", MODEL, "--time", "20", "--", *flags, "--swap-space", "0.1"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    summary, *lines = done.stdout.splitlines()
    assert (done.returncode, [line[:4] for line in lines]) == (0, ["PASS"] * 7)
    assert " 0 " not in summary


def test_a_slow_leak_shows_and_warm_up_or_noise_does_not():
    vitals = Vitals()
    for number in range(600):
        vitals.record("server MiB", 500 + number / 20)
        vitals.record("children MiB", min(300 + 10 * number, 900))
        vitals.record("descriptors", 30 + number * 7 % 20)
    assert vitals.growing() == ["server MiB"]
