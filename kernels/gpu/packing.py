"""Putting weights on the device, in the layouts that products.py reads.

Here `Matrix.format` is the bits of a weight in FP8 or MXFP4, and otherwise 0.
"""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from creche.kernels.choice import BackendError
from creche.kernels.minifloats import Minifloats
from creche.kernels.ops import Matrix, Weight
from creche.kernels.quantized import Quantized


def pack(parts: Sequence[Weight], bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> Matrix:
    """`parts` is one weight, or the gate and up projections of a gated matrix, whose outputs then alternate."""

    def joined(tensors: Sequence[Tensor]) -> Tensor:
        moved = [tensor.to(device, copy=True).contiguous() for tensor in tensors]
        return moved[0] if len(moved) == 1 else torch.stack(moved, dim=1).flatten(0, 1)

    first = parts[0]
    num_outputs, num_inputs = first.shape
    bias = None if bias is None else joined(bias.float().chunk(len(parts)))
    if isinstance(first, Tensor):
        return Matrix(
            joined([p.to(dtype) for p in parts if isinstance(p, Tensor)]), num_outputs, num_inputs, bias=bias
        )
    if isinstance(first, Minifloats):
        small = [part for part in parts if isinstance(part, Minifloats)]
        codes, scales = joined([part.codes for part in small]), joined([part.scales for part in small])
        return Matrix(codes, num_outputs, num_inputs, first.bits, first.group_size, bias=bias, scales=scales)
    if first.rounds_inputs:
        raise BackendError("weights that are quantized as they load run only on a CPU")
    quantized = [part for part in parts if isinstance(part, Quantized)]
    levels = joined([part.levels.flatten(1)[:, :num_inputs] for part in quantized])
    words = (levels[:, ::2] | levels[:, 1::2] << 4).view(torch.int32)
    scales = joined([part.scales.contiguous().view(torch.int32) & ~0xFF | part.zeros for part in quantized])
    order = None if first.order is None else first.order.to(device)
    return Matrix(
        words,
        num_outputs,
        num_inputs,
        format=0,
        group_size=first.group_size,
        bias=bias,
        order=order,
        scales=scales,
    )


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with a first axis of experts."""
    first = matrices[0]
    if len({(matrix.format, matrix.group_size, matrix.bias is None) for matrix in matrices}) > 1:
        raise BackendError("on a GPU, a layer's experts must all be stored alike: use --device cpu")
    orders = None
    if any(matrix.order is not None for matrix in matrices):
        plain = torch.arange(first.num_inputs, dtype=torch.int32, device=first.data.device)
        orders = torch.stack([plain if matrix.order is None else matrix.order for matrix in matrices])
    scales, bias = _stacked([m.scales for m in matrices]), _stacked([m.bias for m in matrices])
    data = torch.stack([matrix.data for matrix in matrices])
    return attrs.evolve(first, data=data, order=orders, scales=scales, bias=bias)


def _stacked(tensors: Sequence[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.stack(present) if present else None
