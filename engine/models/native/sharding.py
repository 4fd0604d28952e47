"""Which part of a model each rank holds, from the config alone. The parts need not be equal."""

from typing import TypeVar

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.config import LayerShape, ModelConfig
from creche.kernels.choice import GROUP_SIZE

ALIGNMENT = 16  # Triton loads whole vectors only from rows that are a multiple of this

Sizes = TypeVar("Sizes", ModelConfig, LayerShape)


@attrs.frozen
class Shard:
    heads: range
    kv_heads: range  # where ranks outnumber KV heads, several ranks hold the same one
    inner: range  # the units of an MLP's inner layer
    expert_inner: range  # every rank holds a part of every expert, so their loads are even whatever is routed
    vocabulary: range
    layers: tuple["Shard", ...] = ()  # for each layer, where their shapes differ

    def of_layer(self, index: int) -> "Shard":
        return self.layers[index] if self.layers else self

    def narrow(self, config: ModelConfig) -> ModelConfig:
        """The shape of this rank's layers, buffers and KV. The logits stay whole."""
        shapes = zip(config.layer_shapes, self.layers, strict=True)
        return attrs.evolve(
            self._resized(config),
            layer_shapes=tuple(shard._resized(shape) for shape, shard in shapes),
            mixture=config.mixture and attrs.evolve(config.mixture, size=len(self.expert_inner)),
        )

    def _resized(self, sizes: Sizes) -> Sizes:
        return attrs.evolve(
            sizes, num_heads=len(self.heads), num_kv_heads=len(self.kv_heads), intermediate_size=len(self.inner)
        )


def whole(config: ModelConfig) -> Shard:
    return shards_of(config, 1)[0]


def shards_of(config: ModelConfig, size: int, bits: int | None = None) -> list[Shard]:
    """A shard for each of `size` ranks. Raises `StartupError` if one would get no head or no inner unit."""
    if size > 1 and config.foreign:
        raise StartupError("a model on its code in transformers needs --tensor-parallel-size 1")
    expert_size = config.mixture.size if config.mixture else config.intermediate_size
    num_heads = min(shape.num_heads for shape in config.shapes)
    if size > max(limit := min(num_heads, config.intermediate_size, expert_size), 1):
        raise StartupError(
            f"--tensor-parallel-size is {size}, but this model, with {num_heads} attention heads, "
            f"can be split at most {limit} ways"
        )
    unit = (config.quant_format and config.quant_format.group_size) or (GROUP_SIZE if bits else ALIGNMENT)
    common = _split(range(expert_size), size, unit), split_vocabulary(config, size)

    def split(sizes: ModelConfig | LayerShape) -> list[Shard]:
        columns = _split_heads(sizes, size), _split(range(sizes.intermediate_size), size, unit), *common
        return [Shard(*heads, inner, expert, ids) for heads, inner, expert, ids in zip(*columns, strict=True)]

    by_rank = zip(split(config), *map(split, config.layer_shapes), strict=True)
    return [attrs.evolve(shard, layers=tuple(layers)) for shard, *layers in by_rank]


def split_vocabulary(config: ModelConfig, size: int) -> list[range]:
    return _split(range(config.vocab_size), size)


def _split_heads(config: ModelConfig | LayerShape, size: int) -> list[tuple[range, range]]:
    """A rank has whole KV heads with all their queries, or some of the queries of one."""
    kv_heads, group = range(config.num_kv_heads), config.num_heads // config.num_kv_heads
    if size <= len(kv_heads):
        return [(range(part.start * group, part.stop * group), part) for part in _split(kv_heads, size)]
    return [
        (heads, kv_heads[kv : kv + 1])
        for kv, ranks in enumerate(_split(range(size), len(kv_heads)))
        for heads in _split(range(kv * group, (kv + 1) * group), len(ranks))
    ]


def _split(items: range, count: int, unit: int = 1) -> list[range]:
    """Split into `count` parts, as evenly as whole units allow. With too few units, use smaller ones."""
    while unit > 1 and len(items) // unit < count:
        unit //= 2
    each, extra = divmod(len(items) // unit, count)
    starts = [unit * (part * each + min(part, extra)) for part in range(count)]
    return [items[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
