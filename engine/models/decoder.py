"""The decoder of every native family, written once in terms of the ops."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import attrs
import torch
from torch import Tensor

from creche.engine.models.config import ModelConfig
from creche.kernels.ops import Attention, Batch, Experts, Matrix, Ops


@attrs.frozen(eq=False)
class Activations:
    """Buffers that every step reuses, each [tokens, width]."""

    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gated: Tensor
    scores: Tensor

    @classmethod
    def empty(cls, config: ModelConfig, ops: Ops, num_tokens: int) -> "Activations":
        dtypes = torch.float32, *[ops.operand_dtype] * 4, torch.float32
        return cls(
            *(ops.empty((num_tokens, n), t) for n, t in zip(config.activation_widths, dtypes, strict=True))
        )

    def first(self, num_tokens: int) -> "Activations":
        return Activations(*(buffer[:num_tokens] for buffer in attrs.astuple(self, recurse=False)))


class Model(Protocol):
    """What the runner needs: our decoder, or one of transformers'."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def ops(self) -> Ops: ...

    @property
    def max_length(self) -> int: ...

    def forward(self, batch: Batch, caches: Tensor, x: Activations) -> None:
        """Extend the cache with the batch, and leave in `x.hidden` what `logits` needs of each token."""

    def logits(self, out: Tensor, x: Activations) -> None:
        """From some lines of that, in `x.hidden`. May overwrite all of `x`."""

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        """A quicker way, if there is one, to repeat calls of the two above on the same tensors."""


@attrs.frozen(eq=False)
class Mlp:
    gate_up: Matrix
    down: Matrix

    def add(self, ops: Ops, x: Activations) -> None:
        ops.gated_linear(x.gated, x.normed, self.gate_up)
        ops.add_linear(x.hidden, x.gated, self.down)


@attrs.frozen(eq=False)
class SparseMlp:
    router: Matrix
    experts: Experts

    def add(self, ops: Ops, x: Activations) -> None:
        ops.linear(x.scores, x.normed, self.router)
        ops.add_experts(x.hidden, x.normed, x.scores, self.experts)


@attrs.frozen(eq=False)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    qk_norm: Tensor | None
    attention: Attention
    output: Matrix
    mlp_norm: Tensor
    mlp: Mlp | SparseMlp


@attrs.frozen(eq=False)
class Decoder:
    config: ModelConfig
    ops: Ops
    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: Tensor
    head: Matrix
    rotations: Tensor

    @property
    def max_length(self) -> int:
        return len(self.rotations)

    def forward(self, batch: Batch, caches: Tensor, x: Activations) -> None:
        ops, eps = self.ops, self.config.norm_eps
        self._embed(x.hidden, batch.token_ids)
        for layer, cache in zip(self.layers, caches, strict=True):
            ops.rms_norm(x.normed, x.hidden, layer.attention_norm, eps)
            ops.linear(x.qkv, x.normed, layer.qkv)
            if layer.qk_norm is not None:
                ops.norm_heads(x.qkv, layer.qk_norm, eps)
            ops.rope_and_store(x.qkv, self.rotations, cache, batch)
            ops.attend(x.attended, x.qkv, cache, batch, layer.attention)
            with self._adding_to(x.hidden):
                ops.add_linear(x.hidden, x.attended, layer.output)
            if layer is not self.layers[-1]:  # no KV depends on the last, so only tokens with logits need it
                self._feed_forward(layer, x)

    def logits(self, out: Tensor, x: Activations) -> None:
        self._feed_forward(self.layers[-1], x)
        self.ops.rms_norm(x.normed, x.hidden, self.norm, self.config.norm_eps)
        self._project(out, x.normed)

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self.ops.record(calls)

    def _feed_forward(self, layer: Layer, x: Activations) -> None:
        self.ops.rms_norm(x.normed, x.hidden, layer.mlp_norm, self.config.norm_eps)
        with self._adding_to(x.hidden):
            layer.mlp.add(self.ops, x)

    # The three places where the ranks of a sharded model meet.

    def _embed(self, hidden: Tensor, token_ids: Tensor) -> None:
        self.ops.embed(hidden, self.embedding, token_ids)

    def _adding_to(self, hidden: Tensor) -> AbstractContextManager[None]:
        return nullcontext()

    def _project(self, out: Tensor, normed: Tensor) -> None:
        self.ops.linear(out, normed, self.head)
