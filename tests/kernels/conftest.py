import subprocess
from pathlib import Path

import pytest

from creche.kernels.cpu import library
from creche.kernels.cpu.ops import NativeOps


@pytest.fixture(
    scope="session", params=[*library.usable_libraries(), pytest.param("avx512-shape", marks=pytest.mark.slow)]
)
def build(request, tmp_path_factory):
    """Each build that this machine runs, and AVX-512's tiles and bf16 products compiled for any machine."""
    path = library.usable_libraries().get(request.param)
    if path is None:
        path = str(tmp_path_factory.mktemp("kernels") / "shape.so")
        flags = ["-std=c++17", "-O1", "-w", "-Wno-psabi", "-shared", "-fPIC", "-pthread", "-ffp-contract=off"]
        source = Path(library.__file__).with_name("kernels.cpp")
        hidden = ["-fvisibility=hidden", "-DCRECHE_SHAPE_OF_AVX512"]
        subprocess.run(["c++", *flags, *hidden, source, "-o", path], check=True)
    return request.param, path


@pytest.fixture(scope="session")
def native(build):
    ops = NativeOps(*build, num_threads=3)
    ops.start_threads()
    return ops
