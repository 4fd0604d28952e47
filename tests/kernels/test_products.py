import pytest
import torch

from creche.kernels.reference import ReferenceOps
from support.gemma_ops import check_gemma_ops

REFERENCE = ReferenceOps()
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = [(1, 1, 1), (1, 33, 7), (2, 64, 64), (3, 95, 130), (7, 17, 33), (13, 130, 577), (150, 260, 1200)]


def product(ops, kind, x, weights, start):
    matrix = ops.pack_gated(*weights) if kind == "gated_linear" else ops.pack(weights[0])
    fenced = torch.full((start.numel() + 64,), 7.0)
    out = fenced[: start.numel()].view_as(start).copy_(start)
    getattr(ops, kind)(out, x, matrix)
    assert (fenced[start.numel() :] == 7).all(), "wrote past the end"
    return out


def operands(rows, outputs, inputs, dtype):
    torch.manual_seed(rows)
    weights = (torch.randn(2, outputs, inputs) / inputs**0.5).to(dtype)
    return torch.randn(rows, inputs) * 3, weights, torch.randn(rows, outputs)


@pytest.mark.parametrize("kind", ["linear", "add_linear", "gated_linear"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_products_match_the_reference(native, kind, dtype):
    for shape in SHAPES:
        args = operands(*shape, dtype)
        torch.testing.assert_close(
            product(native, kind, *args), product(REFERENCE, kind, *args), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("kind", ["linear", "add_linear", "gated_linear"])
def test_a_row_has_the_same_bits_in_any_batch(native, kind):
    x, weights, start = operands(140, 201, 1100, torch.bfloat16)
    together = product(native, kind, x, weights, start)
    for count in [*range(1, 15), 77]:
        assert torch.equal(
            product(native, kind, x[5 : 5 + count], weights, start[5 : 5 + count]), together[5 : 5 + count]
        )


def test_the_gate_survives_extreme_values(native):
    x = torch.tensor([[-1e4], [-90.0], [-20.0], [0.0], [20.0], [90.0], [1e4]])
    args = x, torch.ones(2, 1, 1), torch.zeros(7, 1)
    torch.testing.assert_close(
        product(native, "gated_linear", *args), product(REFERENCE, "gated_linear", *args)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_embedding_widens_every_16_bit_value_exactly(native, dtype):
    table = torch.arange(-(2**15), 2**15).to(torch.int16).repeat(2)[: 1009 * 65].view(dtype).view(1009, 65)
    token_ids = torch.randperm(1009).int()
    out = torch.empty(1009, 65)
    native.embed(out, native.pack(table), token_ids)
    torch.testing.assert_close(out, table[token_ids].float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1), (1, 576), (37, 71)])
def test_rms_norm_matches_the_reference(native, shape):
    x, weight = torch.randn(shape) * 5, torch.randn(shape[1])
    ours, theirs = torch.empty(shape), torch.empty(shape)
    native.rms_norm(ours, x, weight, 1e-5)
    REFERENCE.rms_norm(theirs, x, weight, 1e-5)
    torch.testing.assert_close(ours, theirs)


def test_a_recording_runs_only_when_replayed_and_sees_new_inputs(native):
    x, out, matrix = torch.zeros(1, 3), torch.zeros(1, 3), native.pack(torch.eye(3))
    replay = native.record(lambda: native.add_linear(out, x, matrix))
    x += 2
    assert out.sum() == 0
    replay()
    replay()
    assert out.tolist() == [[4, 4, 4]]


def test_the_gelu_gate_the_added_norm_and_the_soft_cap_match_the_reference(native):
    check_gemma_ops(native, tolerance=1e-4)
