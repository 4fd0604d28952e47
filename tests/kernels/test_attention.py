import pytest
import torch

from creche.engine.models.config import Rope
from creche.engine.models.native.rope import rotations
from creche.kernels.ops import CAUSAL, Attention, Batch
from creche.kernels.reference import ReferenceOps
from support.paged import EIGHT_BITS, SCALES, SINKS, PagedCase, check_only_its_window_is_spoiled, check_rounding

LENGTHS = [1, 16, 17, 150, 63]


def attend(ops, sequences, steps, heads, kv_heads, head_dim, block_size, dtype, rule=CAUSAL):
    """Runs steps of (row, start, stop) through scattered blocks that begin full of NaN."""
    per_row = -(-max(map(len, sequences)) // block_size)
    tables = torch.randperm(per_row * len(sequences)).int()
    cache = torch.full((2, len(tables), kv_heads, block_size, head_dim), torch.nan, dtype=dtype)
    table = rotations(Rope("default", rope_theta=1e4), head_dim, 1100)
    outputs = [[] for _ in sequences]
    for step in steps:
        qkv = torch.cat([sequences[row][start:stop] for row, start, stop in step])
        positions = torch.cat([torch.arange(start, stop) for _, start, stop in step]).int()
        starts = torch.cat([torch.full((stop - start,), row * per_row) for row, start, stop in step]).int()
        batch = Batch(positions, positions, starts, tables)
        out = torch.empty(len(qkv), heads * head_dim)
        ops.rope_and_store(qkv, table, cache, batch)
        ops.attend(out, qkv, cache, batch, rule)
        for (row, _, _), piece in zip(step, out.split([stop - start for _, start, stop in step]), strict=True):
            outputs[row].append(piece)
    return torch.cat([piece for pieces in outputs for piece in pieces])


def in_chunks(size):
    return [
        [(row, start, min(start + size, length)) for row, length in enumerate(LENGTHS) if start < length]
        for start in range(0, max(LENGTHS), size)
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape", [(9, 3, 64, 16), (1, 1, 2, 16), (7, 1, 22, 48), (4, 4, 80, 32), (8, 2, 128, 16)]
)
def test_attention_matches_the_reference_and_itself_at_any_chunk_size(native, shape, dtype):
    heads, kv_heads, head_dim, _ = shape
    torch.manual_seed(0)
    sequences = [torch.randn(length, (heads + 2 * kv_heads) * head_dim) * 2 for length in LENGTHS]
    whole = attend(native, sequences, in_chunks(150), *shape, dtype)
    expected = attend(ReferenceOps(), sequences, in_chunks(40), *shape, dtype)
    torch.testing.assert_close(whole, expected, atol=1e-4, rtol=1e-4)

    for size in (1, 5, 37):
        assert torch.equal(attend(native, sequences, in_chunks(size), *shape, dtype), whole)
    alone = [[(row, 0, length)] for row, length in enumerate(LENGTHS)]
    assert torch.equal(attend(native, sequences, alone, heads, kv_heads, head_dim, 64, dtype), whole)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stored_values_round_as_torch_does(native, dtype):
    exact = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    ties = (exact[:-1] + exact[1:]) / 2
    values = torch.cat([exact, ties, ties * 1.0001, ties * 0.9999, torch.tensor([65520.0, 1e9, 1e-30])])
    width = len(values)
    qkv = torch.cat([torch.zeros(2 * width), values])[None]
    cache = torch.zeros(2, 1, 1, 16, width, dtype=dtype)
    zero = torch.zeros(1, dtype=torch.int32)
    native.rope_and_store(qkv, torch.zeros(1, width), cache, Batch(zero, zero, zero, zero))
    torch.testing.assert_close(cache[1, 0, 0, 0], values.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_spoils_no_earlier_one(native, bad):
    shape, clean = (2, 2, 20, 16, torch.float32), torch.randn(23, 120)
    spoiled = clean.clone()
    spoiled[16, 40:] = bad
    for ops, tolerance in [(native, 0), (ReferenceOps(), 1e-5)]:
        expected, got = (attend(ops, [tokens], [[(0, 0, 23)]], *shape) for tokens in (clean, spoiled))
        torch.testing.assert_close(got[:16], expected[:16], atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", [(3, 1, 32, 16), (1, 1, 20, 48)])
@pytest.mark.parametrize(
    "rule",
    [CAUSAL, Attention(window=1), Attention(window=3), Attention(window=300), Attention(70, 0.5, 5.0)],
    ids=str,
)
def test_long_contexts_windows_and_caps_match_the_reference_at_any_chunk_size(native, shape, rule):
    torch.manual_seed(0)
    tokens = torch.randn(790, (shape[0] + 2) * shape[2]) * 2

    def run(ops, size):
        steps = [[(0, start, min(start + size, 790))] for start in range(0, 790, size)]
        return attend(ops, [tokens], steps, *shape, torch.bfloat16, rule)

    whole = run(native, 790)
    torch.testing.assert_close(whole, run(ReferenceOps(), 200), atol=1e-4, rtol=1e-4)
    for size in (1, 7):  # so few queries that threads share their contexts
        assert torch.equal(run(native, size), whole)


def test_what_has_left_the_window_spoils_nothing(native):
    shape, clean = (1, 1, 20, 16, torch.float32, Attention(window=4)), torch.randn(23, 60)
    spoiled = clean.clone()
    spoiled[3, 20:] = torch.nan
    expected, got = (attend(native, [tokens], [[(0, 0, 23)]], *shape) for tokens in (clean, spoiled))
    assert got[3:7].isnan().all()
    assert torch.equal(got[7:], expected[7:])


@pytest.mark.parametrize("rule", [CAUSAL, Attention(window=3), Attention(window=530)], ids=str)
@pytest.mark.parametrize("shape", [(6, 2, 32, 16), (2, 2, 20, 48)])
def test_rows_that_share_blocks_get_the_bits_that_each_gets_alone(native, shape, rule):
    heads, kv_heads, head_dim, block_size = shape
    torch.manual_seed(0)
    # Each row's first token, how many it has, and the positions in which it has the first row's blocks.
    rows = [(800, 1, 0, 864), (770, 3, 0, 768), (30, 2, 0, 0), (520, 1, 0, 480), (256, 1, 0, 288)]
    rows += [(255, 2, 0, 288), (768, 1, 0, 768), (510, 4, 0, 528), (790, 1, 48, 768), (800, 1, 0, 768)]
    tables = torch.randperm(len(rows) * 864 // block_size).int().view(len(rows), -1)
    for table, (_, _, start, stop) in zip(tables, rows, strict=True):
        table[start // block_size : stop // block_size] = tables[0, start // block_size : stop // block_size]
    cache = torch.randn(2, tables.numel(), kv_heads, block_size, head_dim).bfloat16()
    queries = [torch.randn(count, (heads + 2 * kv_heads) * head_dim) for _, count, _, _ in rows]

    def run(some):
        positions = torch.cat([rows[i][0] + torch.arange(rows[i][1]) for i in some]).int()
        starts = torch.tensor([i * tables.shape[1] for i in some for _ in queries[i]]).int()
        batch, out = (
            Batch(positions, positions, starts, tables.flatten()),
            torch.empty(len(starts), heads * head_dim),
        )
        native.attend(out, torch.cat([queries[i] for i in some]), cache, batch, rule)
        return out

    for _ in range(10):
        some = torch.randperm(len(rows))[: torch.randint(2, len(rows) + 1, ())].tolist()
        assert torch.equal(run(some), torch.cat([run([i]) for i in some]))


@pytest.mark.parametrize("window, block_size", [(20, 16), (300, 16), (70, 48), (20, 1024)])
def test_blocks_may_lie_among_other_layers_and_those_behind_the_window_may_hold_anything(
    native, window, block_size
):
    case = PagedCase(length=1100, block_size=block_size, rule=Attention(window))
    expected, stops = case.expected(), [*range(37, 1090, 37), *range(1090, 1100)]
    for ops in (native, ReferenceOps()):
        kept = case.run(ops, stops)
        torch.testing.assert_close(kept, expected, atol=1e-5, rtol=1e-5)
        assert torch.equal(case.run(ops, stops, gives_back=True), kept)


@pytest.mark.parametrize("window", [0, 20])
def test_a_sink_takes_its_share_of_the_weight_at_any_chunk_size(native, window):
    case = PagedCase(length=530, rule=Attention(window, scale=0.4, sinks=SINKS))
    whole = case.run(native, [])
    for got in (whole, case.run(ReferenceOps(), [100])):
        torch.testing.assert_close(got, case.expected(), atol=1e-5, rtol=1e-5)
    assert torch.equal(case.run(native, [3, 300, 528, 529]), whole)


@pytest.mark.parametrize("dtype", EIGHT_BITS, ids=str)
@pytest.mark.parametrize("heads, head_dim, window", [(2, 22, 0), (6, 64, 0), (14, 80, 20)])
def test_a_cache_of_8_bits_is_scaled_saturates_and_gives_the_same_bits_at_any_chunk_size(
    native, dtype, heads, head_dim, window
):
    rule = Attention(window, kv_scales=SCALES * 1.1)
    case = PagedCase(length=300, heads=heads, head_dim=head_dim, dtype=dtype, rule=rule)
    whole, expected = case.run(native, []), case.expected()
    for got in (whole, case.run(ReferenceOps(), [100])):
        torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-5)
    assert torch.equal(case.run(native, [3, 200, 298, 299], gives_back=window > 0), whole)


@pytest.mark.parametrize("dtype", EIGHT_BITS, ids=str)
def test_8_bits_round_as_torch_does_and_hide_nothing_that_is_not_finite(native, dtype):
    for ops in (native, ReferenceOps()):
        check_rounding(ops, dtype)
        for column, bad in [(80, torch.nan), (85, -torch.inf), (120, -torch.nan), (127, torch.inf)]:
            check_only_its_window_is_spoiled(ops, dtype, column, bad)
