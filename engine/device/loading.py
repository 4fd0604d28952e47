"""Loading a model: choose the back end and the types, check that it fits, read it, and size the pool."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress

import attrs
import torch
from tqdm import tqdm

from creche.engine.device.resources import available_cores, available_memory_bytes
from creche.engine.device.wire import Load
from creche.engine.errors import StartupError
from creche.engine.grammars.compiler import Matchers
from creche.engine.models.config import ModelConfig
from creche.engine.models.decoder import EMBEDDING, Activations, Decoder, count_weights, load_decoder
from creche.engine.models.weights import DummyWeights, Weights
from creche.engine.options import Options
from creche.kernels.backends import BackendError, choose_backend

GIB = 2**30
RESERVE_BYTES = GIB // 2  # for the engine's process, which is loading its tokenizer meanwhile
POOL_SHARE = 0.5  # of the memory that is left; the machine has other uses for it
NAMED_DTYPES = {"half": torch.float16, "float16": torch.float16, "bfloat16": torch.bfloat16}


@attrs.frozen(eq=False)
class LoadedModel:
    decoder: Decoder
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
    num_threads = options.num_threads or available_cores()
    try:
        ops, warning = choose_backend(
            options.kernels, num_threads, options.block_size, exact=options.dtype == "float32"
        )
    except BackendError as error:
        raise StartupError(str(error)) from error

    weights = DummyWeights(()) if options.load_format == "dummy" else Weights(load.shards)
    dtype = NAMED_DTYPES.get(options.dtype) or weights.dtype(EMBEDDING)
    # Widening a weight is exact and is done as it is used, so float32 need not store them wider.
    kv_dtype = torch.float32 if options.dtype == "float32" else dtype
    bits = {"int8": 8, "int4": 4}.get(options.quantization or "")
    weight_bytes = count_weights(config) * ops.packed_dtype(dtype).itemsize
    block_bytes = math.prod(cache_shape(config, 1, options.block_size)) * kv_dtype.itemsize
    buffer_bytes = options.max_num_batched_tokens * sum(Activations.widths(config)) * 4
    num_blocks = load.num_blocks or size_pool(
        options, config.context_length, available_memory_bytes(), weight_bytes + buffer_bytes, block_bytes
    )

    tqdm.monitor_interval = 0  # its monitor is a thread
    with tqdm(
        desc="Loading weights",
        total=count_weights(config),
        unit="",
        unit_scale=True,
        disable=not options.use_tqdm_on_load,
        mininterval=0.1 if sys.stderr.isatty() else 10,
    ) as bar:
        weights.on_read = lambda num_values: (bar.update(num_values), between_tensors())
        max_length = min(options.max_model_len or config.context_length, num_blocks * options.block_size)
        decoder = load_decoder(config, weights, ops, dtype, max_length, bits)

    swaps = options.preemption_mode == "swap"
    summary = (
        f"Back end {ops.name} on {num_threads} threads; weights {_name(dtype)}, {weight_bytes / GIB:.2f} GiB; "
        f"KV {_name(kv_dtype)}, {num_blocks * options.block_size:,} tokens in up to "
        f"{num_blocks * block_bytes / GIB:.2f} GiB"
    )
    num_host_blocks = int(options.swap_space * GIB // block_bytes) if swaps else 0
    matchers = None
    with suppress(OSError, ValueError):  # the sandbox will fail likewise, and tell those who ask for a grammar
        matchers = Matchers(load.vocabulary.load()) if load.vocabulary else None
    return LoadedModel(decoder, options, kv_dtype, num_blocks, num_host_blocks, summary, warning, matchers)


def cache_shape(config: ModelConfig, num_blocks: int, block_size: int) -> tuple[int, ...]:
    return config.num_layers, 2, num_blocks, config.num_kv_heads, block_size, config.head_dim


def size_pool(options: Options, context_length: int, available: int, model_bytes: int, block_bytes: int) -> int:
    """The number of blocks, given the bytes that are available, that the model takes and that a block takes."""
    swap_bytes = int(options.swap_space * GIB) if options.preemption_mode == "swap" else 0
    left = available - model_bytes - swap_bytes - RESERVE_BYTES
    blocks_per_request = -(-(options.max_model_len or context_length) // options.block_size)
    num_blocks = options.num_gpu_blocks_override or min(
        int(left * POOL_SHARE) // block_bytes, options.max_num_seqs * blocks_per_request
    )
    if num_blocks < 1 or num_blocks * block_bytes > left:
        needs = f"{(model_bytes + RESERVE_BYTES) / GIB:.2f} GiB for the model"
        remedies = "free some, raise the container's limit or use a smaller model"
        if swap_bytes:
            needs += f", {swap_bytes / GIB:.2f} GiB for --swap-space"
        if options.num_gpu_blocks_override:
            needs += f", {num_blocks * block_bytes / GIB:.2f} GiB for --num-gpu-blocks-override"
        raise StartupError(
            f"not enough memory: {available / GIB:.2f} GiB is available, too little for {needs} and a pool; "
            + (remedies if needs.endswith("model") else f"lower those flags, or {remedies}")
        )
    if options.max_model_len and num_blocks < blocks_per_request:
        raise StartupError(
            f"--max-model-len is {options.max_model_len} but the pool holds {num_blocks * options.block_size} "
            "tokens: lower it, or raise --num-gpu-blocks-override"
        )
    return num_blocks


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
