"""Checks the GPU path with no network, on a Llama 3.1 8B with made-up weights: make gpu-check ARGS="[PHASE]..."

Each phase runs in a process of its own, and prints its figures as it goes. By default all run, in this order:

\b
compile    every kernel, on all cores: no spills, and within shared memory
tests      tests/gpu, in several processes
reference  logprobs against transformers, on two layers
company    the same bits alone and among 7 to 250 others
restart    the same bits when the worker is killed, and the pause
speed      the targets, against the card's own limits
tune       better tiles for kernels/gpu/tuned.py

It exits with 1 if an answer is wrong or a phase does not finish, and with 3 if it only misses a speed.
"""

import gc
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pkgutil import resolve_name

import click
from gpu.setting import ON_A_GPU, REHEARSAL, ROOT, Verdicts

from creche.engine.machine.gpus import find_gpu

PHASES = {  # each with the most seconds that it may take
    "compile": ("gpu.compiling:check", 90),
    "tests": ("gpu.testing:check", 200),
    "reference": ("gpu.answers:check_reference", 120),
    "company": ("gpu.answers:check_company", 150),
    "restart": ("gpu.answers:check_restart", 150),
    "speed": ("gpu.speed:check", 200),
    "tune": ("gpu.tuning:tune", 90),
}
ABOUT_SPEED = ("speed", "tune")
MISSED = 3


def run_apart(name, limit_s, rehearse):
    """The phase's exit status, or None if it ran out of time."""
    command = [
        sys.executable,
        "-u",
        __file__,
        name,
        "--here",
        "--seconds",
        str(limit_s),
        *["--rehearse"] * rehearse,
    ]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
        try:
            return process.wait(limit_s)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_here(name, setting, seconds):
    gc.set_threshold(50_000)  # or a quarter of the time that imports take goes to looking for garbage
    verdicts = Verdicts(deadline=time.monotonic() + seconds)
    resolve_name(PHASES[name][0])(setting, verdicts)
    return 1 if verdicts.num_wrong else MISSED if verdicts.num_missed and setting is ON_A_GPU else 0


def prepare_environment(rehearse):
    os.environ["HF_HUB_OFFLINE"] = "1"
    if rehearse:
        print("A rehearsal: a tiny model under Triton's interpreter. Its speed is not judged.")
        os.environ.pop("CRECHE_TEST_GPU", None)
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    elif isinstance(gpu := find_gpu(), str):
        sys.exit(f"No GPU to check: {gpu}. ARGS=--rehearse needs none.")
    else:
        print(gpu.name)
        os.environ.pop("TRITON_INTERPRET", None)
        os.environ["CRECHE_TEST_GPU"] = "1"


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(PHASES)), metavar="[PHASE]...")
@click.option("--rehearse", is_flag=True, help="Run on the CPU, with a tiny model under Triton's interpreter.")
@click.option("--seconds", default=470.0, show_default=True, help="The time for all the phases together.")
@click.option("--here", is_flag=True, hidden=True)
def main(names, rehearse, seconds, here):
    if here:
        sys.exit(run_here(names[0], REHEARSAL if rehearse else ON_A_GPU, seconds))
    deadline, statuses = time.monotonic() + seconds, {}
    prepare_environment(rehearse)
    for name in names or PHASES:
        began = time.monotonic()
        # Phases that were asked for by name may take all the time that there is.
        limit_s = min(deadline - began, seconds if names else PHASES[name][1])
        print(f"\n== {name}", flush=True)
        statuses[name] = run_apart(name, limit_s, rehearse) if limit_s > 0 else None
        print(f"== {name} took {time.monotonic() - began:.0f} s", flush=True)

    words = {0: "passed", MISSED: "MISSED A TARGET", None: "RAN OUT OF TIME"}
    for title, about_speed in (("\nCorrectness", False), ("Speed", True)):
        told = [
            f"{n} {words.get(s, 'FAILED')}" for n, s in statuses.items() if (n in ABOUT_SPEED) == about_speed
        ]
        print(f"{title}: {', '.join(told) or 'not run'}")
    sys.exit(1 if set(statuses.values()) - {0, MISSED} else max(statuses.values()))


if __name__ == "__main__":
    main()
