"""The ops in plain torch: the definition that other back ends are tested against.

torch's products change in their last bits with the batch, so this back end is not batch-invariant.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from creche.kernels import reference_recurrence
from creche.kernels.choice import Activation, Clamp, Gate
from creche.kernels.low_rank import NO_SLOT, LowRank
from creche.kernels.minifloats import Minifloats
from creche.kernels.ops import CAUSAL, Attention, Batch, DeltaRule, Draw, Experts, LayerNorm, Matrix, Weight
from creche.kernels.quantized import Quantized, round_inputs

ROUNDS_INPUTS = 1  # the `Matrix.format` of a weight whose product rounds its inputs
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "tanh": torch.tanh,
}


class ReferenceOps:
    name = "reference"
    operand_dtype = torch.float32

    def __init__(self, num_threads: int = 1) -> None:
        self._num_threads = num_threads

    def start_threads(self) -> None:
        torch.set_num_threads(self._num_threads)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(torch.float32, copy=True)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        if isinstance(weight, Quantized):
            return Matrix(weight.widen(), *weight.shape, ROUNDS_INPUTS * weight.rounds_inputs, bias=bias)
        if isinstance(weight, Minifloats):
            return Matrix(weight.widen(), *weight.shape, bias=bias)
        return Matrix(weight.to(torch.float32, copy=True), weight.shape[0], weight.shape[1], bias=bias)

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None = None) -> Matrix:
        first = self.pack(gate, bias)
        return attrs.evolve(first, data=torch.cat([first.data, self.pack(up).data]))

    def pack_experts(self, experts: Experts) -> Experts:
        return experts

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return calls

    def interject(self, call: Callable[[], object]) -> None:
        call()

    def embed(self, out: Tensor, table: Matrix, token_ids: Tensor) -> None:
        out.copy_(table.data[token_ids])

    def add_lookup(self, out: Tensor, table: Tensor, indices: Tensor) -> None:
        out.add_(table[indices])

    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        out.copy_(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight)

    def add_rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        self.rms_norm(normed := torch.empty_like(x), x, weight, eps)
        out.add_(normed)

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        heads = qkv.view(len(qkv), -1, weights.shape[1])[:, : len(weights)]
        self.rms_norm(heads, heads, weights, eps)

    def layer_norm(self, out: Tensor, x: Tensor, norm: LayerNorm) -> None:
        out.copy_(x.copy_(functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias, norm.eps)))

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        out.copy_(_product(x, matrix))

    def add_linear(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        out.add_(_product(x, matrix))

    def gated_linear(self, out: Tensor, x: Tensor, matrix: Matrix, activation: Gate = "silu") -> None:
        gate, up = _product(x, matrix).chunk(2, dim=-1)
        out.copy_((functional.silu(gate) if activation == "silu" else ACTIVATIONS[activation](gate)) * up)

    def activated_linear(self, out: Tensor, x: Tensor, matrix: Matrix, activation: Activation) -> None:
        out.copy_(ACTIVATIONS[activation](_product(x, matrix)))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def add_experts(self, out: Tensor, x: Tensor, scores: Tensor, experts: Experts) -> None:
        weights, chosen = scores.softmax(-1).topk(experts.num_active)
        if experts.normalize:
            weights /= weights.sum(-1, keepdim=True)
        for index, (gate_up, down) in enumerate(zip(experts.gate_ups, experts.downs, strict=True)):
            rows, ranks = torch.where(chosen == index)
            if len(rows):
                gate, up = _product(x[rows], gate_up).chunk(2, dim=-1)
                gated = _clamped(gate, up, experts.clamp) if experts.clamp else functional.silu(gate) * up
                out[rows] += weights[rows, ranks, None] * _product(gated, down)

    def rope_and_store(
        self, qkv: Tensor, rotations: Tensor | None, cache: Tensor, batch: Batch, scales: Tensor | None = None
    ) -> None:
        _, _, num_kv_heads, block_size, head_dim = cache.shape
        heads = qkv.view(len(qkv), -1, head_dim)
        if rotations is not None:
            cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)
            turning = heads[:, : heads.shape[1] - num_kv_heads, : rotations.shape[1]]
            low, high = turning.chunk(2, dim=-1)
            turning.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        if not num_kv_heads:
            return

        blocks = batch.tables[batch.table_starts + batch.positions // block_size]
        offsets = batch.positions % block_size
        new = heads[:, -2 * num_kv_heads :].view(-1, 2, num_kv_heads, head_dim)
        if scales is not None:
            new = new / scales[..., None]
        if cache.itemsize == 1:
            largest = torch.finfo(cache.dtype).max
            new = new.clamp(-largest, largest).where(new.isfinite(), torch.nan)
        cache[:, blocks, :, offsets] = new.to(cache.dtype)

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, rule: Attention = CAUSAL) -> None:
        block_size, head_dim = cache.shape[-2:]
        table_starts, counts = batch.table_starts.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
        first = 0
        for table_start, count in zip(table_starts.tolist(), counts.tolist(), strict=True):
            row = slice(first, first + count)
            first += count
            stop = int(batch.positions[row][-1]) + 1
            context = torch.arange(max(stop - count + 1 - rule.window, 0) if rule.window else 0, stop)
            blocks = batch.tables[table_start + context // block_size]
            stored = cache[:, blocks, :, context % block_size].float()
            if rule.kv_scales is not None:
                stored *= rule.kv_scales[..., None]
            keys, values = stored.movedim(0, 2)
            queries = qkv[row, : out.shape[1]].view(count, -1, head_dim).transpose(0, 1)
            out[row] = _attend(queries, keys, values, rule).transpose(0, 1).flatten(1)

    def delta_rule(
        self, out: Tensor, qkv: Tensor, gates: Tensor, cache: Tensor, batch: Batch, rule: DeltaRule
    ) -> None:
        reference_recurrence.delta_rule(out, qkv, gates, cache, batch, rule)

    def gate(self, x: Tensor, gates: Tensor, activation: Literal["sigmoid", "silu"]) -> None:
        x.view(*gates.shape[:2], -1).mul_(functional.silu(gates) if activation == "silu" else gates.sigmoid())

    def attend_mutually(self, out: Tensor, qkv: Tensor, batch: Batch, head_dim: int) -> None:
        for row in _whole_rows(batch):
            queries, keys, values = qkv.view(len(qkv), 3, -1, head_dim)[row].permute(1, 2, 0, 3)
            weights = (queries @ keys.mT * head_dim**-0.5).softmax(-1)
            out[row] = (weights @ values).transpose(0, 1).flatten(1)

    def pool(self, out: Tensor, x: Tensor, batch: Batch, *, takes_max: bool) -> None:
        for row in _whole_rows(batch):
            out[row.start] = x[row].amax(0) if takes_max else x[row].mean(0)

    def log_normalizers(self, logits: Tensor) -> list[float]:
        return logits.logsumexp(-1).tolist()

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        return [_sample(line, draw) for line, draw in zip(logits, draws, strict=True)]


def _product(x: Tensor, matrix: Matrix) -> Tensor:
    sums = functional.linear(round_inputs(x) if matrix.format == ROUNDS_INPUTS else x, matrix.data, matrix.bias)
    if matrix.low_rank:
        _add_deltas(sums, x, matrix.low_rank)
    return sums


def _clamped(gate: Tensor, up: Tensor, clamp: Clamp) -> Tensor:
    gate = gate.clamp(max=clamp.limit)
    return gate * (clamp.alpha * gate).sigmoid() * (up.clamp(-clamp.limit, clamp.limit) + 1)


def _add_deltas(sums: Tensor, x: Tensor, low_rank: LowRank) -> None:
    slots = low_rank.slots[: len(x)]
    for slot in set(slots.tolist()) - {NO_SLOT}:
        lines = slots == slot
        for part, columns in enumerate(sums.split_with_sizes(low_rank.widths, dim=1)):
            a, b = low_rank.read(slot, part)
            columns[lines] += (x[lines] @ a.T * low_rank.scales[slot, part]) @ b


def _whole_rows(batch: Batch) -> list[slice]:
    starts = torch.where(batch.positions == 0)[0].tolist()
    return [slice(*ends) for ends in pairwise([*starts, len(batch.positions)])]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, rule: Attention) -> Tensor:
    """The tensors are [heads, positions, head_dim], and the queries are those of the last positions."""
    count, length = queries.shape[1], keys.shape[1]
    window = rule.window or length
    if count > 1 and not (keys.isfinite().all() and values.isfinite().all()):
        # A mask does not hide NaN, which would spread back to the tokens before it.
        seen = [slice(max(end - window, 0), end) for end in range(length - count + 1, length + 1)]
        return torch.cat(
            [_attend(queries[:, [i]], keys[:, s], values[:, s], rule) for i, s in enumerate(seen)], 1
        )
    visible = torch.ones(count, length, dtype=torch.bool).tril(length - count).triu(length - count - window + 1)
    grouped = queries.reshape(len(keys), -1, count, queries.shape[2])
    scores = grouped @ keys[:, None].mT * (rule.scale or queries.shape[2] ** -0.5)
    if rule.soft_cap:
        scores = (scores / rule.soft_cap).tanh() * rule.soft_cap
    scores = scores.masked_fill(~visible, -torch.inf)
    if rule.sinks is not None:
        scores = torch.cat([scores, rule.sinks.view(len(keys), -1, 1, 1).expand(-1, -1, count, 1)], -1)
    attended: Tensor = scores.softmax(-1)[..., :length] @ values[:, None]
    return attended.flatten(0, 1)


def _sample(logits: Tensor, draw: Draw) -> int | None:
    if not logits.max().isfinite():
        return None
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / draw.temperature).exp()
    if 0 < draw.top_k < len(logits):
        weights[logits < logits.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ranked, order = logits.sort(descending=True)
        mass = weights[order].cumsum(0)
        weights[logits < ranked[torch.searchsorted(mass, draw.top_p * mass[-1])]] = 0
    weights[weights < draw.min_p] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, draw.uniform * mass[-1], right=True))
