"""Which type each layer's keys and values are stored in, under `--kv-cache-dtype`."""

from collections.abc import Sequence

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.caches.specs import CacheSpec, KvSpec
from creche.engine.models.config import ModelConfig
from creche.engine.options import Options

TORCH_NAMES = {"fp8": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def retyped(specs: Sequence[CacheSpec], config: ModelConfig, options: Options) -> tuple[CacheSpec, ...]:
    """`specs` are in the model's own type, which skipped layers and recurrent states keep."""
    if options.kv_cache_dtype == "auto":
        return tuple(specs)
    dtype, skipped = TORCH_NAMES.get(options.kv_cache_dtype, options.kv_cache_dtype), _skipped(config, options)
    return tuple(
        attrs.evolve(spec, dtype=dtype) if isinstance(spec, KvSpec) and layer not in skipped else spec
        for layer, spec in enumerate(specs)
    )


def describe_types(specs: Sequence[CacheSpec]) -> str:
    return " and ".join(
        sorted({spec.dtype for spec in specs if isinstance(spec, KvSpec) and spec.num_kv_heads})
    )


def _skipped(config: ModelConfig, options: Options) -> set[int]:
    given = options.kv_cache_dtype_skip_layers
    layers = {int(name) for name in given if name.isdigit()}
    if max(layers, default=0) >= config.num_layers:
        raise StartupError(
            f"--kv-cache-dtype-skip-layers has {max(layers)}, but the model's layers are 0 to "
            f"{config.num_layers - 1}"
        )
    if "sliding_window" in given:
        layers |= {layer for layer, window in enumerate(config.windows) if window}
    return layers
