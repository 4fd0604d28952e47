"""Runs tests/gpu in several processes, since each test spends most of its time compiling."""

import os
import subprocess
import sys

PLUGINS = "timeout", "trio", "xdist", "no:cacheprovider"
MAX_PROCESSES = 8  # each has a CUDA context, and so do its workers


def check(setting, verdicts):
    count = min(len(os.sched_getaffinity(0)), MAX_PROCESSES)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *(f"-p{name}" for name in PLUGINS)]
    command += [f"--numprocesses={count}", "--dist=worksteal", "--ignore=tests/gpu/test_check.py", "tests/gpu"]
    done = subprocess.run(command, env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    verdicts.correct(done.returncode == 0, "tests/gpu")
