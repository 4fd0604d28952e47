"""The ops that only pooling models use: against the reference, and against themselves in other company."""

import pytest
import torch

from creche.kernels.reference import ACTIVATIONS, ReferenceOps
from support.pooling import ROW_OPS, run_row_op

REFERENCE = ReferenceOps()
LENGTHS = [1, 7, 8, 9, 33, 300, 16, 2]


@pytest.mark.parametrize("op", ROW_OPS)
@pytest.mark.parametrize("head_dim", [3, 32, 70])
def test_a_row_matches_the_reference_and_has_the_same_bits_alone(native, op, head_dim):
    torch.manual_seed(0)
    rows = [torch.randn(length, 6 * head_dim) * 2 + 1 for length in LENGTHS]
    rows[3][4] = torch.nan  # which must spoil its own row, and no other
    together = run_row_op(native, op, rows, head_dim)
    expected = run_row_op(REFERENCE, op, rows, head_dim)
    torch.testing.assert_close(together, expected, atol=1e-4, rtol=1e-4, equal_nan=True)
    alone = [run_row_op(native, op, [row], head_dim)[0] for row in rows]
    torch.testing.assert_close(together, alone, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_is_right_to_its_last_digits_and_keeps_nan(native, activation):
    x = torch.cat([torch.linspace(-12, 12, 4801), torch.tensor([-1e9, 1e9, torch.nan])])[:, None]
    out = torch.empty(len(x), 37)
    native.activated_linear(out, x, native.pack(torch.ones(37, 1)), activation)
    expected = ACTIVATIONS[activation](x.double()).float().expand_as(out)
    torch.testing.assert_close(out, expected, atol=3e-7, rtol=3e-7, equal_nan=True)
