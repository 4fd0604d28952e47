"""Each Triton kernel against the reference, and against itself in other company."""

import numpy as np
import pytest
import torch

from creche.engine.models.config import Rope
from creche.engine.models.native.rope import rotations
from creche.kernels.adjustments import Adjustments
from creche.kernels.gpu import low_rank, steering, tiles
from creche.kernels.gpu import ops as gpu
from creche.kernels.gpu.tiles import Chip
from creche.kernels.ops import CAUSAL, Attention, Batch, Draw, Experts
from creche.kernels.quantized import Quantized
from creche.kernels.reference import ReferenceOps
from support import ON_GPU
from support.adapters import ProductCase
from support.gemma_ops import check_gemma_ops
from support.minifloats import clamped_mixture, random_minifloats

pytestmark = pytest.mark.triton

DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]  # the interpreter gets bf16 wrong
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
REFERENCE = ReferenceOps()


def triton_ops(dtype, num_cores=2, **settings):
    return gpu.TritonOps(DEVICE, dtype, max_length=1100, chip=Chip(num_cores, 99 << 10), **settings)


def give(ops, tensor, dtype=None):
    """A copy that `ops` can use."""
    return tensor.clone() if ops is REFERENCE else tensor.to(DEVICE, dtype or tensor.dtype, copy=True)


def assert_near(ours, expected, dtype):
    torch.testing.assert_close(ours, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def weight_of(form, outputs, inputs, dtype):
    if form == "dense":
        return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    size = 64 if form == "4-bit" else 24
    groups = -(-inputs // size)
    levels, zeros = (
        torch.randint(16, (outputs, groups, size)).byte(),
        torch.randint(17, (outputs, groups)).byte(),
    )
    scales = (torch.rand(outputs, groups) / inputs**0.5 / 4).half().float()
    order = (
        torch.randperm(inputs, generator=torch.Generator().manual_seed(0)).int()
        if form == "act-order"
        else None
    )
    return Quantized(levels, scales, zeros, 4, inputs, rounds_inputs=False, order=order)


def product(ops, kind, x, weights, bias):
    gated = kind == "gated_linear"
    matrix = ops.pack_gated(*weights, bias.flatten()) if gated else ops.pack(weights[0], bias[0])
    out = give(
        ops,
        torch.ones(len(x) + 1, matrix.num_outputs),
        torch.float32 if kind == "add_linear" else ops.operand_dtype,
    )
    getattr(ops, kind)(out[:-1], give(ops, x, ops.operand_dtype), matrix)
    assert (out[-1] == 1).all(), "wrote past the end"
    return out[:-1].float().cpu()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["dense", "4-bit", "act-order"])
@pytest.mark.parametrize("kind", ["linear", "add_linear", "gated_linear"])
def test_a_product_matches_the_reference_and_itself_in_every_class_of_tile(monkeypatch, kind, form, dtype):
    if not ON_GPU:
        monkeypatch.setattr(tiles, "MIN_PART", 32)  # so that a sum short enough to interpret has several parts
    torch.manual_seed(0)
    ops, outputs, inputs = triton_ops(dtype), *((1030, 4104) if ON_GPU else (75, 136))
    x = torch.randn(260, inputs).to(dtype).float()
    rest = [weight_of(form, outputs, inputs, dtype) for _ in range(2)], torch.randn(2, outputs)
    together = product(ops, kind, x, *rest)
    assert_near(together, product(REFERENCE, kind, x, *rest), dtype)
    for count in (1, 30, 70):
        assert torch.equal(product(ops, kind, x[5 : 5 + count], *rest), together[5 : 5 + count])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits, group_size", [(8, 64), (8, 13), (4, 32)])
def test_a_product_of_small_floats_matches_the_reference_and_itself_alone(bits, group_size, dtype):
    torch.manual_seed(0)
    ops, x = triton_ops(dtype), torch.randn(20, 72).to(dtype).float()
    rest = [random_minifloats(bits, 19, 72, group_size) for _ in range(2)], torch.randn(2, 19)
    together = product(ops, "gated_linear", x, *rest)
    assert_near(together, product(REFERENCE, "gated_linear", x, *rest), dtype)
    assert torch.equal(product(ops, "gated_linear", x[5:6], *rest), together[5:6])


@pytest.mark.parametrize("kind", ["linear", "add_linear", "gated_linear"])
def test_without_determinism_large_products_go_to_torch(kind):
    launched = []
    ops = triton_ops(
        torch.float16,
        deterministic=False,
        launch=lambda k, *a, **c: (launched.append(k), gpu.launch(k, *a, **c)),
    )
    args = (
        torch.randn(18, 72).half().float(),
        [weight_of("dense", 50, 72, torch.float16)] * 2,
        torch.randn(2, 50),
    )
    assert_near(product(ops, kind, *args), product(REFERENCE, kind, *args), torch.float16)
    assert launched == [gpu.products.finish]


@pytest.mark.parametrize(
    "kind, dtype", [("linear", DTYPES[0]), ("add_linear", DTYPES[1]), ("gated_linear", DTYPES[-1])]
)
def test_a_line_gets_its_own_adapter_and_the_same_bits_in_any_company_and_slot(monkeypatch, kind, dtype):
    if not ON_GPU:  # so that a sum short enough to interpret is cut up
        monkeypatch.setattr(tiles, "MIN_PART", 32)
        monkeypatch.setattr(low_rank, "MIN_SPAN", 32)
    case = ProductCase.draw(kind, 4104 if ON_GPU else 136, dtype)
    case.check(triton_ops(dtype), num_lines=300 if ON_GPU else 19, tolerance=TOLERANCES[dtype])


def test_a_product_that_goes_to_torch_gets_its_adapters_too():
    case, x, choices = ProductCase.draw("linear", 32, torch.float32), torch.randn(18, 32), [0, -1, 1] * 6
    ours = case.run(triton_ops(torch.float32, deterministic=False), x, choices)
    torch.testing.assert_close(ours, case.expected(x, choices), atol=1e-4, rtol=1e-4)


def test_experts_with_biases_and_a_clamped_gate_match_the_reference_in_any_batch():
    torch.manual_seed(0)
    ops, x, scores = triton_ops(torch.float32), torch.randn(7, 32) * 3, torch.randn(7, 3)
    x[4, 0] = torch.nan
    together, expected = clamped_mixture(ops, x, scores), clamped_mixture(REFERENCE, x, scores)
    torch.testing.assert_close(together, expected, atol=1e-4, rtol=1e-4, equal_nan=True)
    assert torch.equal(clamped_mixture(ops, x[5:6], scores[5:6]), together[5:6])


def mix(ops, x, scores, weights, normalize):
    gate_ups = tuple(ops.pack_gated(gate, up) for gate, up, _ in weights)
    experts = ops.pack_experts(Experts(gate_ups, tuple(ops.pack(down) for *_, down in weights), 2, normalize))
    out = give(ops, torch.ones_like(x))
    ops.add_experts(out, give(ops, x, ops.operand_dtype), give(ops, scores), experts)
    return out.cpu()


@pytest.mark.parametrize("form, normalize", [("dense", True), ("act-order", False)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_match_the_reference_in_any_batch(form, normalize, dtype):
    torch.manual_seed(0)
    ops = triton_ops(dtype)
    weights = [[weight_of(form, *shape, dtype) for shape in ((24, 40), (24, 40), (40, 24))] for _ in range(5)]
    x, scores = torch.randn(19, 40).to(dtype).float(), torch.randn(19, 5)
    expected = mix(REFERENCE, x, scores, weights, normalize)
    scores[0] = torch.nan
    together = mix(ops, x, scores, weights, normalize)
    assert together[0].isnan().all()
    assert_near(together[1:], expected[1:], dtype)
    assert torch.equal(mix(ops, x[7:8], scores[7:8], weights, normalize), together[7:8])


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_embedding_and_norms_match_the_reference(dtype):
    def run(ops):
        hidden, normed = give(ops, torch.empty(3, 1100)), give(ops, torch.empty(3, 1100), dtype)
        ops.embed(hidden, ops.pack(table), give(ops, torch.tensor([6, 0, 6]).int()))
        ops.rms_norm(normed, hidden, ops.place(weights[0]), 1e-5)
        ops.norm_heads(normed, ops.place(weights[1, :880].view(4, 220)), 1e-5)
        return normed.float().cpu()

    table, weights = torch.randn(7, 1100).to(dtype), torch.randn(2, 1100)
    assert_near(run(triton_ops(dtype)), run(REFERENCE), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gelu_gate_the_added_norm_and_the_soft_cap_match_the_reference(dtype):
    check_gemma_ops(triton_ops(dtype), TOLERANCES[dtype])


def attend(ops, sequences, steps, shape, dtype, rule=CAUSAL):
    """Runs steps of (row, start, stop) through scattered blocks that begin full of NaN."""
    heads, kv_heads, head_dim, block_size = shape
    per_row = -(-max(map(len, sequences)) // block_size)
    tables = give(ops, torch.randperm(per_row * len(sequences)).int())
    cache = give(ops, torch.full((2, len(tables), kv_heads, block_size, head_dim), torch.nan, dtype=dtype))
    table = ops.place(rotations(Rope("default", rope_theta=1e4), head_dim, 1100))
    outputs = [[] for _ in sequences]
    for step in steps:
        qkv = give(ops, torch.cat([sequences[row][start:stop] for row, start, stop in step]), dtype)
        positions = give(ops, torch.cat([torch.arange(start, stop) for _, start, stop in step]).int())
        starts = give(
            ops, torch.cat([torch.full((stop - start,), row * per_row) for row, start, stop in step]).int()
        )
        batch, out = (
            Batch(positions, positions, starts, tables),
            give(ops, torch.empty(len(qkv), heads * head_dim), dtype),
        )
        ops.rope_and_store(qkv, table, cache, batch)
        ops.attend(out, qkv, cache, batch, rule)
        for (row, _, _), piece in zip(step, out.split([stop - start for _, start, stop in step]), strict=True):
            outputs[row].append(piece.float().cpu())
    return torch.cat([piece for pieces in outputs for piece in pieces])


def in_chunks(lengths, size):
    return [
        [(row, start, min(start + size, length)) for row, length in enumerate(lengths) if start < length]
        for start in range(0, max(lengths), size)
    ]


@pytest.mark.parametrize(
    "shape, rule, dtype",
    [
        ((4, 2, 16, 16), CAUSAL, torch.float16),
        ((7, 1, 22, 5), Attention(window=20, scale=0.3, soft_cap=4.0), torch.float32),
        *[((8, 2, 128, 16), rule, torch.bfloat16) for rule in (CAUSAL, Attention(window=300)) if ON_GPU],
    ],
)
def test_attention_matches_the_reference_and_itself_however_it_is_chunked_and_split(
    monkeypatch, shape, rule, dtype
):
    if not ON_GPU:
        monkeypatch.setattr(gpu, "SPLIT", 64)  # so that a context short enough to interpret has several
    torch.manual_seed(0)
    ops, lengths = triton_ops(dtype), [1, 17, 1100 if ON_GPU else 135]
    sequences = [torch.randn(n, (shape[0] + 2 * shape[1]) * shape[2]).to(dtype).float() for n in lengths]
    whole = attend(ops, sequences, in_chunks(lengths, 2000), shape, dtype, rule)
    assert_near(whole, attend(REFERENCE, sequences, in_chunks(lengths, 50), shape, dtype, rule), dtype)

    end = lengths[-1]
    steps = [
        [(2, 0, end - 14)],
        [(1, 0, 3), (2, end - 14, end - 2), (0, 0, 1)],
        [(2, end - 2, end - 1), (1, 3, 17)],
        [(2, end - 1, end)],
    ]
    for ops in (triton_ops(dtype, num_cores) for num_cores in (1, 50)):  # which spread few contexts, and all
        assert torch.equal(attend(ops, sequences, steps, shape, dtype, rule), whole)


def spread_rows(lengths):
    """Which rows of a step of one token each are spread on an H100, and the number of items of work."""
    ops = gpu.TritonOps(DEVICE, torch.float16, max_length=131072)
    positions, starts = give(ops, torch.tensor(lengths).int() - 1), give(ops, torch.arange(len(lengths)).int())
    num_items, _, *slots = ops._plan(Batch(starts, positions, starts, starts), 16, 8)[
        : 2 + len(lengths)
    ].tolist()
    return [row for row, slot in enumerate(slots) if slot >= 0], num_items


def test_a_context_is_spread_for_its_length_whatever_the_size_of_the_step():
    assert spread_rows([2000]) == ([0], 4)
    assert spread_rows([1000] * 1500 + [131072]) == ([1500], 1500 + 256)
    assert spread_rows([1000] * 63 + [32000]) == ([63], 63 + 63)
    assert spread_rows([4000] * 64) == ([], 64)
    # The slots are too few for all that are over their share.
    assert spread_rows([131072] + [20000] * 20) == ([0], 256 + 20)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_just_the_tokens_that_see_it(bad):
    ops, clean = triton_ops(torch.float32), torch.randn(12, 48)
    spoiled = clean.clone()
    spoiled[4, 40] = bad
    args = [[(0, 0, 12)]], (1, 1, 16, 16), torch.float32, Attention(window=3)
    expected, got = (attend(ops, [tokens], *args) for tokens in (clean, spoiled))
    assert got[4:7].isnan().all()
    assert torch.equal(got[:4], expected[:4]) and torch.equal(got[7:], expected[7:])


def test_a_block_beyond_32_bits_of_offset_is_reached():
    ops, last = triton_ops(torch.float16), 2**31 // 256 + 3
    half = torch.empty(
        last + 1, 1, 16, 16, dtype=torch.float16, device=DEVICE
    )  # untouched, so it costs nothing
    cache = half.expand(2, *half.shape)  # keys and values share it, and are given the same numbers
    qkv, out = give(ops, torch.arange(16.0).repeat(1, 3).half()), give(ops, torch.empty(1, 16).half())
    zero = give(ops, torch.zeros(1).int())
    batch = Batch(zero, zero, zero, zero + last)
    ops.rope_and_store(qkv, None, cache, batch)
    ops.attend(out, qkv, cache, batch)
    assert half[last, 0, 0].tolist() == out[0].tolist() == list(range(16))


def test_sampling_picks_what_the_reference_picks_alone_or_in_company():
    torch.manual_seed(0)
    settings = [
        (0.0, 0, 1.0, 0.0),
        (1.0, 0, 1.0, 0.0),
        (0.5, 7, 1.0, 0.0),
        (1.5, 0, 0.8, 0.0),
        (1.0, 0, 1.0, 0.1),
        (2.0, 20, 0.9, 0.3),
    ]
    settings += [(1e-30, 0, 1.0, 0.0), (1.0, 0, 1e-9, 0.0), (1.0, 10**9, 1.0, 0.0)]
    draws = [Draw(*setting, uniform) for setting in settings for uniform in (0.13, 0.77)]
    logits = (torch.randn(len(draws), 5000) * 3).bfloat16().float()
    logits[::2, 100:4500] = -torch.inf
    ops = triton_ops(torch.float32)
    together = ops.sample(give(ops, logits), draws)
    assert together == REFERENCE.sample(logits, draws)
    assert ops.sample(give(ops, logits[7:8]), draws[7:8]) == together[7:8]


@pytest.mark.parametrize("top_k, top_p", [(0, 0.9), (40, 1.0), (40, 0.9)])
def test_top_k_and_top_p_read_the_vocabulary_only_a_few_times(monkeypatch, top_k, top_p):
    if ON_GPU:
        pytest.skip("the interpreter does the counting")
    from triton.runtime.interpreter import InterpreterBuilder

    def counting(self, pointers, mask, *rest, real=InterpreterBuilder.create_masked_load):
        loaded.append(mask.data.sum())
        return real(self, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting)
    loaded, draws = [], [Draw(1.0, top_k, top_p, 0.0, 0.6)]
    logits = -1.6 * (torch.randperm(64000, generator=torch.manual_seed(0)) + 1.0).log()[None]  # Zipf's law
    assert triton_ops(torch.float32).sample(logits, draws) == REFERENCE.sample(logits, draws)
    assert 64000 < sum(loaded) < 10 * 64000


def test_steering_does_to_each_line_what_a_cpu_does():
    def some(count):
        return rng.permutation(5000)[:count].astype(np.int32)

    rng, ops = np.random.default_rng(0), triton_ops(torch.float32)
    lines = [
        Adjustments(
            biased=some(count),
            biases=rng.normal(size=count).astype(np.float32),
            repeated=some(2 * count),
            repetition_penalty=1.3,
            counted=some(count // 2),
            penalties=rng.normal(size=count // 2).astype(np.float32),
            mask=rng.integers(256, size=mask_bytes, dtype=np.uint8),
        )
        for count, mask_bytes in [(2400, 628), (3, 0), (0, 628)]
    ]
    lines.insert(1, None)
    logits = torch.randn(4, 5000)
    steered = ops.steered(give(ops, logits), give(ops, torch.from_numpy(packed := steering.pack(lines)))).cpu()
    for line, adjustments in zip(logits, lines, strict=True):
        if adjustments:
            adjustments.apply(line.numpy())
    torch.testing.assert_close(steered, logits)
    assert packed.nbytes - steering.pack(lines[:2] + lines[3:]).nbytes < 100  # for a line with few tokens


def test_a_line_that_is_not_finite_fails_alone():
    logits, ops = torch.full((4, 37), -torch.inf), triton_ops(torch.float32)
    logits[0, 20], logits[1, 36], logits[1, 3], logits[2, 0] = 1, torch.nan, 1, torch.inf
    for draw in (Draw(0.0, 0, 1.0, 0.0, 0.0), Draw(1.0, 5, 0.9, 0.0, 1 - 2**-53), Draw(1.0, 0, 1.0, 0.0, 0.0)):
        assert ops.sample(give(ops, logits), [draw] * 4) == [20, None, None, None]


def test_scores_are_the_log_sum_exp_the_rank_and_the_likeliest():
    logits, ops = torch.randn(2, 5000), triton_ops(torch.float32)
    logits[0, [4999, 9]] = 7
    out = give(ops, torch.zeros(2, gpu.score_width(3)))
    ops.score_into(out, give(ops, logits), *(give(ops, torch.tensor(x).int()) for x in ([11, 0], [3, -1])))
    third = logits[0].topk(3).indices[2]
    rank = 1 + (logits[0] > logits[0, 11]).sum()
    expected = torch.tensor(
        [logits[0].logsumexp(0), logits[0, 11], rank, 9, 7, 4999, 7, third, logits[0, third]]
    )
    torch.testing.assert_close(out[0, :9].cpu(), expected)
    assert not out[1].any()
    torch.testing.assert_close(torch.tensor(ops.log_normalizers(give(ops, logits))), logits.logsumexp(1))


def test_a_line_of_scores_is_as_wide_as_its_caller_makes_it():
    logits, ops = torch.randn(2, 100), triton_ops(torch.float32)
    out = give(ops, torch.zeros(2, gpu.score_width(40)))
    ops.score_into(out, give(ops, logits), *(give(ops, torch.tensor(x).int()) for x in ([0, 0], [40, 40])))
    assert out[:, 3::2].cpu().tolist() == logits.topk(40).indices.tolist()
