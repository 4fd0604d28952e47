"""The gated delta rule on any back end: a row's inputs, a pool of blocks, and transformers' answer."""

import attrs
import torch
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from creche.kernels.ops import Batch, DeltaRule
from creche.kernels.recurrence import DeltaShape

TABLE = 8  # entries for each row


def shape_of(key_heads, value_heads, key_dim, value_dim, taps):
    return DeltaShape(
        num_key_heads=key_heads,
        num_value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        num_taps=taps,
    )


def lines_for(shape, length, seed=0):
    """Each position's qkv and then its gates, in values that every type holds exactly."""
    lines = torch.randn(length, shape.ring_shape[1], generator=torch.Generator().manual_seed(seed))
    return (lines * 32).round() / 32


@attrs.frozen(eq=False)
class Row:
    lines: torch.Tensor  # of the whole sequence
    start: int
    stop: int
    blocks: list


class Layer:
    """Its blocks start as NaN, and lie apart."""

    def __init__(self, ops, shape, block_size=16, num_blocks=12):
        self.ops, self.shape, self.block_size = ops, shape, block_size
        heads, generator = shape.num_value_heads, torch.Generator().manual_seed(1)
        self.taps = torch.randn(shape.num_taps, shape.qkv_size, generator=generator) / 2
        self.rates, self.biases = torch.linspace(0.02, 1.5, heads), torch.linspace(1, -5, heads)
        taps, rates, biases = map(ops.place, (self.taps, self.rates, self.biases))
        self.rule = DeltaRule(shape=shape, taps=taps, rates=rates, biases=biases)
        self.memory = ops.place(torch.full((num_blocks, shape.num_floats + 48), torch.nan))
        self.cache = self.memory[:, 16:-32]

    def step(self, *rows):
        """Each row's output. Only the blocks of the rows' own positions may change."""
        size, device = self.block_size, self.memory.device
        lines = torch.cat([row.lines[row.start : row.stop] for row in rows]).to(device)
        positions = [p for row in rows for p in range(row.start, row.stop)]
        tables = torch.full((len(rows), TABLE), 2**30)
        for table, row in zip(tables, rows, strict=True):
            needed = slice(max(row.start - 1, 0) // size, (row.stop - 1) // size + 1)
            table[needed] = torch.tensor(row.blocks[needed])
        starts = [TABLE * rows.index(row) for row in rows for _ in range(row.start, row.stop)]
        indices = (
            torch.as_tensor(x).to(device, torch.int32) for x in (positions, positions, starts, tables.flatten())
        )
        qkv, gates = (part.contiguous() for part in lines.split([self.shape.qkv_size, 2 * len(self.rates)], 1))
        out = torch.ones(len(lines) + 1, self.shape.value_size, dtype=self.ops.operand_dtype, device=device)

        before = self.memory.clone()
        self.ops.delta_rule(
            out[:-1], qkv.to(out.dtype), gates, self.cache, Batch(*indices, block_size=size), self.rule
        )
        own = [row.blocks[p // size] for row in rows for p in range(row.start, row.stop)]
        before[own, 16:-32] = self.cache[own]
        assert before.view(torch.int32).equal(self.memory.view(torch.int32)) and (out[-1] == 1).all()
        return out[:-1].float().cpu().split([row.stop - row.start for row in rows])

    def expected(self, lines):
        shape, heads = self.shape, self.shape.num_value_heads
        qkv, write, forget = lines.split([shape.qkv_size, heads, heads], 1)
        padded = functional.pad(qkv.T, (shape.num_taps - 1, 0))
        mixed = functional.silu(functional.conv1d(padded, self.taps.T[:, None], groups=shape.qkv_size)).T
        pairs, values = mixed.split([shape.qkv_size - shape.value_size, shape.value_size], 1)
        pairs = pairs.unflatten(1, (2, -1, shape.key_dim)).repeat_interleave(heads // shape.num_key_heads, 2)
        decay = -self.rates * functional.softplus(forget + self.biases)
        inputs = *pairs.unbind(1), values.unflatten(1, (heads, -1)), decay, write.sigmoid()
        out, _ = torch_recurrent_gated_delta_rule(*(x[None] for x in inputs), use_qk_l2norm_in_kernel=True)
        return out[0].flatten(1)


def check_walk(layer, lines, expected, spans, blocks=(5, 2, 7, 0, 3, 9, 1, 4)):
    """A span is a row's start, the end of its true tokens, and the end of the wrong drafts after them."""
    for start, true_stop, stop in spans:
        drafted = torch.cat([lines[:true_stop], torch.full((stop - true_stop, lines.shape[1]), torch.nan)])
        (out,) = layer.step(Row(drafted, start, stop, list(blocks)))
        assert out[: true_stop - start].equal(expected[start:true_stop]), (start, true_stop, stop)


def check_sharing(layer, lines, expected):
    """Two rows go on from one full block, beside a new row and a GPU's padding."""
    other = torch.cat([lines[:16], lines_for(layer.shape, 3, seed=5)])
    (other_expected,) = layer.step(Row(other, 0, 19, [8, 9]))
    layer.step(Row(lines, 0, 16, [3]))
    padding = Row(lines_for(layer.shape, 1, seed=6), 0, 1, [11])
    rows = Row(lines, 0, 16, [6]), Row(other, 16, 19, [3, 4]), Row(lines, 16, 18, [3, 5]), padding, padding
    new, first, second, *_ = layer.step(*rows)
    assert new.equal(expected[:16]) and first.equal(other_expected[16:]) and second.equal(expected[16:18])


def check_gates(ops, tolerance):
    scores = torch.linspace(-30, 30, 5 * 3 * 2 * 11).view(5, 3, 2, 11).half().float()
    for view in (lambda g: g[:, :, 1], lambda g: g[:, :1, 0, :1], lambda g: g.flatten(1)[:, None, :33]):
        for activation, function in ("sigmoid", torch.sigmoid), ("silu", functional.silu):
            x = torch.randn(5, 33).half().float()
            ours = ops.place(x).to(ops.operand_dtype)
            ops.gate(ours, view(ops.place(scores)), activation)
            expected = (x.view(5, view(scores).shape[1], -1) * function(view(scores))).flatten(1)
            torch.testing.assert_close(ours.float().cpu(), expected, atol=tolerance, rtol=tolerance)
