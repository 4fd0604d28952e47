import pytest
import torch

from creche.kernels.cpu.ops import NativeOps
from creche.kernels.cpu.packing import Format
from creche.kernels.minifloats import Minifloats
from creche.kernels.ops import Experts
from creche.kernels.quantized import Quantized, quantize
from creche.kernels.reference import ReferenceOps
from support.minifloats import clamped_mixture, random_minifloats

REFERENCE = ReferenceOps()


def nibbles(weight, size, shuffled=False):
    outputs, inputs = weight.shape
    groups = -(-inputs // size)
    levels, zeros = (
        torch.randint(16, (outputs, groups, size)).byte(),
        torch.randint(17, (outputs, groups)).byte(),
    )
    scales = (torch.rand(outputs, groups) * weight.abs().mean() / 4).half().float()
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)).int() if shuffled else None
    return Quantized(levels, scales, zeros, 4, inputs, rounds_inputs=False, order=order)


FORMATS = {
    "bf16": lambda weight: weight.bfloat16(),
    "int8": lambda weight: quantize(weight, 8),
    "int4": lambda weight: quantize(weight, 4),
    "nibbles": lambda weight: nibbles(weight, 32),
    "act-order": lambda weight: nibbles(weight, 128, shuffled=True),
    "fp8": lambda weight: random_minifloats(8, *weight.shape, 128),
    "fp8 in odd groups": lambda weight: random_minifloats(8, *weight.shape, 13),
    "mxfp4": lambda weight: random_minifloats(4, *weight.shape, 32),
}


def product(ops, kind, x, weights, bias):
    gated = kind == "gated_linear"
    matrix = ops.pack_gated(*weights, bias.flatten()) if gated else ops.pack(weights[0], bias[0])
    out = torch.ones(len(x) + 1, matrix.num_outputs)
    getattr(ops, kind)(out[:-1], x, matrix)
    assert (out[-1] == 1).all(), "wrote past the end"
    return out[:-1]


def operands(encode, rows, outputs, inputs):
    torch.manual_seed(rows)
    weights = [encode(torch.randn(outputs, inputs) / inputs**0.5) for _ in range(2)]
    return torch.randn(rows, inputs) * 3, weights, torch.randn(2, outputs)


@pytest.mark.parametrize("kind", ["linear", "add_linear", "gated_linear"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_matches_the_reference_and_itself_in_any_batch(native, kind, name):
    for shape in [(1, 1, 8), (2, 33, 72), (3, 64, 64), (29, 95, 1000)]:
        x, *rest = operands(FORMATS[name], *shape)
        together = product(native, kind, x, *rest)
        torch.testing.assert_close(together, product(REFERENCE, kind, x, *rest), atol=1e-4, rtol=1e-4)
    for count in range(1, 14):
        assert torch.equal(product(native, kind, x[5 : 5 + count], *rest), together[5 : 5 + count])


@pytest.mark.parametrize("bits", [4, 8])
def test_integer_sums_do_not_saturate(native, bits):
    top = 2**bits - 1
    levels = torch.tensor([top, 0], dtype=torch.uint8)[:, None, None].repeat(1, 1, 32)
    weight = Quantized(levels, torch.ones(2, 1), top - levels[..., 0], bits, 32)
    out = torch.empty(2, 2)
    native.linear(out, torch.tensor([[127.0], [-127.0]]).repeat(1, 32), native.pack(weight))
    assert (out / (32 * 127 * top)).tolist() == [[1, -1], [-1, 1]]


@pytest.mark.parametrize("bits", [4, 8])
def test_every_code_of_a_small_float_has_its_exact_value_in_every_place(native, bits):
    codes = torch.tensor([code for code in range(256) if bits == 4 or code & 0x7F != 0x7F], dtype=torch.uint8)
    codes = torch.stack([codes.roll(7 * place) for place in range(8)], dim=1)
    scales = torch.ones(len(codes), 1) if bits == 8 else torch.full((len(codes), 1), 127, dtype=torch.uint8)
    weight = Minifloats(codes, scales, bits, group_size=64 // bits)
    out = torch.empty(weight.shape[::-1])
    native.linear(out, torch.eye(len(out)), native.pack(weight))
    assert out.T.equal(weight.widen())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", FORMATS)
def test_an_input_that_is_not_finite_shows_in_its_row_alone(native, name, bad):
    x, *rest = operands(FORMATS[name], 3, 20, 64)
    x[1, 7], x[2] = bad, 0
    assert product(native, "linear", x, *rest).isfinite().sum(1).tolist() == [20, 0, 20]


@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_errs_by_no_more_than_rounding_to_a_groups_range(bits):
    torch.manual_seed(0)
    weight = torch.randn(70, 1024) * torch.logspace(-4, 2, 32).repeat_interleave(32)
    weight[3] = 0
    groups = weight.view(70, 32, 32)
    steps = (groups.amax(-1) - groups.amin(-1)) / (2**bits - 1)
    errors = (quantize(weight, bits).widen() - weight).view_as(groups).square().mean(-1)
    assert errors[3].sum() == 0
    assert (errors / steps.square()).nanmean() < 1 / 12


def test_the_bf16_dot_is_a_product_of_rounded_inputs_in_any_batch(build):
    ops = NativeOps(*build, exact=False)
    rounds = build[0] in ("avx512bf16", "avx512-shape")
    x, weights, bias = operands(FORMATS["bf16"], 15, 70, 131)
    assert (ops.pack(weights[0]).format == Format.PAIRED) == rounds
    for kind in ("linear", "gated_linear"):
        together = product(ops, kind, x, weights, bias)
        expected = product(REFERENCE, kind, x.bfloat16().float() if rounds else x, weights, bias)
        torch.testing.assert_close(together, expected, atol=1e-4, rtol=1e-4)
        for count in range(1, 8):
            assert torch.equal(product(ops, kind, x[3 : 3 + count], weights, bias), together[3 : 3 + count])
    rows = torch.empty(70, 131)
    ops.embed(rows, ops.pack(weights[0]), torch.arange(70).int())
    assert torch.equal(rows, weights[0].float())


def test_heads_are_normed_one_by_one_and_the_values_are_left(native):
    qkv, weights = torch.randn(19, 5 * 22), torch.randn(4, 22)
    expected = qkv.clone().view(19, 5, 22)
    expected[:, :4] = torch.nn.functional.rms_norm(expected[:, :4], [22], eps=1e-5) * weights
    native.norm_heads(qkv, weights, 1e-5)
    torch.testing.assert_close(qkv, expected.flatten(1))


def mix(ops, x, scores, weights, normalize):
    gate_ups = tuple(ops.pack_gated(gate, up) for gate, up, _ in weights)
    experts = ops.pack_experts(Experts(gate_ups, tuple(ops.pack(down) for *_, down in weights), 3, normalize))
    out = torch.ones_like(x)
    ops.add_experts(out, x, scores, experts)
    return out


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("name", ["bf16", "act-order"])
def test_experts_match_the_reference_in_any_batch_and_an_unchosen_one_is_not_used(native, name, normalize):
    torch.manual_seed(0)
    shapes = (40, 72), (40, 72), (72, 40)
    weights = [[FORMATS[name](torch.randn(shape) / 8) for shape in shapes] for _ in range(6)]
    weights.append([torch.full(shape, torch.nan) for shape in shapes])
    x, scores = torch.randn(30, 72), torch.randn(30, 7)
    scores[:, 6] = scores.amin(1) - 1
    together = mix(native, x, scores, weights, normalize)
    torch.testing.assert_close(together, mix(REFERENCE, x, scores, weights, normalize), atol=1e-4, rtol=1e-4)
    assert torch.equal(mix(native, x[7:8], scores[7:8], weights, normalize), together[7:8])

    scores[4] = torch.nan
    spoiled = mix(native, x, scores, weights, normalize)
    assert spoiled[4].isnan().all()
    assert torch.equal(spoiled[5:], together[5:])


def test_experts_with_biases_and_a_clamped_gate_match_the_reference_in_any_batch(native):
    torch.manual_seed(0)
    x, scores = torch.randn(15, 64) * 3, torch.randn(15, 3)
    x[4, 0] = torch.nan
    together = clamped_mixture(native, x, scores)
    torch.testing.assert_close(
        together, clamped_mixture(REFERENCE, x, scores), atol=1e-4, rtol=1e-4, equal_nan=True
    )
    assert torch.equal(clamped_mixture(native, x[7:8], scores[7:8]), together[7:8])
