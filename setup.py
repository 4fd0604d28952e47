"""Builds the CPU kernels once for each instruction set. Everything else is in pyproject.toml."""

import platform
from glob import glob

from setuptools import Extension, setup

FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-Wno-maybe-uninitialized",  # GCC 12 says so of its own AVX-512 header
    "-ffp-contract=off",  # the source says where a multiply and an add are fused, so every path rounds alike
]
TARGETS = {"portable": []}
if platform.machine() in ("x86_64", "AMD64"):
    TARGETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    TARGETS["avx512"] = [*TARGETS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

setup(
    ext_modules=[
        Extension(
            f"creche.kernels.cpu._{target}",
            sources=["src/creche/kernels/cpu/kernels.cpp"],
            depends=sorted(glob("src/creche/kernels/cpu/*.h")),
            extra_compile_args=[*FLAGS, *flags],
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,  # with no compiler, creche runs on the reference back end and says so
        )
        for target, flags in TARGETS.items()
    ]
)
