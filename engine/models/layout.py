"""The names and shapes of a native checkpoint's matrices, from its config alone."""

from collections.abc import Iterator

import attrs

from creche.engine.models.config import ModelConfig
from creche.engine.models.families import FAMILIES, ExpertNames


@attrs.frozen
class Projection:
    name: str
    num_outputs: int
    num_inputs: int
    has_bias: bool = False
    quantizable: bool = True  # routers are not, since a small error there picks another expert

    @property
    def size(self) -> int:
        return self.num_outputs * self.num_inputs


@attrs.frozen
class MlpLayout:
    gate: Projection
    up: Projection
    down: Projection


@attrs.frozen
class LayerLayout:
    name: str
    qkv: tuple[Projection, ...]
    output: Projection
    mlps: tuple[MlpLayout, ...]  # one, or the experts
    router: Projection | None


def embedding_of(config: ModelConfig) -> Projection:
    return Projection("model.embed_tokens", config.vocab_size, config.hidden_size, quantizable=False)


def head_of(config: ModelConfig) -> Projection:
    name = embedding_of(config).name if config.tied_embeddings else "lm_head"
    return Projection(name, config.vocab_size, config.hidden_size)


def layer_of(config: ModelConfig, index: int) -> LayerLayout:
    name, hidden = f"model.layers.{index}", config.hidden_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    qkv = tuple(
        Projection(f"{name}.self_attn.{part}_proj", size, hidden, "qkv" in config.biases)
        for part, size in (("q", queries), ("k", keys), ("v", keys))
    )
    output = Projection(f"{name}.self_attn.o_proj", hidden, queries, "output" in config.biases)

    def mlp(prefix: str, names: ExpertNames, size: int) -> MlpLayout:
        shapes = zip(names.gate_up_down, ((size, hidden), (size, hidden), (hidden, size)), strict=True)
        return MlpLayout(*(Projection(f"{prefix}.{n}", *shape, "mlp" in config.biases) for n, shape in shapes))

    mixture, names = config.mixture, FAMILIES[config.model_type].experts
    if not (mixture and names and index in mixture.layers):
        return LayerLayout(
            name, qkv, output, (mlp(f"{name}.mlp", ExpertNames(), config.intermediate_size),), None
        )
    block = f"{name}.{names.block}"
    experts = tuple(
        mlp(f"{block}.experts.{number}", names, mixture.size) for number in range(mixture.num_experts)
    )
    router = Projection(f"{block}.gate", mixture.num_experts, hidden, quantizable=False)
    return LayerLayout(name, qkv, output, experts, router)


def layer_projections(config: ModelConfig) -> Iterator[Projection]:
    for layer in (layer_of(config, index) for index in range(config.num_layers)):
        yield from (*layer.qkv, layer.output, *([layer.router] if layer.router else []))
        for mlp in layer.mlps:
            yield from (mlp.gate, mlp.up, mlp.down)
