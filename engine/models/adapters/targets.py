"""The projections that an adapter may change."""

from collections.abc import Iterator

from creche.engine.errors import StartupError
from creche.engine.models.config import ModelConfig
from creche.engine.models.native.layout import Projection, layer_of
from creche.engine.models.native.sharding import Shard

Parts = tuple[Projection, ...]  # those that are packed as one matrix


def adaptable(config: ModelConfig, index: int, shard: Shard) -> list[Parts]:
    """A layer's qkv and output, a DeltaNet's gates, and the two matrices of any MLP that every token takes."""
    layer = layer_of(config, index, shard)
    mlp = layer.shared and layer.shared[0] if layer.router else layer.mlps[0]
    return [layer.qkv, (layer.output,), *layer.gates, *([(mlp.gate, mlp.up), (mlp.down,)] if mlp else [])]


def all_adaptable(config: ModelConfig, shard: Shard) -> Iterator[Parts]:
    for index in range(config.num_layers):
        yield from adaptable(config, index, shard)


def check_takes_adapters(config: ModelConfig, asker: str) -> None:
    if config.foreign or config.encoding:
        kind = "runs on its code in transformers" if config.foreign else "is an encoder"
        raise StartupError(
            f"{asker} needs the native decoder, and this model {kind}: merge the adapter into it instead"
        )
