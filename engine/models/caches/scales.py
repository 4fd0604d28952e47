"""The scales that a checkpoint has for a cache of 8 bits, by which its keys and values are brought into range.

None is ever taken from the traffic, which would make an answer depend on what was served before it.
"""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from creche.engine.errors import StartupError
from creche.engine.models.caches.specs import CacheSpec, itemsize
from creche.engine.models.checkpoints.tensors import plain_name
from creche.engine.models.checkpoints.weights import Weights
from creche.engine.models.config import ModelConfig
from creche.engine.models.native.layout import cut
from creche.engine.models.native.sharding import Shard

# Each tool has its own spelling: `k_scale`, `attn.k_scale`, `k_proj.k_scale` or `k_proj.output_scale`.
NAME = re.compile(
    r"(?:model|model\.decoder|transformer)\.(?:layers|h)\.(?P<layer>\d+)\.self_attn\."
    r"(?:(?:\w+\.)?(?P<kind>k|v|kv)_scale|(?P<projection>k|v)_proj\.output_scale)"
)


def read_kv_scales(
    weights: Weights, config: ModelConfig, shard: Shard, specs: Sequence[CacheSpec]
) -> dict[int, Tensor]:
    """[2, this rank's KV heads], for each layer that attends to a cache of 8 bits and has scales."""
    names = {
        (int(match["layer"]), match["kind"] or match["projection"]): name
        for name in sorted(weights.unread)
        if (match := NAME.fullmatch(plain_name(name)))
    }
    scales = {}
    for layer, (shape, owner) in enumerate(zip(config.shapes, config.cache_owners, strict=True)):
        found = [names[owner, kind] for kind in ("k", "kv", "v") if (owner, kind) in names]
        if found and itemsize(specs[owner].dtype) == 1:
            # A lone scale serves both keys and values.
            both = torch.stack([_read(weights, name, shape.num_kv_heads) for name in (found[0], found[-1])])
            scales[layer] = both[:, cut(shard.of_layer(layer).kv_heads)].contiguous()
    return scales


def _read(weights: Weights, name: str, num_kv_heads: int) -> Tensor:
    if math.prod(shape := weights.shape(name)) not in (1, num_kv_heads):
        raise StartupError(
            f"tensor {name} has shape {shape}, which is not one scale or one for each of {num_kv_heads} "
            "KV heads: leave out --kv-cache-dtype"
        )
    scales = weights.read(name, *shape).float().flatten()
    if not (scales.isfinite() & (scales > 0)).all():
        raise StartupError(
            f"tensor {name} holds a scale that is not a positive number: "
            "calibrate the checkpoint again, or leave out --kv-cache-dtype"
        )
    return scales.expand(num_kv_heads)
