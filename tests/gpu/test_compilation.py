import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import ON_GPU

pytestmark = [pytest.mark.triton, pytest.mark.skipif(ON_GPU, reason="the GPU compiles for itself")]

ROOT = Path(__file__).parents[2]
KERNELS = {
    "embed",
    "rms_norm",
    "rope_and_store",
    "attend",
    "merge",
    "product",
    "finish",
    "choose",
    "group",
    "combine",
    "draw",
    "score",
}


def test_every_kernel_of_three_large_models_is_warmed_and_fits_three_chips(tmp_path):
    def compile_for(capability):
        env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        command = [sys.executable, "-P", ROOT / "tests/support/compile_kernels.py", str(capability)]
        env |= {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_DISABLE_LINE_INFO": "1"}
        return json.loads(subprocess.check_output(command, env=env))

    with ThreadPoolExecutor() as threads:
        for report in threads.map(compile_for, (80, 86, 90)):
            assert report["shared"].keys() == KERNELS
            assert max(report["shared"].values()) <= report["limit"]
            assert report["unwarmed"] == 0


def test_gpu_check_says_that_there_is_no_gpu_and_fails():
    done = subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode != 0
    assert "No GPU to check" in done.stderr
