"""Weights in floats of 8 or 4 bits before a back end packs them, and rounding to FP8 at load."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from creche.kernels.quantized import in_groups

E4M3_MAX = 448.0
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the values of the codes that have no sign bit


@attrs.frozen(eq=False)
class Minifloats:
    """A weight is a small float times the scale of its group: FP8 (e4m3), or MXFP4 (e2m1)."""

    codes: Tensor  # uint8 [outputs, inputs * bits / 8]; the first of a byte's two is in its low bits
    scales: Tensor  # [outputs, groups]: fp32 in FP8, and in MXFP4 their exponents as uint8
    bits: int
    group_size: int  # the last group may have fewer inputs

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 8 // self.bits

    def __getitem__(self, rows: Tensor) -> "Minifloats":
        return attrs.evolve(self, codes=self.codes[rows], scales=self.scales[rows])

    def widen(self) -> Tensor:
        if self.bits == 8:
            values, scales = self.codes.view(torch.float8_e4m3fn).float(), self.scales
        else:
            codes = torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(1)
            values = torch.tensor([*E2M1, *(-value for value in E2M1)])[codes.int()]
            scales = from_exponents(self.scales)
        return values * scales.repeat_interleave(self.group_size, dim=1)[:, : values.shape[1]]

    def is_stored_like(self, other: object) -> bool:
        return isinstance(other, Minifloats) and (self.bits, self.group_size) == (other.bits, other.group_size)


def stack_minifloats(parts: Sequence[Minifloats]) -> Minifloats:
    """Each output has its own scales, so the parts keep theirs."""
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    return attrs.evolve(parts[0], codes=codes, scales=scales)


def from_exponents(exponents: Tensor) -> Tensor:
    """Powers of two, from bytes that are biased as fp32's exponent is."""
    return (exponents.int() << 23).view(torch.float32)


def fp8_scales(weight: Tensor, height: int, width: int) -> Tensor:
    """For each block of that size, the scale that takes its largest weight to FP8's largest."""
    groups = in_groups(weight, width)
    largest = torch.maximum(groups.amax(-1), -groups.amin(-1)).float()
    return in_groups(largest.T, height).amax(-1).T.div(E4M3_MAX).clamp_(min=1e-30)


def round_to_fp8(weight: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """The codes, given the scales of each output's groups."""
    values = (in_groups(weight, group_size) / scales[..., None]).clamp_(-E4M3_MAX, E4M3_MAX)
    return values.to(torch.float8_e4m3fn).view(torch.uint8).flatten(1)[:, : weight.shape[1]]
