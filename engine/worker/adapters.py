"""A worker's slots for adapters, and a decoder whose matrices add what is in them."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from creche.engine.device.protocol import Fill
from creche.engine.models.adapters import pieces
from creche.engine.models.adapters.targets import Parts
from creche.engine.models.native.decoder import AnyDecoder, Decoder
from creche.engine.models.native.layers import DeltaNet, Layer, Mlp, SparseMlp
from creche.engine.models.native.layout import Projection, cut
from creche.engine.models.pooling.model import PoolingModel
from creche.engine.options import Options
from creche.kernels.low_rank import LowRank
from creche.kernels.ops import Matrix


@attrs.frozen
class AdapterSpec:
    layers: Sequence[Sequence[Parts]]  # this rank's part of what `adaptable` lists
    dtype: str


@attrs.frozen(eq=False)
class _Target:
    """Where a projection's bands go, and which of their columns this rank keeps."""

    projection: Projection
    low_rank: LowRank
    part: int
    inputs: slice | Tensor
    outputs: slice | Tensor


class AdapterStore:
    def __init__(self, base: AnyDecoder, spec: AdapterSpec, options: Options) -> None:
        self._ops, self._options, self._dtype = base.ops, options, getattr(torch, spec.dtype)
        self._targets: dict[str, list[_Target]] = {}  # a fused tensor has several
        # The slot of each line that is being computed: a step's tokens, and then those that need logits.
        self.slots = base.ops.empty((options.max_num_batched_tokens,), torch.int32)

        body = base.body if isinstance(base, PoolingModel) else base
        assert isinstance(body, Decoder)
        layers = tuple(self._layer(*pair) for pair in zip(body.layers, spec.layers, strict=True))
        body = attrs.evolve(body, layers=layers)
        self.decoder: AnyDecoder = attrs.evolve(base, body=body) if isinstance(base, PoolingModel) else body

    def fill(self, fill: Fill) -> None:
        if fill.index == 0:
            for low_rank in {target.low_rank for targets in self._targets.values() for target in targets}:
                low_rank.clear(fill.slot)
        for band in pieces.decode(fill.piece):
            for target in self._targets[band.projection]:
                a = self._rows(band.a, band.a_dtype, target.projection.num_inputs)[:, target.inputs]
                b = self._rows(band.b, band.b_dtype, target.projection.num_outputs)[:, target.outputs]
                target.low_rank.extend(fill.slot, target.part, band.first, a, b, band.scale)

    def _rows(self, data: bytes, dtype: str, width: int) -> Tensor:
        return torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).view(-1, width).to(self._dtype)

    def _layer(self, layer: Layer, matrices: Sequence[Parts]) -> Layer:
        mixer, mlp, (qkv, output, *others) = layer.mixer, layer.feed_forward, matrices
        mixer = attrs.evolve(mixer, qkv=self._matrix(mixer.qkv, qkv), output=self._matrix(mixer.output, output))
        if isinstance(mixer, DeltaNet):
            output_gate, head_gates = map(self._matrix, (mixer.output_gate, mixer.head_gates), others)
            mixer = attrs.evolve(mixer, output_gate=output_gate, head_gates=head_gates)
        if isinstance(mlp, Mlp):
            mlp = self._mlp(mlp, *others[-2:])
        elif isinstance(mlp, SparseMlp) and (shared := mlp.shared):
            mlp = attrs.evolve(mlp, shared=attrs.evolve(shared, mlp=self._mlp(shared.mlp, *others[-2:])))
        return attrs.evolve(layer, mixer=mixer, feed_forward=mlp)

    def _mlp(self, mlp: Mlp, gate_up: Parts, down: Parts) -> Mlp:
        first = self._matrix(mlp.gate_up, gate_up, outputs=mlp.units)
        return attrs.evolve(mlp, gate_up=first, down=self._matrix(mlp.down, down, inputs=mlp.units))

    def _matrix(
        self, matrix: Matrix, parts: Parts, inputs: Tensor | None = None, outputs: Tensor | None = None
    ) -> Matrix:
        """A rank with some of the inputs needs only those of A: the ranks' sum of their deltas is the whole."""
        low_rank = LowRank.empty(
            self._ops.empty,
            self._dtype,
            widths=[len(part.outputs) for part in parts],
            num_inputs=matrix.num_inputs,
            num_slots=self._options.num_adapter_slots,
            max_rank=self._options.max_lora_rank,
            slots=self.slots,
        )
        for number, part in enumerate(parts):
            own_inputs = cut(part.inputs) if inputs is None else inputs
            own_outputs = cut(part.outputs) if outputs is None else outputs + part.offset
            self._targets.setdefault(part.name, []).append(
                _Target(part, low_rank, number, own_inputs, own_outputs)
            )
        return attrs.evolve(matrix, low_rank=low_rank)
