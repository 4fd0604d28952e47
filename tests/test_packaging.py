import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from support.servers import server_process

ROOT = Path(__file__).parents[1]


def test_the_top_level_folders_shadow_no_library():
    check = "import http.client, kernels; assert kernels.__file__ and 'site-packages' in kernels.__file__"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


def test_importing_creche_loads_neither_torch_nor_transformers():
    check = "import sys, creche.cli; assert not {'torch', 'transformers', 'quart'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_it_serves_from_a_checkout_that_was_never_installed():
    """`make gpu-check` runs that way."""
    check = """
import importlib.metadata as metadata
installed, find = metadata.version("creche"), metadata.Distribution.from_name
metadata.Distribution.from_name = lambda name: find("no such package" if name == "creche" else name)

from creche.cli import main
main(["fuzz", "--scenario", "zombies", "--seeds", "1", "--jobs", "1"], standalone_mode=False)
print(installed)
main(["--version"], "creche")
"""
    printed = subprocess.check_output([sys.executable, "-c", check], text=True).splitlines()
    assert printed[-3:] == ["No violation.", printed[-2], f"creche, version {printed[-2]}"]


@pytest.mark.model
@pytest.mark.parametrize("compiler", [True, False])
def test_a_wheel_built_from_the_sdist_serves_outside_the_checkout(tmp_path, tiny_llama, compiler):
    ignored = shutil.ignore_patterns(".*", "*.so", "build", "dist", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    hasty = tmp_path / "hasty"  # optimizing is slow, and is not under test
    hasty.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    hasty.chmod(0o755)
    env = os.environ | dict.fromkeys(("CC", "CXX"), str(hasty) if compiler else "false")
    if compiler:  # `make install` has built every instruction set from the same files
        env["CRECHE_BUILD"] = "native"
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source], env=env, check=True
    )
    shutil.rmtree(source)
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")]
    subprocess.run(install, check=True)

    with server_process(str(tiny_llama), cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}) as server:
        reply = httpx.post(
            f"{server.url}/v1/completions", json={"prompt": "hi", "ignore_eos": True}, timeout=60
        )
        (worker,) = httpx.get(f"{server.url}/status").json()["workers"]
        assert "Supervision tree" in httpx.get(f"{server.url}/dashboard").text
        assert (str(site) in Path(f"/proc/{worker['pid']}/maps").read_text()) == compiler
    assert reply.json()["usage"]["completion_tokens"] == 16
    assert any("WARNING THE NATIVE KERNELS WERE NOT BUILT" in line for line in server.log) != compiler
