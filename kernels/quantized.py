"""Quantized weights before a back end packs them, and quantizing at load."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from creche.kernels.choice import GROUP_SIZE

CHUNK_VALUES = 1 << 16  # weights quantized at a time, so that they stay in the CPU's cache between passes


@attrs.frozen(eq=False)
class Quantized:
    """A weight is (level - zero) * scale."""

    levels: Tensor  # uint8 [outputs, groups, group_size]; the last group may run past `num_inputs`
    scales: Tensor  # fp32 [outputs, groups], of which a back end need keep only 16 significant bits
    zeros: Tensor  # uint8 [outputs, groups]
    bits: int
    num_inputs: int
    # Whether a product rounds its inputs to 8 bits, in the same groups of 32. It is False for a checkpoint's
    # own quantized weights, which have 4 bits, in groups that fill whole 32-bit words.
    rounds_inputs: bool = True
    order: Tensor | None = None  # int32: the input that each column multiplies, if they are not in order

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.levels), self.num_inputs

    @property
    def group_size(self) -> int:
        return self.levels.shape[2]

    def __getitem__(self, rows: Tensor) -> "Quantized":
        return attrs.evolve(self, levels=self.levels[rows], scales=self.scales[rows], zeros=self.zeros[rows])

    def widen(self) -> Tensor:
        weights = (self.levels.float() - self.zeros[..., None]) * self.scales[..., None]
        weights = weights.flatten(1)[:, : self.num_inputs]
        return weights if self.order is None else weights[:, self.order.argsort()]

    def is_stored_like(self, other: object) -> bool:
        if not isinstance(other, Quantized):
            return False
        if self.order is None or other.order is None:
            return self.order is other.order and self.group_size == other.group_size
        return self.order.equal(other.order) and self.group_size == other.group_size


def quantize(weight: Tensor, bits: int) -> Quantized:
    """Each group's levels span its own range. Its scale is then refitted to them by least squares."""
    groups = in_groups(weight)
    top = 2**bits - 1
    levels = torch.empty(groups.shape, dtype=torch.uint8)
    scales, zeros = torch.empty(groups.shape[:2]), torch.empty(groups.shape[:2], dtype=torch.uint8)
    step = max(CHUNK_VALUES // weight.shape[1], 1)
    for rows in (slice(first, first + step) for first in range(0, len(weight), step)):
        x = groups[rows].float()
        low, high = x.amin(-1, keepdim=True).clamp_(max=0), x.amax(-1, keepdim=True).clamp_(min=0)
        inverse = top / (high - low).clamp_(min=1e-30)
        zero = (-low * inverse).round_()
        level = (x * inverse).round_().add_(zero).clamp_(0, top)
        levels[rows], zeros[rows] = level, zero[..., 0]
        level -= zero
        scales[rows] = (x * level).sum(-1) / level.square_().sum(-1).clamp_(min=1)
    return Quantized(
        levels, (scales.view(torch.int32) & ~0xFF).view(torch.float32), zeros, bits, weight.shape[1]
    )


def round_inputs(x: Tensor) -> Tensor:
    """`x` rounded to 8 bits in groups and widened again: the values that a product on integers multiplies."""
    groups = in_groups(x)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((groups * (1 / scales)).round() * scales).flatten(1)[:, : x.shape[1]]


def in_groups(x: Tensor, size: int = GROUP_SIZE) -> Tensor:
    """From [rows, inputs] to [rows, groups, size], padded with zeros."""
    if padding := -x.shape[1] % size:
        x = functional.pad(x, (0, padding))
    return x.reshape(len(x), -1, size)
