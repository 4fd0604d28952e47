import os

import hypothesis
import pytest

from support import MODEL, ON_GPU
from support.servers import server_process

if not ON_GPU:  # before anything imports Triton
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from support.checkpoints import save_tiny_llama

    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real_server():
    with server_process(MODEL, "--served-model-name", "smol") as server:
        yield server
