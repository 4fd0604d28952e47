"""The parts that a layer is made of.

A norm fills `x.normed` from `x.hidden`. Each other part reads `x.normed`, and adds its output to `x.hidden`.
"""

import attrs
import torch
from torch import Tensor

from creche.engine.models.config import ModelConfig
from creche.kernels.choice import Activation, Gate
from creche.kernels.ops import Attention, Batch, Experts, LayerNorm, Matrix, Ops


@attrs.frozen(eq=False)
class Activations:
    """Buffers that every step reuses, each [tokens, width]."""

    hidden: Tensor  # the residual stream
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gated: Tensor
    scores: Tensor  # a router's, for each expert
    branch: Tensor  # a part's output, where that is normed before it joins the stream

    @classmethod
    def empty(cls, config: ModelConfig, ops: Ops, num_tokens: int) -> "Activations":
        dtypes = torch.float32, *[ops.operand_dtype] * 4, torch.float32, torch.float32
        return cls(
            *(ops.empty((num_tokens, n), t) for n, t in zip(config.activation_widths, dtypes, strict=True))
        )

    def first(self, num_tokens: int) -> "Activations":
        return Activations(*(buffer[:num_tokens] for buffer in attrs.astuple(self, recurse=False)))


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

    def add(self, ops: Ops, x: Activations, cache: Tensor, batch: Batch) -> None:
        ops.linear(x.qkv, x.normed, self.qkv)
        if self.qk_norm is not None:
            ops.norm_heads(x.qkv, self.qk_norm, self.norm_eps)
        ops.rope_and_store(x.qkv, self.rotations, cache, batch)
        ops.attend(x.attended, x.qkv, cache, batch, self.rule)
        ops.add_linear(x.hidden, x.attended, self.output)


@attrs.frozen(eq=False)
class MutualAttention:
    """An encoder's: each token sees all of its row."""

    qkv: Matrix
    output: Matrix
    head_dim: int

    def add(self, ops: Ops, x: Activations, cache: Tensor, batch: Batch) -> None:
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
        ops.gated_linear(x.gated, x.normed, self.gate_up, self.activation)
        ops.add_linear(x.hidden, x.gated, self.down)


@attrs.frozen(eq=False)
class SparseMlp:
    router: Matrix
    experts: Experts

    def add(self, ops: Ops, x: Activations) -> None:
        ops.linear(x.scores, x.normed, self.router)
        ops.add_experts(x.hidden, x.normed, x.scores, self.experts)


@attrs.frozen(eq=False, kw_only=True)
class Layer:
    mixer_norm: Norm
    mixer: SelfAttention | MutualAttention  # the only part through which a token sees others, or has a cache
    feed_forward_norm: Norm
    feed_forward: Mlp | SparseMlp | PlainMlp
    mixer_output_norm: RmsNorm | None = None
    feed_forward_output_norm: RmsNorm | None = None
