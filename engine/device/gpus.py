"""Whether a model runs on a GPU. A child process looks, since one that has touched CUDA cannot fork."""

import ctypes
import logging
import os
import subprocess
import sys

import attrs
import msgspec

from creche.engine.errors import StartupError
from creche.engine.models.config import ModelConfig
from creche.engine.options import Options

LOOK = """
import json, torch, triton
chip, (free, total) = torch.cuda.get_device_properties(0), torch.cuda.mem_get_info()
print(json.dumps({"name": chip.name, "major": chip.major, "free_bytes": free, "total_bytes": total}))
"""
LOOK_TIMEOUT_S = 120
HIDDEN, NO_DRIVER = "CUDA_VISIBLE_DEVICES hides every GPU", "there is no NVIDIA driver"

log = logging.getLogger(__name__)


@attrs.frozen
class Gpu:
    name: str
    major: int  # of its compute capability
    free_bytes: int
    total_bytes: int


INTERPRETER = Gpu("Triton's interpreter", 0, 0, 0)  # the GPU's code path, on the CPU


def find_gpu() -> Gpu | str:
    """The first that is visible, or why there is none to use."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return HIDDEN
    try:
        ctypes.CDLL("libcuda.so.1")
        done = subprocess.run(
            [sys.executable, "-P", "-c", LOOK], capture_output=True, text=True, timeout=LOOK_TIMEOUT_S
        )
    except OSError:
        return NO_DRIVER
    except subprocess.TimeoutExpired:
        return f"the driver did not answer within {LOOK_TIMEOUT_S} s"
    if done.returncode:
        return f"torch cannot use it ({''.join(done.stderr.strip().splitlines()[-1:])[:200]})"
    gpu = msgspec.json.decode(done.stdout.splitlines()[-1], type=Gpu)
    return gpu if gpu.major >= 8 else f"{gpu.name} is older than compute capability 8.0"


def choose_gpu(config: ModelConfig, options: Options) -> Gpu | None:
    """None means the CPU. Blocks for seconds on a machine with a driver."""
    needs_cpu = (
        ("--device cpu" if options.device == "cpu" else None)
        or (f"--kernels {options.kernels}" if options.kernels not in ("auto", "triton") else None)
        or (f"--quantization {options.quantization}" if options.bits else None)
        or ("a model on its code in transformers" if config.foreign else None)
    )
    insists = (
        "--device cuda"
        if options.device == "cuda"
        else "--kernels triton"
        if options.kernels == "triton"
        else None
    )
    if needs_cpu and insists:
        raise StartupError(f"{insists} cannot be combined with {needs_cpu}: leave one of them out")
    if needs_cpu:
        return None
    if insists == "--kernels triton" and os.environ.get("TRITON_INTERPRET") == "1":
        return INTERPRETER
    found = find_gpu()
    if isinstance(found, Gpu):
        return found
    if insists:
        raise StartupError(f"{insists} was given, but {found}: use --device cpu")
    if found not in (HIDDEN, NO_DRIVER):
        log.warning("Running on the CPU: there is an NVIDIA driver, but %s", found)
    return None
