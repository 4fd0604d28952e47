import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from creche.fuzz import run_seeded
from creche.fuzz.simulator.campaign import Case, run_case
from creche.fuzz.simulator.incidents import INCIDENTS
from support.servers import CRECHE


def test_the_seed_decides_the_order_of_tasks():
    """If this fails, trio has moved the private names that seeding.py uses."""

    async def race():
        order = []

        async def runner(number):
            order.append(number)

        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(runner, number)
        return tuple(order)

    assert len({run_seeded(race, 1) for _ in range(5)}) == 1
    assert len({run_seeded(race, seed) for seed in range(5)}) == 5


@pytest.mark.slow
def test_a_seed_gives_one_trace_in_any_process():
    script = (
        "import sys; from creche.fuzz.simulator.campaign import *\n"
        "print([run_scenario(Case(seed).scenario()).trace_hash for seed in range(12)])\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    outputs = [
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": hash_seed})
        for hash_seed in "12"
    ]
    assert outputs[0] == outputs[1]
    assert len(set(outputs[0].split())) == 12


@pytest.mark.slow
def test_fixed_seeds_are_clean_and_reach_every_rare_situation():
    done = subprocess.run([*CRECHE, "fuzz", "--seeds", "300"], capture_output=True, text=True)
    print(done.stdout)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "No violation.")
    assert "never" not in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("seed", [362, 8911, 15281])
def test_a_later_seed_that_found_a_bug_is_clean(seed):
    assert run_case(Case(seed)).failure is None


@pytest.mark.slow
def test_cancelling_at_every_checkpoint_is_clean():
    tally = run_case(Case(1, small=True))
    assert tally.failure is None and tally.num_runs > 100


@pytest.mark.parametrize("incident", INCIDENTS)
@pytest.mark.slow
def test_an_incident_cannot_happen(incident):
    for seed in range(3):
        tally = run_case(Case(seed, incident))
        assert tally.failure is None
        assert not tally.reached["the watchdog fired"], "a slow prefill is not a hang"


def test_the_example_for_embedders_passes():
    example = Path(__file__).parents[3] / "examples/test_with_faults.py"
    assert subprocess.run([sys.executable, example], capture_output=True, text=True).stdout == "Passed.\n"


@pytest.mark.slow
def test_the_engine_does_not_depend_on_its_assertions():
    subprocess.run([sys.executable, "-O", "-m", "creche", "fuzz", "--seeds", "5", "--jobs", "1"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("jobs, signum", [("1", signal.SIGINT), ("2", signal.SIGTERM)])
def test_a_run_that_is_stopped_says_how_far_it_got(jobs, signum):
    program = f"""
import os, signal
from creche.cli import main
from creche.fuzz.simulator import campaign

def run_cases(*arguments, run=campaign.run_cases):
    tallies = run(*arguments)
    try:
        yield next(tallies)
        os.kill(os.getpid(), {signum:d})
        yield from tallies
    finally:
        tallies.close()

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
campaign.run_cases = run_cases
main(["fuzz", "--scenario", "zombies", "--jobs", "{jobs}"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr.split()) == (1, ["Aborted!"])
    assert "\n1 seeds, " in done.stdout
