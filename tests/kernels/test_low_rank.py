"""Products with adapters. tests/gpu/test_kernels.py has the same for Triton."""

import pytest
import torch

from creche.kernels.reference import ReferenceOps
from support.adapters import ProductCase

KINDS = ["linear", "add_linear", "gated_linear"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_a_line_gets_its_own_adapter_and_the_same_bits_in_any_company_and_slot(native, kind, dtype):
    ProductCase.draw(kind, 75, dtype).check(native, num_lines=300, tolerance=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_gives_each_line_its_own_adapter(kind):
    case, x, choices = ProductCase.draw(kind, 75, torch.float32), torch.randn(5, 75), [1, -1, 0, 2, 1]
    torch.testing.assert_close(case.run(ReferenceOps(), x, choices), case.expected(x, choices))
