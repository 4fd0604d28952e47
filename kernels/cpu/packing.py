"""Packing weights into the panels that formats.h reads."""

from collections.abc import Callable, Sequence
from enum import IntEnum

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from creche.kernels.choice import MINIFLOAT_STEP
from creche.kernels.minifloats import Minifloats
from creche.kernels.ops import Matrix, Weight
from creche.kernels.quantized import Quantized, in_groups

Format = IntEnum("Format", "FLOAT BF16 F16 PAIRED INT8 INT4 NIBBLES FP8 MXFP4", start=0)
DTYPES = {torch.float32: Format.FLOAT, torch.bfloat16: Format.BF16, torch.float16: Format.F16}


def describe(matrix: Matrix) -> tuple[int, ...]:
    """The fields of formats.h's Matrix."""
    addresses = [
        0 if tensor is None else tensor.data_ptr() for tensor in (matrix.data, matrix.bias, matrix.order)
    ]
    panel_bytes = matrix.data.stride(0) * matrix.data.itemsize
    return *addresses, matrix.format, matrix.num_outputs, matrix.num_inputs, panel_bytes, matrix.group_size


@attrs.frozen
class Packer:
    lanes: int  # floats in one of the CPU's vectors
    pairs: bool  # whether bf16 is packed for the dot instruction
    empty: Callable[[Sequence[int], torch.dtype], Tensor]

    def pack(self, parts: Sequence[Weight], bias: Tensor | None) -> Matrix:
        """`parts` is one weight, or the gate and up projections of a gated matrix."""
        first = parts[0]
        kind = self._format(first)
        if isinstance(first, Minifloats):
            panels = self._minifloat_panels([part for part in parts if isinstance(part, Minifloats)])
        else:
            panels = self._panels([_columns(part, kind) for part in parts if not isinstance(part, Minifloats)])
        group_size = 0 if isinstance(first, Tensor) else first.group_size
        matrix = Matrix(panels, first.shape[0], first.shape[1], format=kind, group_size=group_size)
        if kind == Format.PAIRED:
            matrix = attrs.evolve(matrix, data=matrix.data.view(torch.bfloat16))
        if isinstance(first, Quantized):
            matrix = attrs.evolve(matrix, order=first.order)
        if bias is not None:
            matrix = attrs.evolve(matrix, bias=self._panels(bias.float()[:, None].chunk(len(parts))))
        return matrix

    def _format(self, weight: Weight) -> Format:
        if isinstance(weight, Tensor):
            return Format.PAIRED if weight.dtype == torch.bfloat16 and self.pairs else DTYPES[weight.dtype]
        if isinstance(weight, Minifloats):
            return {8: Format.FP8, 4: Format.MXFP4}[weight.bits]
        return {8: Format.INT8, 4: Format.INT4}[weight.bits] if weight.rounds_inputs else Format.NIBBLES

    def _panels(self, parts: Sequence[Tensor]) -> Tensor:
        """From [outputs, depth] to [panels, depth, 2, lanes]. In bf16 the last two axes are swapped."""
        interleaved = parts[0].dtype == torch.bfloat16
        last = (self.lanes, 2) if interleaved else (2, self.lanes)
        panels = self.empty((self._num_panels(parts), parts[0].shape[1], *last), parts[0].dtype)
        _fill(panels.mT if interleaved else panels, parts)
        return panels

    def _minifloat_panels(self, parts: Sequence[Minifloats]) -> Tensor:
        """[panels, groups, bytes]: a group's codes, 16 bits of each column at a time, and then its scales."""
        words, scales = [_words(part) for part in parts], [part.scales for part in parts]
        _, num_groups, depth = words[0].shape
        sizes = [2 * self.lanes * size for size in (2 * depth, scales[0].itemsize)]
        panels = self.empty((self._num_panels(words), num_groups, sum(sizes)), torch.uint8)
        for_words, for_scales = panels.split_with_sizes(sizes, dim=2)
        _fill(for_words.view(torch.int16).view(len(panels), num_groups, depth, 2, self.lanes), words)
        _fill(for_scales.view(scales[0].dtype).view(len(panels), num_groups, 2, self.lanes), scales)
        return panels

    def _num_panels(self, parts: Sequence[Tensor]) -> int:
        return -(-len(parts[0]) * len(parts) // (2 * self.lanes))


def _fill(panels: Tensor, parts: Sequence[Tensor]) -> None:
    """From [outputs, ...] to [panels, ..., 2, lanes]. Outputs past the last are zeros."""
    for part, target in zip(parts, panels.movedim((-2, -1), (1, 2)).chunk(len(parts), dim=1), strict=True):
        width = target.shape[1] * target.shape[2]
        whole = len(part) // width
        source = part[: whole * width].reshape(target[:whole].shape)
        for half in range(target.shape[1]):
            target[:whole, half] = source[:, half]
        if padding := -len(part) % width:
            last = torch.cat([part[whole * width :], part.new_zeros(padding, *part.shape[1:])])
            target[whole] = last.view(target[whole].shape)


def _words(weight: Minifloats) -> Tensor:
    """int16 [outputs, groups, depth], with each group padded to whole steps."""
    per_byte = 8 // weight.bits
    groups = in_groups(weight.codes, weight.group_size // per_byte)
    if padding := -weight.group_size % MINIFLOAT_STEP:
        groups = functional.pad(groups, (0, padding // per_byte))
    if any(offset % 2 for offset in (groups.storage_offset(), *groups.stride()[:2])):
        groups = groups.clone(memory_format=torch.contiguous_format)  # a rank's part may start on an odd byte
    return groups.view(torch.int16)


def _columns(weight: Tensor | Quantized, kind: Format) -> Tensor:
    """[outputs, depth]: what each column of a panel holds, in order."""
    if isinstance(weight, Tensor):
        return (
            in_groups(weight, 2).contiguous().flatten(1).view(torch.int32) if kind == Format.PAIRED else weight
        )
    words = weight.levels.contiguous().view(torch.int32)
    if weight.bits == 4:
        words = words[..., ::2] | words[..., 1::2] << 4
    scales = weight.scales.contiguous().view(torch.int32) & ~0xFF | weight.zeros
    return torch.cat([words, scales[..., None]], dim=-1).flatten(1)
