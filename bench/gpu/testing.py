"""Runs tests/gpu in several processes, since each test spends most of its time compiling."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

PYTEST = sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"
MAX_PROCESSES = 8  # each has a CUDA context, and so do its workers


def run(tests):
    return subprocess.run([*PYTEST, *tests], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def check(setting, verdicts):
    listed = run(
        ["--collect-only", *(f"tests/gpu/test_{name}.py" for name in ("engine", "kernels", "pooling"))]
    )
    tests = [line for line in listed.stdout.splitlines() if "::" in line]
    if listed.returncode or not tests:
        verdicts.correct(False, f"the tests cannot be collected:\n{listed.stdout}")
        return
    count = min(len(os.sched_getaffinity(0)), MAX_PROCESSES)
    with ThreadPoolExecutor(count) as threads:
        for done in threads.map(run, [tests[first::count] for first in range(count)]):
            verdicts.correct(
                done.returncode == 0, done.stdout if done.returncode else done.stdout.splitlines()[-1]
            )
