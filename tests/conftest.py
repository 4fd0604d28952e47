import atexit
import gc
import os
from functools import wraps

import hypothesis
import pytest

from creche.engine.reporting import incidents
from creche.fuzz import Faults
from support import MODEL, ON_GPU, servers
from support.isolation import handed_down
from support.preloaded import PreloadedChild
from support.servers import server_process

if not ON_GPU:  # before anything imports Triton
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's idle threads would spin on the other test's core

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

gc.set_threshold(50_000)

# These go first, so that no worker is left waiting for one of them at the end.
LONGEST = (
    "tests/fuzz/",
    "tests/gpu/",
    "tests/engine/processes/",
    "tests/incidents/",
    "tests/test_packaging.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def no_restart_goes_unexplained(request, monkeypatch):
    """Recovery would hide a bug. Only a test that uses `Faults`, or is marked, may lose a worker."""
    wrapped, losses = [], []
    real = Faults.__init__
    monkeypatch.setattr(Faults, "__init__", wraps(real)(lambda self: wrapped.append(real(self))))
    monkeypatch.setattr(incidents.log, "filters", [lambda record: losses.append(record.getMessage()) or True])
    logs = [(log, len(log)) for log in servers.LOGS]
    yield
    logs += [(log, 0) for log in servers.LOGS[len(logs) :]]
    losses += [line for log, start in logs for line in log[start:] if "Device lost" in line]
    assert wrapped or request.node.get_closest_marker("restarts") or not losses


@pytest.fixture
def preloaded(monkeypatch):
    """Engines that the test opens start sooner; see support/preloaded.py."""
    if not ON_GPU:
        monkeypatch.setattr("creche.engine.processes.launchers.Child", PreloadedChild)


@pytest.fixture(scope="session")
@handed_down
def tiny_llama(tmp_path_factory):
    from support.checkpoints import save_tiny_llama

    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def shallow_model(tmp_path_factory):
    from support.shallow import save_shallow

    return save_shallow(tmp_path_factory.mktemp("shallow"))


@pytest.fixture(scope="session")
def real_server():
    with server_process(MODEL, "--served-model-name", "smol") as server:
        yield server


@pytest.fixture(scope="session")
def tiny_mixtral(tmp_path_factory):
    from support.checkpoints import save_tiny

    return save_tiny(tmp_path_factory.mktemp("mixtral"), "mixtral", max_position_embeddings=32768)


@pytest.fixture(scope="session")
@handed_down
def tiny_awq_llama(tmp_path_factory):
    from support.checkpoints import pack_awq, save_tiny_llama

    sizes = {"hidden_size": 96, "intermediate_size": 160, "max_position_embeddings": 32768}
    return pack_awq(save_tiny_llama(tmp_path_factory.mktemp("awq"), **sizes), group_size=32)
