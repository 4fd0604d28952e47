"""The gated delta rule in plain torch, for the reference back end. recurrence.py says what a block holds."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from creche.kernels.choice import MAX_REWIND
from creche.kernels.ops import Batch, DeltaRule
from creche.kernels.recurrence import L2_EPS, DeltaShape


def delta_rule(out: Tensor, qkv: Tensor, gates: Tensor, cache: Tensor, batch: Batch, rule: DeltaRule) -> None:
    shape, size = rule.shape, batch.block_size
    for row in _rows(batch):
        start, table = int(batch.positions[row.start]), batch.tables[int(batch.table_starts[row.start]) :]
        lines = dict(enumerate(torch.cat([qkv[row], gates[row]], dim=1), start))  # by position
        stop, first = start + len(lines), 0
        matrices = torch.zeros(shape.num_value_heads, shape.key_dim, shape.value_dim)
        if start:
            stored, ring, base = _contents(cache[int(table[(start - 1) // size])], shape)
            matrices, first = stored.clone(), int(base.nan_to_num().clamp(max(start - MAX_REWIND, 0), start))
            lines |= {p: ring[p % len(ring)].clone() for p in range(_reach(first, shape), start)}
        for position in range(first, stop):
            edge = position - position % size
            part_stop = min(edge + size, stop)
            if position == max(start, edge, part_stop - MAX_REWIND):
                stored, ring, base = _contents(cache[int(table[position // size])], shape)
                stored[:], base[:] = matrices, position
                for kept in range(_reach(position, shape), part_stop):
                    ring[kept % len(ring)] = lines[kept]
            recent = torch.stack([lines[p] for p in range(_reach(position, shape), position + 1)])
            matrices, answer = _step(matrices, recent, rule)
            if position >= start:
                out[row.start + position - start] = answer.flatten()


def _step(matrices: Tensor, recent: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor]:
    """The matrices after the last token of `recent`, and its output."""
    shape, key_size = rule.shape, rule.shape.num_key_heads * rule.shape.key_dim
    mixed = functional.silu((recent[:, : shape.qkv_size] * rule.taps[-len(recent) :]).sum(0))
    pairs = mixed[: 2 * key_size].view(2, -1, 1, shape.key_dim)
    pairs = pairs * torch.rsqrt(pairs.square().sum(-1, keepdim=True) + L2_EPS)
    queries, keys = pairs.repeat_interleave(shape.num_value_heads // shape.num_key_heads, dim=1)
    values = mixed[2 * key_size :].view(-1, 1, shape.value_dim)
    write, forget = recent[-1, shape.qkv_size :].chunk(2)
    decay = torch.exp(-rule.rates * functional.softplus(forget + rule.biases))
    matrices = matrices * decay[:, None, None]
    matrices = matrices + keys.mT * (write.sigmoid()[:, None, None] * (values - keys @ matrices))
    return matrices, queries @ matrices * shape.key_dim**-0.5


def _reach(position: int, shape: DeltaShape) -> int:
    """The first position that this one's convolution takes in."""
    return max(position - shape.num_taps + 1, 0)


def _contents(block: Tensor, shape: DeltaShape) -> tuple[Tensor, Tensor, Tensor]:
    matrices = block[: shape.ring_start].view(shape.num_value_heads, shape.key_dim, -1)
    ring = block[shape.ring_start : shape.base_at].view(shape.ring_shape)
    return matrices[..., : shape.value_dim], ring, block[shape.base_at : shape.base_at + 1]


def _rows(batch: Batch) -> Iterator[slice]:
    breaks = (batch.table_starts.diff() != 0) | (batch.positions.diff() != 1)
    edges = [0, *(breaks.nonzero().flatten() + 1).tolist(), len(batch.positions)]
    return (slice(*pair) for pair in pairwise(edges))
