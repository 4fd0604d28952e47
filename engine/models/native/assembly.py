"""Assembling a decoder from a checkpoint. Each matrix is packed before the next is read."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import attrs
import torch
from torch import Tensor

from creche.engine.errors import StartupError
from creche.engine.models.checkpoints.tensors import MISMATCH, check_needless
from creche.engine.models.checkpoints.weights import Weights
from creche.engine.models.config import LayerShape, ModelConfig, QuantFormat
from creche.engine.models.native.decoder import Decoder
from creche.engine.models.native.layers import (
    DeltaNet,
    GatedAttention,
    Layer,
    LayerInput,
    Mlp,
    RmsNorm,
    SelfAttention,
    SharedExpert,
    SparseMlp,
)
from creche.engine.models.native.layout import (
    HEAD,
    HEAD_BITS,
    LayerLayout,
    MlpLayout,
    Projection,
    cut,
    embedding_of,
    head_of,
    layer_input_of,
    layer_of,
)
from creche.engine.models.native.rope import rotations
from creche.engine.models.native.sharding import Shard, whole
from creche.engine.models.quantization.reading import input_order, is_quantized, read_quantized
from creche.kernels.minifloats import Minifloats, stack_minifloats
from creche.kernels.ops import Attention, DeltaRule, Experts, Matrix, Ops, Weight
from creche.kernels.quantized import Quantized, quantize


@attrs.frozen
class Assembly:
    config: ModelConfig
    weights: Weights
    ops: Ops
    dtype: torch.dtype
    bits: int | None  # what the layers are quantized to as they load. The embedding stays as it is
    on_read: Callable[[int], object]  # called with the number of weights in each matrix
    shard: Shard = attrs.Factory(lambda self: whole(self.config), takes_self=True)
    kv_scales: Mapping[int, Tensor] = attrs.Factory(dict)  # placed, by layer

    def decoder(self, max_length: int) -> Decoder:
        config = self.config
        # The largest tensors go first, so that their copies do not add to the peak.
        embedding = head = self.matrix(embedding_of(config, self.shard))
        if config.packs_head(self.bits):
            head = attrs.evolve(self, bits=self.bits and HEAD_BITS).matrix(head_of(config, self.shard))
        ropes = [(config.rope_of(index), shape.head_dim) for index, shape in enumerate(config.shapes)]
        tables = {
            (r, dim): self.ops.place(rotations(r, dim, max_length)) if r else None for r, dim in set(ropes)
        }
        return Decoder(
            config=self.shard.narrow(config),
            ops=self.ops,
            max_length=max_length,
            embedding=embedding,
            layers=tuple(self._layer(index, tables[rope]) for index, rope in enumerate(ropes)),
            final_norm=self._norm("model.norm"),
            lm_head=head,
        )

    def matrix(self, *parts: Projection) -> Matrix:
        return self.ops.pack(_stack(_alike([self._weight(part) for part in parts])), self._bias(*parts))

    def check_nothing_is_left(self, *, truncated: bool) -> None:
        if self.config.tied_embeddings:
            self.weights.skip(f"{HEAD}.weight")  # tying.py has found it equal to the embedding
        check_needless(list(self.weights.unread), cut_from=self.config.num_layers if truncated else None)

    def _layer(self, index: int, rotations: Tensor | None) -> Layer:
        config, layout = self.config, layer_of(self.config, index, self.shard)
        shape = config.shapes[index]
        layer = Layer(
            mixer_norm=self._norm(f"{layout.name}.input_layernorm"),
            mixer=self._delta_net(index, layout)
            if shape.recurrence
            else self._attention(index, layout, rotations),
            feed_forward_norm=self._norm(f"{layout.name}.post_attention_layernorm"),
            feed_forward=self._feed_forward(layout),
            kv_from=shape.kv_from,
            own_input=self._layer_input(layout.name, index) if config.layer_input_size else None,
            scale=self._scalar(f"{layout.name}.layer_scalar") if config.style.scales_layers else None,
        )
        if not config.style.norms_outputs:
            return layer
        return attrs.evolve(
            layer,
            mixer_output_norm=self._norm(f"{layout.name}.post_attention_layernorm"),
            feed_forward_norm=self._norm(f"{layout.name}.pre_feedforward_layernorm"),
            feed_forward_output_norm=self._norm(f"{layout.name}.post_feedforward_layernorm"),
        )

    def _attention(self, index: int, layout: LayerLayout, rotations: Tensor | None) -> SelfAttention:
        config = self.config
        shape, attention = self.shard.narrow(config).shapes[index], f"{layout.name}.self_attn"
        if shape.kv_from is not None:  # a checkpoint may hold these all the same
            self.weights.skip_all(f"{attention}.k_", f"{attention}.v_")
        kind = partial(GatedAttention, head_dim=shape.head_dim) if shape.gates_output else SelfAttention
        return kind(
            qkv=self.matrix(*layout.qkv),
            qk_norm=self._qk_norm(attention, shape) if config.qk_norm else None,
            output=self.matrix(layout.output),
            rotations=rotations,
            rule=Attention(
                window=config.windows[index] if config.windows else 0,
                scale=config.attention_scale,
                sinks=self._sinks(attention) if config.style.has_sinks else None,
                kv_scales=self.kv_scales.get(index),
            ),
            norm_eps=config.norm_eps,
        )

    def _delta_net(self, index: int, layout: LayerLayout) -> DeltaNet:
        full, own = self.config.shapes[index].delta, self.shard.narrow(self.config).shapes[index].delta
        assert full and own
        name, heads, read = (
            f"{layout.name}.linear_attn",
            cut(self.shard.of_layer(index).heads),
            self.weights.read,
        )
        taps = read(f"{name}.conv1d.weight", full.qkv_size, 1, full.num_taps)[:, 0]
        rule = DeltaRule(
            shape=own,
            taps=self.ops.place(torch.cat([taps[cut(part.outputs)] for part in layout.qkv]).T.contiguous()),
            rates=self.ops.place(read(f"{name}.A_log", full.num_value_heads).float().exp()[heads]),
            biases=self.ops.place(read(f"{name}.dt_bias", full.num_value_heads)[heads]),
        )
        norm = read(f"{name}.norm.weight", own.value_dim)  # unlike the other norms, never stored less 1
        output_gate, head_gates = (self.matrix(*parts) for parts in layout.gates)
        return DeltaNet(
            qkv=self.matrix(*layout.qkv),
            output_gate=output_gate,
            head_gates=head_gates,
            output=self.matrix(layout.output),
            rule=rule,
            head_norm=self.ops.place(norm.repeat(own.num_value_heads, 1)),
            norm_eps=self.config.norm_eps,
        )

    def _layer_input(self, name: str, index: int) -> LayerInput:
        config = self.config
        table, projection, gate, output = map(self.matrix, layer_input_of(config, index))
        weight = self.ops.place(self._norm_weight("model.per_layer_projection_norm", config.layer_input_size))
        # Gemma divides the projection by the root of hidden_size before this norm. A larger eps does the same.
        norm = RmsNorm(weight, config.norm_eps * config.hidden_size)
        return LayerInput(
            table, projection, gate, output, norm, self._norm(f"{name}.post_per_layer_input_norm")
        )

    def _sinks(self, name: str) -> Tensor:
        return self.ops.place(self.weights.read(f"{name}.sinks", self.config.num_heads)[cut(self.shard.heads)])

    def _scalar(self, name: str) -> Tensor:
        return self.ops.place(self.weights.read(name, 1))

    def _feed_forward(self, layout: LayerLayout) -> Mlp | SparseMlp:
        mlps, mixture = [self._mlp(mlp) for mlp in layout.mlps], self.config.mixture
        if not (layout.router and mixture):
            return mlps[0]
        gate_ups, downs = tuple(mlp.gate_up for mlp in mlps), tuple(mlp.down for mlp in mlps)
        experts = self.ops.pack_experts(
            Experts(gate_ups, downs, mixture.num_active, mixture.normalize, clamp=mixture.clamp)
        )
        shared = layout.shared and SharedExpert(self._mlp(layout.shared[0]), self.matrix(layout.shared[1]))
        return SparseMlp(self.matrix(layout.router), experts, shared)

    def _mlp(self, layout: MlpLayout) -> Mlp:
        quant_format, down = self.config.quant_format, layout.down
        if (
            quant_format
            and down.is_cut
            and (order := input_order(self.weights, quant_format, down)) is not None
        ):
            return self._regrouped_mlp(layout, quant_format, order[cut(down.inputs)])
        gate, up = _alike([self._weight(layout.gate), self._weight(layout.up)])
        gate_up = self.ops.pack_gated(gate, up, self._bias(layout.gate, layout.up))
        return Mlp(gate_up, self.matrix(layout.down), self.config.style.gate)

    def _regrouped_mlp(self, layout: MlpLayout, quant_format: QuantFormat, own: Tensor) -> Mlp:
        """A rank's part of an MLP under act-order, which scatters the inputs of each of `down`'s groups.

        The rank takes the inner units in `own`, which make whole groups, instead of a contiguous range.
        """
        parts = [attrs.evolve(part, outputs=range(part.num_outputs)) for part in (layout.gate, layout.up)]
        self.on_read(layout.gate.size + layout.up.size + layout.down.size)
        gate, up = _alike([self._read(part)[own + part.offset] for part in parts])
        bias = self._bias(*parts)
        gate_up = self.ops.pack_gated(gate, up, None if bias is None else bias.view(2, -1)[:, own].flatten())
        down = read_quantized(self.weights, quant_format, layout.down, inputs_sorted=True)
        return Mlp(gate_up, self.ops.pack(down, self._bias(layout.down)), self.config.style.gate, units=own)

    def _weight(self, projection: Projection) -> Weight:
        self.on_read(projection.size)
        return self._read(projection)

    def _read(self, projection: Projection) -> Weight:
        name, quant_format = projection.name, self.config.quant_format
        if quant_format and is_quantized(self.weights, quant_format, projection):
            return read_quantized(self.weights, quant_format, projection)
        shape = projection.num_outputs, projection.num_inputs
        weight = self.weights.read_part(f"{name}.weight", shape, projection.outputs, projection.inputs)
        return quantize(weight, self.bits) if self.bits and projection.quantizable else weight.to(self.dtype)

    def _bias(self, *parts: Projection) -> Tensor | None:
        def read(part: Projection) -> Tensor:
            return self.weights.read(f"{part.name}.bias", part.num_outputs)[cut(part.outputs)]

        if parts[0].has_bias:
            bias = torch.cat([read(part) for part in parts])
            # Where ranks sum their parts of a product, only the first adds the bias.
            return None if parts[0].inputs.start else bias
        for part in parts:  # AutoGPTQ saves zeros where the model has no bias
            if self.weights.has(f"{part.name}.bias") and read(part).any():
                raise StartupError(f"the checkpoint has an extra tensor {part.name}.bias: {MISMATCH}")
        return None

    def _norm(self, name: str) -> RmsNorm:
        weight = self._norm_weight(name, self.config.hidden_size)
        return RmsNorm(self.ops.place(weight), self.config.norm_eps)

    def _qk_norm(self, name: str, shape: LayerShape) -> Tensor:
        weights = [self._norm_weight(f"{name}.q_norm", shape.head_dim)] * shape.num_heads
        if count := shape.num_own_kv_heads:
            key = self._norm_weight(f"{name}.k_norm", shape.head_dim)
            weights += [key] * count + [torch.ones_like(key)] * count * self.config.style.norms_values
        return self.ops.place(torch.stack(weights))

    def _norm_weight(self, name: str, width: int) -> Tensor:
        weight = self.weights.read(f"{name}.weight", width).float()
        return weight + 1 if self.config.style.norms_from_one else weight


def _alike(parts: Sequence[Weight]) -> Sequence[Weight]:
    """Parts of one matrix must be stored alike. The few checkpoints whose parts are not get them in fp32."""
    first = parts[0]
    if all(isinstance(part, Tensor) for part in parts) or (
        not isinstance(first, Tensor) and all(map(first.is_stored_like, parts))
    ):
        return parts
    return [part.float() if isinstance(part, Tensor) else part.widen() for part in parts]


def _stack(parts: Sequence[Weight]) -> Weight:
    if len(parts) == 1:
        return parts[0]
    if minifloats := [part for part in parts if isinstance(part, Minifloats)]:
        return stack_minifloats(minifloats)
    if quantized := [part for part in parts if isinstance(part, Quantized)]:
        levels, scales, zeros = map(
            torch.cat, zip(*((p.levels, p.scales, p.zeros) for p in quantized), strict=True)
        )
        return attrs.evolve(quantized[0], levels=levels, scales=scales, zeros=zeros)
    return torch.cat([part for part in parts if isinstance(part, Tensor)])
