"""The parts that a layer is made of.

A norm fills `x.normed` from `x.hidden`. Each other part reads `x.normed`, and adds its output to `x.hidden`.
"""

from functools import partial

import attrs
import torch
from torch import Tensor

from creche.engine.models.config import ModelConfig
from creche.kernels.choice import Activation, Gate
from creche.kernels.ops import Attention, Batch, DeltaRule, Experts, LayerNorm, Matrix, Ops


@attrs.frozen(eq=False)
class Activations:
    """Buffers that every step reuses, each [tokens, width]."""

    hidden: Tensor  # the residual stream
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gated: Tensor
    scores: Tensor  # a router's, for each expert; or gates that are kept in fp32
    branch: Tensor  # a part's output, where that is normed before it joins the stream
    embedded: Tensor  # these three are a `LayerInput`'s
    projected: Tensor
    layer_input: Tensor

    @classmethod
    def empty(cls, config: ModelConfig, ops: Ops, num_tokens: int) -> "Activations":
        operand = ops.operand_dtype
        dtypes = torch.float32, *[operand] * 4, *[torch.float32] * 2, operand, *[torch.float32] * 2
        return cls(
            *(ops.empty((num_tokens, n), t) for n, t in zip(config.activation_widths, dtypes, strict=True))
        )

    def first(self, num_tokens: int) -> "Activations":
        return Activations(*(buffer[:num_tokens] for buffer in attrs.astuple(self, recurse=False)))


def _narrowed(buffer: Tensor, width: int) -> Tensor:
    """A buffer is as wide as the widest layer needs. A narrower one packs its lines at the front."""
    return buffer.view(-1)[: len(buffer) * width].view(len(buffer), width)


@attrs.frozen(eq=False)
class RmsNorm:
    weight: Tensor
    eps: float

    def apply(self, ops: Ops, x: Activations) -> None:
        ops.rms_norm(x.normed, x.hidden, self.weight, self.eps)


@attrs.frozen(eq=False)
class PostNorm:
    """An encoder's, which norms the residual stream itself."""

    norm: LayerNorm

    def apply(self, ops: Ops, x: Activations) -> None:
        ops.layer_norm(x.normed, x.hidden, self.norm)


Norm = RmsNorm | PostNorm


@attrs.frozen(eq=False, kw_only=True)
class SelfAttention:
    qkv: Matrix
    output: Matrix
    rotations: Tensor | None
    rule: Attention
    qk_norm: Tensor | None  # the weights of a norm on each query and key head, if the family has one
    norm_eps: float

    def add(self, ops: Ops, x: Activations, cache: Tensor, seen: Tensor, batch: Batch) -> None:
        """It writes to `cache`, and attends to `seen`, which is the same unless layers share their KV."""
        qkv, attended = _narrowed(x.qkv, self.qkv.num_outputs), _narrowed(x.attended, self.output.num_inputs)
        ops.linear(qkv, x.normed, self.qkv)
        self._attend(ops, attended, qkv, cache, seen, batch)
        ops.add_linear(x.hidden, attended, self.output)

    def _attend(
        self, ops: Ops, attended: Tensor, qkv: Tensor, cache: Tensor, seen: Tensor, batch: Batch
    ) -> None:
        if self.qk_norm is not None:
            ops.norm_heads(qkv, self.qk_norm, self.norm_eps)
        ops.rope_and_store(qkv, self.rotations, cache, batch, self.rule.kv_scales)
        ops.attend(attended, qkv, seen, batch, self.rule)


@attrs.frozen(eq=False, kw_only=True)
class GatedAttention(SelfAttention):
    """Its first matrix follows each head's query with a gate on what that head attends to."""

    head_dim: int

    def add(self, ops: Ops, x: Activations, cache: Tensor, seen: Tensor, batch: Batch) -> None:
        size = self.output.num_inputs
        lines, attended = _narrowed(x.qkv, self.qkv.num_outputs), _narrowed(x.attended, size)
        queries, gates = lines[:, : 2 * size].view(len(lines), -1, 2, self.head_dim).unbind(2)
        qkv = _narrowed(x.gated, self.qkv.num_outputs - size)
        ops.linear(lines, x.normed, self.qkv)
        ops.interject(partial(qkv[:, :size].view(queries.shape).copy_, queries))
        ops.interject(partial(qkv[:, size:].copy_, lines[:, 2 * size :]))
        self._attend(ops, attended, qkv, cache, seen, batch)
        ops.gate(attended, gates, "sigmoid")
        ops.add_linear(x.hidden, attended, self.output)


@attrs.frozen(eq=False, kw_only=True)
class DeltaNet:
    """A mixer whose memory of earlier tokens is a matrix of a fixed size for each head."""

    qkv: Matrix
    output_gate: Matrix
    head_gates: Matrix  # apart from the others, since quantized checkpoints keep these few weights as floats
    output: Matrix
    rule: DeltaRule
    head_norm: Tensor
    norm_eps: float

    def add(self, ops: Ops, x: Activations, cache: Tensor, seen: Tensor, batch: Batch) -> None:
        qkv, gates = _narrowed(x.qkv, self.qkv.num_outputs), _narrowed(x.scores, self.head_gates.num_outputs)
        recalled, passed = (_narrowed(buffer, self.output.num_inputs) for buffer in (x.attended, x.gated))
        ops.linear(qkv, x.normed, self.qkv)
        ops.linear(passed, x.normed, self.output_gate)
        ops.linear(gates, x.normed, self.head_gates)
        ops.delta_rule(recalled, qkv, gates, cache, batch, self.rule)
        ops.norm_heads(recalled, self.head_norm, self.norm_eps)
        ops.gate(recalled, passed[:, None], "silu")
        ops.add_linear(x.hidden, recalled, self.output)


@attrs.frozen(eq=False)
class MutualAttention:
    """An encoder's: each token sees all of its row."""

    qkv: Matrix
    output: Matrix
    head_dim: int

    def add(self, ops: Ops, x: Activations, cache: Tensor, seen: Tensor, batch: Batch) -> None:
        ops.linear(x.qkv, x.normed, self.qkv)
        ops.attend_mutually(x.attended, x.qkv, batch, self.head_dim)
        ops.add_linear(x.hidden, x.attended, self.output)


@attrs.frozen(eq=False)
class PlainMlp:
    up: Matrix
    down: Matrix
    activation: Activation

    def add(self, ops: Ops, x: Activations) -> None:
        ops.activated_linear(x.gated, x.normed, self.up, self.activation)
        ops.add_linear(x.hidden, x.gated, self.down)


@attrs.frozen(eq=False)
class Mlp:
    gate_up: Matrix
    down: Matrix
    activation: Gate
    units: Tensor | None = None  # the inner units that this rank holds, if they are not its shard's range

    def add(self, ops: Ops, x: Activations) -> None:
        gated = _narrowed(x.gated, self.down.num_inputs)
        ops.gated_linear(gated, x.normed, self.gate_up, self.activation)
        ops.add_linear(x.hidden, gated, self.down)


@attrs.frozen(eq=False)
class SharedExpert:
    mlp: Mlp
    gate: Matrix  # gives one number, which weighs it

    def add(self, ops: Ops, x: Activations) -> None:
        gated, weight = _narrowed(x.gated, self.mlp.down.num_inputs), _narrowed(x.scores, 1)
        ops.linear(weight, x.normed, self.gate)
        ops.gated_linear(gated, x.normed, self.mlp.gate_up, self.mlp.activation)
        ops.gate(gated, weight[:, None], "sigmoid")
        ops.add_linear(x.hidden, gated, self.mlp.down)


@attrs.frozen(eq=False)
class SparseMlp:
    router: Matrix
    experts: Experts
    shared: SharedExpert | None = None

    def add(self, ops: Ops, x: Activations) -> None:
        scores = _narrowed(x.scores, self.router.num_outputs)
        ops.linear(scores, x.normed, self.router)
        ops.add_experts(x.hidden, x.normed, scores, self.experts)
        if self.shared:
            self.shared.add(ops, x)


@attrs.frozen(eq=False)
class LayerInput:
    """A small embedding of the token for one layer alone, which the residual stream gates and then takes in.

    It is the sum of a line of `table` and a projection of the token's first embedding, in `x.embedded`.
    """

    table: Matrix
    projection: Matrix
    gate: Matrix
    output: Matrix
    projection_norm: RmsNorm
    output_norm: RmsNorm

    def add(self, ops: Ops, x: Activations, token_ids: Tensor) -> None:
        size, own = self.gate.num_outputs, x.layer_input
        gated = _narrowed(x.gated, size)
        ops.linear(x.projected, x.embedded, self.projection)
        ops.embed(own, self.table, token_ids)
        ops.interject(lambda: (own.mul_(size**0.5), x.normed.copy_(x.hidden)))
        ops.add_rms_norm(own, x.projected, self.projection_norm.weight, self.projection_norm.eps)
        ops.activated_linear(gated, x.normed, self.gate, "gelu_tanh")
        ops.interject(lambda: gated.mul_(own.mul_(0.5**0.5)))
        ops.linear(x.branch, gated, self.output)
        ops.add_rms_norm(x.hidden, x.branch, self.output_norm.weight, self.output_norm.eps)


@attrs.frozen(eq=False, kw_only=True)
class Layer:
    mixer_norm: Norm
    mixer: SelfAttention | MutualAttention | DeltaNet  # only through it does a token see others, or a cache
    feed_forward_norm: Norm
    feed_forward: Mlp | SparseMlp | PlainMlp
    mixer_output_norm: RmsNorm | None = None
    feed_forward_output_norm: RmsNorm | None = None
    kv_from: int | None = None  # the layer whose cache its mixer attends to, if not its own
    own_input: LayerInput | None = None
    scale: Tensor | None = None  # multiplies the residual stream at its end
