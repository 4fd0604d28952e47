import hypothesis
import pytest

from support import MODEL
from support.servers import server_process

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
