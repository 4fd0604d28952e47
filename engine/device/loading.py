"""Loading a model: check that it fits, and read it into the back end."""

import sys
from collections.abc import Callable
from contextlib import suppress

import attrs
import torch
from tqdm import tqdm

from creche.engine.device.resources import available_memory_bytes, return_freed_memory
from creche.engine.device.sizing import GIB, Sizing, size_pool, size_up
from creche.engine.device.wire import Load
from creche.engine.grammars.compiler import Matchers
from creche.engine.models.assembly import Assembly
from creche.engine.models.decoder import Model
from creche.engine.models.layout import embedding_of
from creche.engine.models.weights import DummyWeights, Weights
from creche.engine.options import Options
from creche.kernels.backends import choose_backend

__all__ = ["GIB", "LoadedModel", "load_model", "size_pool"]


@attrs.frozen(eq=False)
class LoadedModel:
    decoder: Model
    options: Options
    kv_dtype: torch.dtype
    num_blocks: int
    num_host_blocks: int
    summary: str
    warning: str | None
    matchers: Matchers | None


def load_model(load: Load, between_tensors: Callable[[], object] = lambda: None) -> LoadedModel:
    config, options = load.config, load.options
    torch.set_num_threads(1)  # OpenMP's threads would not survive the fork
    weights = DummyWeights(()) if options.load_format == "dummy" else Weights(load.shards)
    stored = None if config.foreign else str(weights.dtype(f"{embedding_of(config).name}.weight"))
    sizing = size_up(config, options, stored and stored.removeprefix("torch."))
    num_blocks = load.num_blocks or sizing.num_blocks(available_memory_bytes())

    tqdm.monitor_interval = 0  # its monitor is a thread
    with tqdm(
        desc="Loading weights",
        total=sizing.num_weights,
        unit="",
        unit_scale=True,
        disable=not options.use_tqdm_on_load,
        mininterval=0.1 if sys.stderr.isatty() else 10,
    ) as bar:

        def on_read(num_weights: int) -> None:
            bar.update(num_weights)
            between_tensors()
            return_freed_memory()

        decoder = _read(sizing, weights, sizing.max_length(num_blocks), on_read)
        on_read(0)

    summary = (
        f"Back end {decoder.ops.name} on {sizing.num_threads} threads; weights {sizing.weights_format}, "
        f"{sizing.weight_bytes / GIB:.2f} GiB; KV {sizing.kv_dtype}, "
        f"{num_blocks * options.block_size:,} tokens in up to {num_blocks * sizing.block_bytes / GIB:.2f} GiB"
    )
    num_host_blocks = (
        int(options.swap_space * GIB // sizing.block_bytes) if options.preemption_mode == "swap" else 0
    )
    matchers = None
    with suppress(OSError, ValueError):  # the sandbox will fail likewise, and tell those who ask for a grammar
        matchers = Matchers(load.vocabulary.load()) if load.vocabulary else None
    kv_dtype = getattr(torch, sizing.kv_dtype)
    return LoadedModel(
        decoder, options, kv_dtype, num_blocks, num_host_blocks, summary, sizing.warning, matchers
    )


def _read(sizing: Sizing, weights: Weights, max_length: int, on_read: Callable[[int], object]) -> Model:
    config, options, dtype = sizing.config, sizing.options, getattr(torch, sizing.dtype)
    ops, _ = choose_backend(
        sizing.backend, sizing.num_threads, options.block_size, exact=options.dtype == "float32"
    )
    if config.foreign:
        from creche.engine.models.foreign_loading import load_foreign  # takes seconds to import

        return load_foreign(config, options, ops, dtype, max_length, on_read)
    assembly = Assembly(config, weights, ops, dtype, options.bits, on_read)
    decoder = assembly.decoder(max_length)
    assembly.check_nothing_is_left(truncated="num_hidden_layers" in (options.hf_overrides or {}))
    return decoder
