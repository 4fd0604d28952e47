"""The memory that a rank's matrices take once a back end has packed them, from the config alone."""

from collections.abc import Iterator

import attrs

from creche.engine.models.config import ModelConfig
from creche.engine.models.native.layout import (
    HEAD_BITS,
    Projection,
    dense_of,
    embedding_of,
    head_of,
    layer_input_of,
    layer_of,
    own_group_size,
)
from creche.engine.models.native.sharding import Shard
from creche.engine.models.pooling.encoders import encoder_layer_of
from creche.kernels.choice import GROUP_SIZE, round_up

GROUP_BYTES = 4  # the scale and the zero of a group of quantized weights
MINIFLOATS = {"fp8": (8, 4), "mxfp4": (4, 1)}  # the bits of a weight, and the bytes of a group's scale


@attrs.frozen
class Panels:
    """How a back end stores a matrix: its outputs are padded to whole panels."""

    width: int = 1  # in outputs. In a gated matrix, the gate and up projections each fill half of every panel
    pairs_inputs: bool = False  # an odd number of inputs is padded too, for the bf16 dot product
    minifloat_step: int | None = None  # if set, every group of FP8 or MXFP4 is padded to a multiple of it


@attrs.frozen
class _Matrix:
    parts: tuple[Projection, ...]  # packed as one
    bits: int | None  # what it is quantized to as it loads
    gated: bool = False


@attrs.frozen
class Footprint:
    config: ModelConfig
    shard: Shard
    bits: int | None  # what the weights are quantized to as they load
    float_bytes: int  # of a weight that is not quantized
    widened_bytes: int  # of a quantized weight that cannot be kept in its groups
    keeps_quantized: bool  # the reference back end widens every weight
    panels: Panels

    @property
    def num_weights(self) -> int:
        return sum(part.size for matrix in self._matrices() for part in matrix.parts)

    @property
    def num_bytes(self) -> int:
        return sum(self._num_outputs(matrix) * self._bytes_per_output(matrix) for matrix in self._matrices())

    def _matrices(self) -> Iterator[_Matrix]:
        config, shard, bits = self.config, self.shard, self.bits
        if config.packs_head(bits):
            yield _Matrix((head_of(config, shard),), bits and HEAD_BITS)
        if config.foreign:  # only the total is known, so it stands as one matrix
            yield _Matrix((Projection("layers", config.num_layer_weights // GROUP_SIZE, GROUP_SIZE),), bits)
            return
        yield _Matrix((embedding_of(config, shard),), None)
        yield from (_Matrix((dense_of(dense),), None) for dense in config.dense_layers)
        if config.encoding:
            for own in (encoder_layer_of(config, index, shard) for index in range(config.num_layers)):
                yield from (_Matrix(parts, bits) for parts in (own.qkv, (own.output,), (own.up,), (own.down,)))
            return
        for index in range(config.num_layers) if config.layer_input_size else ():
            yield from (_Matrix((part,), None) for part in layer_input_of(config, index))
        for layer in (layer_of(config, index, shard) for index in range(config.num_layers)):
            for parts in layer.qkv, (layer.output,), *layer.gates:
                yield _Matrix(parts, bits if parts[0].quantizable else None)
            if layer.router:
                yield _Matrix((layer.router,), None)
            if layer.shared:
                yield _Matrix(layer.shared[1:], None)
            for mlp in layer.mlps + (layer.shared[:1] if layer.shared else ()):
                yield from (_Matrix((mlp.gate, mlp.up), bits, gated=True), _Matrix((mlp.down,), bits))

    def _num_outputs(self, matrix: _Matrix) -> int:
        if matrix.gated:
            return 2 * round_up(len(matrix.parts[0].outputs), max(self.panels.width // 2, 1))
        return round_up(sum(len(part.outputs) for part in matrix.parts), self.panels.width)

    def _bytes_per_output(self, matrix: _Matrix) -> int:
        quant_format, first = self.config.quant_format, matrix.parts[0]
        num_inputs = len(first.inputs)
        if not self.keeps_quantized:
            return num_inputs * self.float_bytes
        quantized = [
            part
            for part in matrix.parts
            if quant_format and part.quantizable and quant_format.covers(part.name)
        ]
        if quant_format and quantized:
            size = own_group_size(quant_format.group_size or first.num_inputs, first.inputs, first.num_inputs)
            scattered = quant_format.act_order and first.is_cut and first.name.endswith("o_proj")
            # In these cases `read_quantized`, or `_alike` in assembly.py, widens a matrix to floats.
            if scattered or len(quantized) < len(matrix.parts):
                return num_inputs * self.widened_bytes
            if quant_format.method in MINIFLOATS:
                return self._minifloat_bytes(num_inputs, size, *MINIFLOATS[quant_format.method])
            if size % 8:
                return num_inputs * self.widened_bytes
            return -(-num_inputs // size) * (size // 2 + GROUP_BYTES)
        if matrix.bits:
            return -(-num_inputs // GROUP_SIZE) * (GROUP_SIZE * matrix.bits // 8 + GROUP_BYTES)
        return round_up(num_inputs, 2 if self.panels.pairs_inputs else 1) * self.float_bytes

    def _minifloat_bytes(self, num_inputs: int, group_size: int, bits: int, scale_bytes: int) -> int:
        num_groups, step = -(-num_inputs // group_size), self.panels.minifloat_step
        padded = num_groups * round_up(group_size, step) if step else num_inputs
        return padded * bits // 8 + num_groups * scale_bytes
