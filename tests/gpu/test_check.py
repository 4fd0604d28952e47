"""`make gpu-check`, rehearsed. Its first phase compiles every kernel of three large models for three chips."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ON_GPU

pytestmark = [pytest.mark.triton, pytest.mark.skipif(ON_GPU, reason="the check itself runs on a GPU")]

ROOT = Path(__file__).parents[2]
KERNELS = {
    *("embed", "rms_norm", "rope_and_store", "plan_attention", "attend", "merge", "product", "finish"),
    *("choose", "group", "combine", "steer", "draw", "score"),
    *("add_lookup", "layer_norm", "attend_mutually", "pool", "shrink", "expand"),
    *("convolve", "recur", "remember", "gate"),
}


def gpu_check(arguments, cache):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    env = os.environ | {"TRITON_CACHE_DIR": str(cache)}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def test_every_kernel_is_warmed_fits_three_chips_prefetches_and_does_not_spill(tmp_path):
    done = gpu_check("--rehearse compile", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(re.findall(r"  (\w+) +up to", done.stdout)) == KERNELS
    assert re.findall(r"sm_(\d+)", done.stdout) == ["80", "86", "90"]
    assert re.findall(r"^(ok|met|WRONG|MISSED) ", done.stdout, re.MULTILINE) == ["ok", "ok", "met", "met"] * 3


@pytest.mark.model
def test_the_phases_that_run_the_model_pass_their_rehearsal(tmp_path):
    done = gpu_check("--rehearse reference company restart speed tune", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Correctness: reference passed, company passed, restart passed\nSpeed: speed passed" in done.stdout
    assert re.search(r"\n[1-9]\d* were timed", done.stdout)


def test_a_phase_that_runs_out_of_time_fails_the_check(tmp_path):
    done = gpu_check("--rehearse --seconds 0.5 company speed", tmp_path)
    assert done.returncode != 0
    assert "Correctness: company RAN OUT OF TIME\nSpeed: speed RAN OUT OF TIME" in done.stdout


def test_gpu_check_says_that_there_is_no_gpu_and_fails(tmp_path):
    done = gpu_check("", tmp_path)
    assert done.returncode != 0
    assert "No GPU to check" in done.stderr
