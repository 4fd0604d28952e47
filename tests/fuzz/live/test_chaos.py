import signal
import subprocess
from collections import Counter
from functools import partial

import attrs
import psutil
import pytest
import trio
from click.testing import CliRunner

from creche.cli import main
from creche.cli.serve import serve
from creche.engine.control.adapters import Adapters
from creche.engine.memory.lease import Lease
from creche.fuzz import SimulatedHardware
from creche.fuzz.live import bystander, chaos
from creche.fuzz.live.everything import everything_for
from creche.fuzz.live.spawn import DEFAULT_ARGS, is_alive
from creche.fuzz.live.target import open_target
from creche.fuzz.live.vitals import ALLOWANCES, MIB, Vitals
from creche.fuzz.simulator import model
from creche.http import exchange
from creche.nursery import open_plain_nursery
from support import MODEL
from support.adapters import read
from support.servers import CRECHE, metric, simulated_server
from support.simulated import until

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


@pytest.fixture(scope="module")
def extras(tiny_llama):
    with everything_for(str(tiny_llama)) as made:
        yield made


def test_a_spawned_servers_stored_responses_cannot_pass_for_a_leak(tiny_llama):
    with serve.make_context("serve", [str(tiny_llama), *DEFAULT_ARGS]) as context:
        assert context.params["max_stored_bytes"] < ALLOWANCES["server MiB"][1] * MIB


def test_everything_is_made_of_flags_and_adapters_that_the_server_takes(extras, tiny_llama):
    with serve.make_context("serve", [str(tiny_llama), *extras.flags]) as context:
        assert (context.params["data_parallel_size"], context.params["enable_lora"]) == (2, True)
    assert len({read(tiny_llama, path).digest for path in extras.adapter_paths}) == 3


@pytest.mark.parametrize("replaces", [True, False])
async def test_witnesses_on_adapters_notice_one_that_was_not_replaced(extras, monkeypatch, replaces):
    async def keep_the_old(self, name, source, *, replace):
        if not replace:
            await load(self, name, source, replace=False)

    load = Adapters.load
    monkeypatch.setattr(Adapters, "load", load if replaces else keep_the_old)
    monkeypatch.setattr(chaos, "ADAPTER_INTERVAL_S", 0.05)
    http = {"tenants": extras.flags[extras.flags.index("--tenants") + 1], "api_key": (extras.api_key,)}
    options = {"enable_lora": True, "max_loras": 2, "data_parallel_size": 2, "max_num_queued_reqs": 24}
    async with (
        simulated_server(
            SimulatedHardware(4000, step_ticks=0, tokens_per_tick=99), http=http, **options
        ) as server,
        open_target(server.url, None, extras.api_key) as target,
    ):
        simulated = attrs.evolve(extras, adapter_paths=["adapter/1", "adapter/2", "adapter/3"])
        run = chaos.Chaos(target, None, seed=0, extras=simulated)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(run.run, 600, 2)
            await until(lambda: run.changes.num_tries >= 10 and run.adapted.num_tries >= 10)
            await until(lambda: replaces or run.adapted.num_failures)
            nursery.cancel_scope.cancel()
        metrics = (await server.client.get("/metrics")).text
    assert [check for check in run.checks if check.num_failures] == ([] if replaces else [run.adapted])
    assert all(metric(metrics, "creche:tenant_requests_total", tenant=name) for name in ("heavy", "guest"))


@pytest.mark.model
def test_the_real_model_survives_kills_and_freezes():
    flags = ["--num-gpu-blocks-override", "48", "--num-scheduler-steps", "8", "--preemption-mode", "swap"]
    command = [*CRECHE, "chaos", "--spawn", MODEL, "--time", "20", "--", *flags, "--swap-space", "0.1"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    summary, *lines = done.stdout.splitlines()
    assert (done.returncode, [line[:4] for line in lines]) == (0, ["PASS"] * 7 + ["SKIP"])
    assert " 0 " not in summary
    assert summary.endswith("/v1/completions /v1/chat/completions /v1/responses /v1/messages")


@pytest.mark.model
def test_a_run_that_is_terminated_takes_its_server_with_it(tiny_llama):
    command = [*CRECHE, "chaos", "--spawn", str(tiny_llama), "--server-log", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        assert any("Serving" in line for line in run.stdout)
        (server,) = psutil.Process(run.pid).children()
        run.terminate()
    assert run.returncode == 128 + signal.SIGTERM and not is_alive(server)


def test_a_slow_leak_shows_and_warm_up_or_noise_does_not():
    vitals = Vitals()
    for number in range(600):
        vitals.record("server MiB", 500 + number / 20)
        vitals.record("children MiB", min(300 + 10 * number, 900))
        vitals.record("descriptors", 30 + number * 7 % 20)
    assert vitals.growing() == ["server MiB"]


async def hog_verdicts(monkeypatch):
    """Every hog, but small. How long a bystander waits is for a quiet machine to show, so it is not judged."""
    monkeypatch.setattr(chaos, "find_hogs", lambda target, scale=1 / 200: bystander.find_hogs(target, scale))
    monkeypatch.setattr(bystander, "HOG_S", 0.5)
    monkeypatch.setattr(bystander, "AFTERMATH_S", 0)
    async with simulated_server(
        SimulatedHardware(4000, step_ticks=0, tokens_per_tick=99), http={"tool_call_parser": "hermes"}
    ) as server:
        args = ["chaos", server.url, "--time", "0.1", "--hogs"]
        return (await trio.to_thread.run_sync(partial(CliRunner().invoke, main, args))).stdout


async def test_hogs_are_sent_and_one_that_gets_a_500_is_reported(monkeypatch):
    monkeypatch.setattr("creche.http.exchange.parse_body", partial(parse_or_fail, exchange.parse_body))
    report = await hog_verdicts(monkeypatch)
    assert "FAIL  hogs are served or refused, and bystanders served: 1 of 24 did not; stop strings" in report
    assert "PASS  no hog grows the server by more than its budget (24)" in report


def parse_or_fail(parse, fields, kind):
    return parse(fields, kind) if "stop" not in fields else 1 / 0


@pytest.mark.parametrize("delay_s, twin_delay_s, is_slow", [(0.2, 0, False), (0.3, 0, True), (2, 1.9, False)])
def test_a_hog_is_slow_by_what_it_adds_to_its_twin(delay_s, twin_delay_s, is_slow):
    assert bystander.Cost("", Counter(), None, delay_s, 0, 1, twin_delay_s).is_slow == is_slow
