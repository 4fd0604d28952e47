"""The names and shapes of a native checkpoint's matrices, from its config alone."""

import math
from collections.abc import Iterator, Sequence

import attrs

from creche.engine.models.config import Dense, ModelConfig
from creche.engine.models.families import FAMILIES
from creche.engine.models.families.family import ExpertNames
from creche.engine.models.native.sharding import Shard
from creche.kernels.recurrence import DeltaShape

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
HEAD_BITS = 8  # what the head is quantized to, whenever weights are quantized as they load


@attrs.frozen
class Projection:
    name: str
    num_outputs: int
    num_inputs: int
    has_bias: bool = False
    quantizable: bool = True  # routers are not, since a small error there picks another expert
    # The part of it that this rank holds.
    outputs: range = attrs.Factory(lambda self: range(self.num_outputs), takes_self=True)
    inputs: range = attrs.Factory(lambda self: range(self.num_inputs), takes_self=True)
    offset: int = 0  # where its outputs start among `num_outputs`, if it shares a tensor with others

    @property
    def size(self) -> int:
        return len(self.outputs) * len(self.inputs)

    @property
    def is_cut(self) -> bool:
        """Whether this rank holds only some of the inputs, so that the ranks must sum their outputs."""
        return len(self.inputs) < self.num_inputs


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
    gates: tuple[tuple[Projection, ...], ...] = ()  # a DeltaNet's two other matrices
    shared: tuple[MlpLayout, Projection] | None = None  # the expert that every token takes, and its gate


def cut(part: range, unit: int = 1) -> slice:
    """`part` as a slice. With `unit`, a slice of the items of that size, such as words, that cover it."""
    return slice(part.start // unit, -(-part.stop // unit))


def embedding_of(config: ModelConfig, shard: Shard) -> Projection:
    return attrs.evolve(head_of(config, shard), name=EMBEDDING, quantizable=False)


def head_of(config: ModelConfig, shard: Shard) -> Projection:
    name = EMBEDDING if config.tied_embeddings else HEAD
    return Projection(name, config.vocab_size, config.hidden_size, outputs=shard.vocabulary)


def dense_of(dense: Dense) -> Projection:
    """Every rank holds all of it."""
    return Projection(dense.name, dense.num_outputs, dense.num_inputs, dense.has_bias, quantizable=False)


def layer_of(config: ModelConfig, index: int, shard: Shard) -> LayerLayout:
    shape, shard = config.shapes[index], shard.of_layer(index)
    name, hidden, dim = f"model.layers.{index}", config.hidden_size, shape.head_dim
    queries, keys = shape.query_size, shape.num_kv_heads * dim
    own_queries, own_keys = (range(h.start * dim, h.stop * dim) for h in (shard.heads, shard.kv_heads))
    qkv_bias, output_bias = "qkv" in config.biases, "output" in config.biases
    copies = 1 + shape.gates_output
    parts = (
        ("q", copies * queries, range(copies * own_queries.start, copies * own_queries.stop)),
        ("k", keys, own_keys),
        ("k" if shape.keys_as_values else "v", keys, own_keys),
    )
    qkv = tuple(
        Projection(f"{name}.self_attn.{part}_proj", size, hidden, has_bias=qkv_bias, outputs=own)
        for part, size, own in (parts if shape.num_own_kv_heads else parts[:1])
    )
    family = FAMILIES[config.model_type]
    if family.fused:
        qkv = tuple(_fused(f"{name}.self_attn.qkv_proj", qkv))
    output = Projection(f"{name}.self_attn.o_proj", hidden, queries, has_bias=output_bias, inputs=own_queries)
    gates: tuple[tuple[Projection, ...], ...] = ()
    if delta := shape.delta:
        qkv, output, gates = _delta_net_of(f"{name}.linear_attn", delta, hidden, shard)

    def mlp(prefix: str, names: ExpertNames, size: int, own: range) -> MlpLayout:
        (gate, up, down), has_bias = (f"{prefix}.{n}" for n in names.gate_up_down), "mlp" in config.biases
        pair = [Projection(part, size, hidden, has_bias, outputs=own) for part in (gate, up)]
        first, second = _fused(f"{prefix}.gate_up_proj", pair) if family.fused else pair
        return MlpLayout(first, second, Projection(down, hidden, size, has_bias, inputs=own))

    mixture, names = config.mixture, family.experts
    if not (mixture and names and index in mixture.layers):
        dense = mlp(f"{name}.mlp", ExpertNames(), shape.intermediate_size, shard.inner)
        return LayerLayout(name, qkv, output, mlps=(dense,), router=None, gates=gates)
    block = f"{name}.{names.block}"
    experts = tuple(
        mlp(f"{block}.experts.{number}", names, mixture.size, shard.expert_inner)
        for number in range(mixture.num_experts)
    )
    router = Projection(
        f"{block}.{names.router}", mixture.num_experts, hidden, "router" in config.biases, quantizable=False
    )
    shared = (
        mlp(f"{block}.shared_expert", names, shape.intermediate_size, shard.inner),
        Projection(f"{block}.shared_expert_gate", 1, hidden, quantizable=False),
    )
    return LayerLayout(name, qkv, output, experts, router, gates, shared if mixture.has_shared else None)


def _delta_net_of(
    name: str, shape: DeltaShape, hidden: int, shard: Shard
) -> tuple[tuple[Projection, ...], Projection, tuple[tuple[Projection, ...], ...]]:
    def by_head(part: str, num_heads: int, own: range, dim: int) -> Projection:
        outputs = range(own.start * dim, own.stop * dim)
        return Projection(f"{name}.in_proj_{part}", num_heads * dim, hidden, outputs=outputs)

    keys = by_head("qkv", shape.num_key_heads, shard.kv_heads, shape.key_dim)
    values = by_head("z", shape.num_value_heads, shard.heads, shape.value_dim)
    # These are not quantized, since an error in a head's decay builds up over the context.
    head_gates = tuple(
        attrs.evolve(by_head(part, shape.num_value_heads, shard.heads, 1), quantizable=False) for part in "ba"
    )
    output = Projection(f"{name}.out_proj", hidden, shape.value_size, inputs=values.outputs)
    return tuple(_fused(keys.name, (keys, keys, values))), output, ((values,), head_gates)


def layer_input_of(config: ModelConfig, index: int) -> tuple[Projection, Projection, Projection, Projection]:
    """The table, projection, gate and output of a `LayerInput`. Every rank holds all of them."""
    name, hidden, size = f"model.layers.{index}", config.hidden_size, config.layer_input_size
    total, own = config.num_layers * size, range(index * size, (index + 1) * size)
    return (
        Projection("model.embed_tokens_per_layer", config.vocab_size, total, quantizable=False, inputs=own),
        Projection("model.per_layer_model_projection", total, hidden, quantizable=False, outputs=own),
        Projection(f"{name}.per_layer_input_gate", size, hidden, quantizable=False),
        Projection(f"{name}.per_layer_projection", hidden, size, quantizable=False),
    )


def _fused(name: str, parts: Sequence[Projection]) -> Iterator[Projection]:
    """The same parts, as ranges of one tensor that holds them in turn."""
    total, offset = sum(part.num_outputs for part in parts), 0
    for part in parts:
        own = range(offset + part.outputs.start, offset + part.outputs.stop)
        yield attrs.evolve(part, name=name, num_outputs=total, outputs=own, offset=offset)
        offset += part.num_outputs


def own_group_size(size: int, columns: range, inputs: int) -> int:
    """The group size for a rank that holds `columns` of a matrix's `inputs`, quantized in groups of `size`.

    If its range starts or ends inside a group, it uses smaller groups, which repeat their scales and zeros.
    """
    if columns.start // size == columns[-1] // size:
        return len(columns)
    return math.gcd(size, columns.start, columns.stop % inputs)
