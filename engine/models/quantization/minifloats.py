"""Reading a rank's part of a matrix in FP8 or MXFP4."""

import torch
from torch import Tensor

from creche.engine.errors import StartupError
from creche.engine.models.checkpoints.tensors import MISMATCH
from creche.engine.models.checkpoints.weights import Weights
from creche.engine.models.config import QuantFormat
from creche.engine.models.native.layout import Projection, cut, own_group_size
from creche.engine.models.quantization.formats import MX_GROUP_SIZE
from creche.kernels.minifloats import Minifloats, fp8_scales, round_to_fp8


def read_fp8(weights: Weights, quant_format: QuantFormat, projection: Projection) -> Minifloats:
    name, shape = projection.name, (projection.num_outputs, projection.num_inputs)
    block = quant_format.block_height or shape[0], min(quant_format.group_size or shape[1], shape[1])
    if quant_format.at_load and weights.has(f"{name}.weight"):
        whole = weights.read(f"{name}.weight", *shape)
        scales, size = _own_scales(fp8_scales(whole, *block), *block, projection)
        codes = round_to_fp8(whole[cut(projection.outputs), cut(projection.inputs)], scales, size)
    else:
        codes = weights.read_fp8(f"{name}.weight", *shape)[cut(projection.outputs), cut(projection.inputs)]
        scales, size = _own_scales(*_read_grid(weights, projection, *block), projection)
    return Minifloats(codes, scales, bits=8, group_size=size)


def read_mxfp4(weights: Weights, projection: Projection) -> Minifloats:
    name, inputs = projection.name, projection.inputs
    groups, rest = divmod(projection.num_inputs, MX_GROUP_SIZE)
    if rest or inputs.start % 2 or inputs.stop % 2:
        raise StartupError(
            f"{name} has {projection.num_inputs} inputs, but MXFP4 needs a multiple of {MX_GROUP_SIZE}, "
            "and an even number on each rank: use 16-bit weights"
        )
    blocks = weights.read_bytes(f"{name}.blocks", projection.num_outputs, groups, MX_GROUP_SIZE // 2)
    grid = weights.read_bytes(f"{name}.scales", projection.num_outputs, groups)
    scales, size = _own_scales(grid, 1, MX_GROUP_SIZE, projection)
    codes = blocks.flatten(1)[cut(projection.outputs), cut(inputs, 2)]
    return Minifloats(codes, scales, bits=4, group_size=size)


def _read_grid(weights: Weights, projection: Projection, height: int, width: int) -> tuple[Tensor, int, int]:
    """The scales in two axes, and the height and width of the block that each covers.

    Their shape decides that, since a config may give each module its own. Whatever its name says,
    `weight_scale_inv` multiplies the weights, as `weight_scale` does.
    """
    outputs, inputs, name = projection.num_outputs, projection.num_inputs, f"{projection.name}.weight_scale"
    if weights.has(f"{name}_inv"):
        name += "_inv"
    shape = weights.shape(name) if weights.has(name) else (-(-outputs // height), -(-inputs // width))
    grid = weights.read_scales(name, *shape)
    if shape in ((), (1,), (outputs,)):
        grid = grid.view(-1, 1)
    if grid.ndim == 2 and grid.numel():
        height, width = _block_size(outputs, grid.shape[0], height), _block_size(inputs, grid.shape[1], width)
        if height and width:
            return grid, height, width
    raise StartupError(f"tensor {name} has shape {shape}, which fits no blocks of its weight: {MISMATCH}")


def _block_size(length: int, num_blocks: int, usual: int) -> int:
    """0 if there is none. Only blocks of the config's size may leave a short one at the end."""
    if -(-length // usual) == num_blocks:
        return usual
    return 0 if length % num_blocks else length // num_blocks


def _own_scales(grid: Tensor, height: int, width: int, projection: Projection) -> tuple[Tensor, int]:
    """The scales of this rank's groups, for each of its outputs; and the size of those groups."""
    rows, columns = projection.outputs, projection.inputs
    size = own_group_size(width, columns, projection.num_inputs)
    scales = grid.index_select(0, torch.arange(rows.start, rows.stop) // height)
    if size == width and columns.start % width == 0:
        return scales[:, cut(columns, width)], size
    return scales[:, torch.arange(columns.start, columns.stop, size) // width], size
