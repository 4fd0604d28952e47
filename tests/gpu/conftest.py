import numpy as np
import pytest

from support import ON_GPU

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _arithmetic_as_on_a_gpu():
    if not ON_GPU:
        from support import ordered_dot

        ordered_dot.install()
    with np.errstate(all="ignore"):
        yield
