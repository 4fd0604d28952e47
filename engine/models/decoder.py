"""The Llama decoder, written once in terms of the ops."""

import attrs
import torch
from torch import Tensor

from creche.engine.models.config import ModelConfig
from creche.engine.models.rope import rotations
from creche.engine.models.weights import Weights
from creche.kernels.ops import Batch, Matrix, Ops, Weight
from creche.kernels.quantized import quantize

EMBEDDING = "model.embed_tokens.weight"


@attrs.frozen(eq=False)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


@attrs.frozen(eq=False)
class Activations:
    """Buffers that every step reuses, each [tokens, width]."""

    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gated: Tensor

    @staticmethod
    def widths(config: ModelConfig) -> tuple[int, ...]:
        attended = config.num_heads * config.head_dim
        return config.hidden_size, config.hidden_size, config.qkv_size, attended, config.intermediate_size

    def first(self, num_tokens: int) -> "Activations":
        return Activations(*(buffer[:num_tokens] for buffer in attrs.astuple(self, recurse=False)))


@attrs.frozen(eq=False)
class Decoder:
    config: ModelConfig
    ops: Ops
    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: Tensor
    head: Matrix
    rotations: Tensor

    def forward(self, batch: Batch, caches: Tensor, x: Activations) -> None:
        """Extend the cache with the batch, and leave its last hidden states in `x.hidden`."""
        ops, eps = self.ops, self.config.norm_eps
        ops.embed(x.hidden, self.embedding, batch.token_ids)
        for layer, cache in zip(self.layers, caches, strict=True):
            ops.rms_norm(x.normed, x.hidden, layer.attention_norm, eps)
            ops.linear(x.qkv, x.normed, layer.qkv)
            ops.rope_and_store(x.qkv, self.rotations, cache, batch)
            ops.attend(x.attended, x.qkv, cache, batch)
            ops.add_linear(x.hidden, x.attended, layer.output)

            ops.rms_norm(x.normed, x.hidden, layer.mlp_norm, eps)
            ops.gated_linear(x.gated, x.normed, layer.gate_up)
            ops.add_linear(x.hidden, x.gated, layer.down)

    def logits(self, out: Tensor, hidden: Tensor) -> None:
        """Overwrites `hidden`."""
        self.ops.rms_norm(hidden, hidden, self.norm, self.config.norm_eps)
        self.ops.linear(out, hidden, self.head)


def load_decoder(
    config: ModelConfig,
    weights: Weights,
    ops: Ops,
    dtype: torch.dtype,
    max_length: int,
    bits: int | None = None,
) -> Decoder:
    """With `bits`, the layers are quantized to that many and the head to 8. The embedding stays as it is."""
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def matrix(name: str, num_outputs: int, num_inputs: int = hidden) -> Tensor:
        return weights.read(f"{name}.weight", num_outputs, num_inputs).to(dtype)

    def coded(weight: Tensor) -> Weight:
        return quantize(weight, bits) if bits else weight

    def norm(name: str) -> Tensor:
        return weights.read(f"{name}.weight", hidden).to(torch.float32, copy=True)

    def layer(name: str) -> Layer:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv = [matrix(f"{attention}.{part}_proj", n) for part, n in (("q", queries), ("k", keys), ("v", keys))]
        return Layer(
            attention_norm=norm(f"{name}.input_layernorm"),
            qkv=ops.pack(coded(torch.cat(qkv))),
            output=ops.pack(coded(matrix(f"{attention}.o_proj", hidden, queries))),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            gate_up=ops.pack_gated(
                coded(matrix(f"{mlp}.gate_proj", inner)), coded(matrix(f"{mlp}.up_proj", inner))
            ),
            down=ops.pack(coded(matrix(f"{mlp}.down_proj", hidden, inner))),
        )

    def head() -> Matrix:
        if config.tied_embeddings and not bits:
            return embedding
        weight = matrix("model.embed_tokens" if config.tied_embeddings else "lm_head", config.vocab_size)
        return ops.pack(quantize(weight, 8) if bits else weight)

    embedding = ops.pack(matrix("model.embed_tokens", config.vocab_size))
    return Decoder(
        config,
        ops,
        embedding,
        layers=tuple(layer(f"model.layers.{index}") for index in range(config.num_layers)),
        norm=norm("model.norm"),
        head=head(),
        rotations=rotations(config.rope, config.head_dim, max_length),
    )


def count_weights(config: ModelConfig) -> int:
    embeddings = config.vocab_size * config.hidden_size * (1 if config.tied_embeddings else 2)
    return config.num_layer_weights + embeddings + (2 * config.num_layers + 1) * config.hidden_size
