"""Reading quantized matrices.

The three formats of 4-bit integers are read into one. Each puts eight in an int32, from the lowest bits up.
"""

import torch
from torch import Tensor

from creche.engine.errors import StartupError
from creche.engine.models.checkpoints.weights import Weights
from creche.engine.models.config import QuantFormat
from creche.engine.models.native.layout import Projection, cut, own_group_size
from creche.engine.models.quantization.minifloats import read_fp8, read_mxfp4
from creche.kernels.ops import Weight
from creche.kernels.quantized import Quantized, in_groups


def is_quantized(weights: Weights, quant_format: QuantFormat, projection: Projection) -> bool:
    """Whether this matrix is held in that format. A checkpoint's tensors decide, whatever its config lists."""
    name = projection.name
    if ".embed_tokens" in name:
        return False
    if weights.has(f"{name}.weight") and not quant_format.at_load:
        return quant_format.method == "fp8" and weights.is_fp8(f"{name}.weight")
    is_packed = any(weights.has(f"{name}.{suffix}") for suffix in ("qweight", "weight_packed", "blocks"))
    return is_packed or (projection.quantizable and quant_format.covers(name))


def input_order(weights: Weights, quant_format: QuantFormat, projection: Projection) -> Tensor | None:
    """The permutation that regroups the inputs that act-order has scattered; None if they are in groups."""
    name = f"{projection.name}.{'weight_g_idx' if quant_format.method == 'compressed-tensors' else 'g_idx'}"
    if not weights.has(name):
        return None
    size = _group_size(weights, quant_format, projection)
    group_of_input = weights.read_integers(name, projection.num_inputs)
    groups, order = group_of_input.sort(stable=True)
    if not groups.equal(torch.arange(len(groups), dtype=groups.dtype) // size):
        raise StartupError(
            f"the g_idx of {projection.name} does not put {size} inputs in each group: download it again"
        )
    return None if groups.equal(group_of_input) else order.int()


def read_quantized(
    weights: Weights, quant_format: QuantFormat, projection: Projection, *, inputs_sorted: bool = False
) -> Weight:
    """Read this rank's part of a matrix. Only its own words are read, unless act-order scatters it.

    With `inputs_sorted`, the matrix will be given its inputs in `input_order`, and the rank's range of inputs
    is a range of that order.
    """
    if quant_format.method == "fp8":
        return read_fp8(weights, quant_format, projection)
    if quant_format.method == "mxfp4":
        return read_mxfp4(weights, projection)
    return _read_levels(weights, quant_format, projection, inputs_sorted)


def _read_levels(
    weights: Weights, quant_format: QuantFormat, projection: Projection, inputs_sorted: bool
) -> Weight:
    name, outputs, inputs = projection.name, projection.num_outputs, projection.num_inputs
    if inputs % 8:
        raise StartupError(
            f"{name} has {inputs} inputs, but 4-bit weights need a multiple of 8: use 16-bit ones"
        )
    compressed = quant_format.method == "compressed-tensors"
    scales_name, size = _scales_name(quant_format, name), _group_size(weights, quant_format, projection)
    groups, words = -(-inputs // size), -(-outputs // 8)

    def read(suffix: str, *shape: int) -> Tensor:
        return weights.read_integers(f"{name}.{suffix}", *shape)

    order = input_order(weights, quant_format, projection)
    rows, columns = projection.outputs, projection.inputs if order is None else range(inputs)

    if compressed:
        levels = _nibbles(read("weight_packed", outputs, inputs // 8)[cut(rows), cut(columns, 8)])
        scales = weights.read(scales_name, outputs, groups)
        zeros = torch.full((outputs, groups), 8, dtype=torch.uint8)
        if weights.has(f"{name}.weight_zero_point"):
            zeros = _nibbles(read("weight_zero_point", words, groups).T).T
        weights.skip(f"{name}.weight_shape")
    else:
        scales = weights.read(scales_name, groups, outputs).T
        if quant_format.method == "awq":
            levels = _awq_columns(read("qweight", inputs, words)[cut(columns), cut(rows, 8)])[rows.start % 8 :]
            zeros = _awq_columns(read("qzeros", groups, words))
        else:
            levels = _nibbles(read("qweight", inputs // 8, outputs)[cut(columns, 8), cut(rows)].T)
            zeros = _nibbles(read("qzeros", groups, words)).T + int(quant_format.method == "gptq")
    levels = levels[: len(rows), 0 if quant_format.method == "awq" else columns.start % 8 :][:, : len(columns)]
    if order is not None and inputs_sorted:
        levels, columns, order = levels[:, order[cut(projection.inputs)]], projection.inputs, None

    own_size = own_group_size(size, columns, inputs)
    own_groups = torch.arange(columns.start, columns.stop, own_size) // size
    scales, zeros = (table[cut(rows)][:, own_groups] for table in (scales, zeros))
    levels = in_groups(levels if order is None else levels.index_select(1, order), own_size)
    weight = Quantized(
        levels, scales.float(), zeros, bits=4, num_inputs=len(columns), rounds_inputs=False, order=order
    )
    if columns != projection.inputs:  # every group is scattered over the ranks
        return weight.widen()[:, cut(projection.inputs)]
    return weight.widen() if own_size % 8 else weight


def _scales_name(quant_format: QuantFormat, name: str) -> str:
    return f"{name}.weight_scale" if quant_format.method == "compressed-tensors" else f"{name}.scales"


def _group_size(weights: Weights, quant_format: QuantFormat, projection: Projection) -> int:
    """The config's group size, unless the shape of this module's scales shows that it has another."""
    inputs, shape = projection.num_inputs, weights.shape(_scales_name(quant_format, projection.name))
    size = min(quant_format.group_size or inputs, inputs)
    groups = shape[-1 if quant_format.method == "compressed-tensors" else 0] if shape else 0
    return inputs // groups if groups not in (0, -(-inputs // size)) and inputs % (8 * groups) == 0 else size


def _nibbles(words: Tensor) -> Tensor:
    """From [rows, words] to uint8 [rows, 8 * words]."""
    pairs = words.contiguous().view(torch.uint8).to(torch.int16)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def _awq_columns(words: Tensor) -> Tensor:
    """From [rows, words] to uint8 [8 * words, rows]. A word holds its even columns, and then its odd ones."""
    turned = words.T.contiguous()
    columns = torch.empty(len(turned), 8, len(words), dtype=torch.uint8)
    for column in range(8):
        columns[:, column] = turned >> 4 * (column // 2 + column % 2 * 4)
    return columns.bitwise_and_(15).flatten(0, 1)
