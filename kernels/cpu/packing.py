"""Packing weights into the panels that formats.h reads."""

from collections.abc import Callable, Sequence
from enum import IntEnum

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from creche.kernels.ops import Matrix, Weight
from creche.kernels.quantized import Quantized

Format = IntEnum("Format", "FLOAT BF16 F16 PAIRED INT8 INT4", start=0)
DTYPES = {torch.float32: Format.FLOAT, torch.bfloat16: Format.BF16, torch.float16: Format.F16}


def describe(matrix: Matrix) -> tuple[Tensor | int, ...]:
    """The fields of formats.h's Matrix."""
    panel_bytes = matrix.data.stride(0) * matrix.data.itemsize
    return (
        matrix.data,
        0,
        0,
        matrix.format,
        matrix.num_outputs,
        matrix.num_inputs,
        panel_bytes,
        matrix.group_size,
    )


@attrs.frozen
class Packer:
    lanes: int
    pairs: bool  # whether bf16 is packed for the dot instruction
    empty: Callable[[Sequence[int], torch.dtype], Tensor]

    def pack(self, *parts: Weight) -> Matrix:
        """One weight, or a gate and an up."""
        first = parts[0]
        num_outputs, num_inputs = first.shape
        if isinstance(first, Quantized):
            panels = self._panels([_words(part) for part in parts if isinstance(part, Quantized)])
            kind = Format.INT8 if first.bits == 8 else Format.INT4
            return Matrix(panels, num_outputs, num_inputs, kind, first.group_size)
        plain = [part for part in parts if isinstance(part, Tensor)]
        if first.dtype == torch.bfloat16 and self.pairs:
            even = [functional.pad(part, (0, 1)) if num_inputs % 2 else part.contiguous() for part in plain]
            panels = self._panels([part.view(torch.int32) for part in even])
            return Matrix(panels, num_outputs, num_inputs, Format.PAIRED)
        return Matrix(self._panels(plain), num_outputs, num_inputs, DTYPES[first.dtype])

    def _panels(self, parts: Sequence[Tensor]) -> Tensor:
        """From [outputs, depth] to [panels, depth, 2, lanes]. In bf16 the last two axes are swapped."""
        num_outputs, depth = parts[0].shape
        width = 2 * self.lanes // len(parts)
        interleaved = parts[0].dtype == torch.bfloat16
        shape = (-(-num_outputs // width), depth, *((self.lanes, 2) if interleaved else (2, self.lanes)))
        panels = self.empty(shape, parts[0].dtype)
        columns = panels.permute(0, 3, 2, 1) if interleaved else panels.permute(0, 2, 3, 1)
        whole = num_outputs // width
        for part, target in zip(parts, columns.chunk(len(parts), dim=1), strict=True):
            source = part[: whole * width].view(target[:whole].shape)
            for half in range(target.shape[1]):
                target[:whole, half] = source[:, half]
            if padding := -num_outputs % width:
                target[whole] = functional.pad(part[whole * width :], (0, 0, 0, padding)).view(
                    target[whole].shape
                )
        return panels


def _words(weight: Quantized) -> Tensor:
    """[outputs, words]: for each group, its levels and then its scale and zero."""
    levels = weight.levels
    if weight.bits == 4:
        low, high = levels.unflatten(-1, (-1, 2, 4)).view(torch.int32).unbind(-2)
        levels = (low | high << 4).flatten(2)
    scales = weight.scales.view(torch.int32) & ~0xFF | weight.zeros
    return torch.cat([levels.view(torch.int32), scales[..., None]], dim=-1).flatten(1)
