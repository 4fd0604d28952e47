"""The back end, the types and the memory that a model would get. It needs neither weights nor torch."""

from functools import cached_property, partial

import attrs

from creche.engine.errors import StartupError
from creche.engine.machine.footprint import Footprint, Panels
from creche.engine.machine.gpus import Gpu
from creche.engine.machine.resources import available_cores
from creche.engine.memory.paging import Paging
from creche.engine.models.adapters.targets import all_adaptable
from creche.engine.models.caches.dtypes import describe_types, retyped
from creche.engine.models.caches.groups import CacheGroups, group_caches
from creche.engine.models.caches.specs import CacheSpec, cache_specs, itemsize
from creche.engine.models.config import ModelConfig
from creche.engine.models.native.sharding import Shard, shards_of
from creche.engine.options import Options
from creche.kernels.choice import LOW_RANK_PANEL, MINIFLOAT_STEP, BackendError, resolve
from creche.kernels.cpu.library import load_library, usable_libraries

GIB = 2**30
RESERVE_BYTES = GIB // 2  # for the engine's process, which is loading its tokenizer meanwhile
RANK_BYTES = GIB // 4  # for each further copy of Python and torch
POOL_SHARE = 0.5  # of the memory that is left; the machine has other uses for it
GPU_SHARE = 0.9
GPU_RESERVE_BYTES = GIB // 4  # for what CUDA allocates late
NAMED_DTYPES = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16"}
NO_KV_NOTICE = "--kv-cache-dtype has no effect on an encoder, which keeps no KV."
FOREIGN_NOTICE = (
    "This model runs on its code in transformers. Requests keep every guarantee but one: an answer's last bits "
    "may change with its company. Matrices and attention use creche's kernels; the Python between them adds "
    "up to a millisecond a layer to each step."
)


@attrs.frozen
class Sizing:
    config: ModelConfig
    options: Options
    stored_dtype: str  # of the checkpoint's floats
    backend: str
    warning: str | None
    num_threads: int
    gpu: Gpu | None
    shard: Shard
    num_neighbours: int  # the ranks on this machine, which share its cores and memory

    @property
    def dtype(self) -> str:
        """The type that weights are held in.

        A CPU widens each weight as it uses it, so there --dtype float32 keeps the checkpoint's type.
        """
        if self.gpu and self.options.dtype == "float32":
            return "float32"
        return NAMED_DTYPES.get(self.options.dtype, self.stored_dtype)

    @property
    def precise_dtype(self) -> str:
        """The type of the KV, unless --kv-cache-dtype gives another."""
        return "float32" if self.options.dtype == "float32" else self.dtype

    @property
    def kv_dtype(self) -> str:
        return describe_types(self.cache_specs)

    @property
    def weights_format(self) -> str:
        if quant_format := self.config.quant_format:
            return quant_format.name
        return f"int{self.options.bits}" if self.options.bits else self.dtype

    @property
    def num_weights(self) -> int:
        """The number of weights in the matrices that this rank packs."""
        return self._footprint.num_weights

    @property
    def weight_bytes(self) -> int:
        others = 4 * self.config.foreign.num_other_weights if self.config.foreign else 0
        return others + self._footprint.num_bytes

    @property
    def adapter_dtype(self) -> str:
        """An adapter is small, so --dtype float32 keeps every bit of it, whatever the checkpoint's type."""
        return self.precise_dtype

    @property
    def adapter_bytes(self) -> int:
        """Of all the slots for adapters, when each is full."""
        if not self.options.enable_lora:
            return 0
        width = sum(
            len(part.inputs) + len(part.outputs) + -len(part.outputs) % LOW_RANK_PANEL
            for parts in all_adaptable(self.config, self.shard)
            for part in parts
        )
        return self.options.max_loras * self.options.max_lora_rank * width * itemsize(self.adapter_dtype)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return self._cache_specs(self.shard.narrow(self.config))

    @cached_property
    def cache_groups(self) -> CacheGroups:
        """Every rank must have the same, so they are chosen for the first one's part of the model."""
        first = shards_of(self.config, self.options.tensor_parallel_size, self.options.bits)[0]
        specs = self._cache_specs(first.narrow(self.config))
        return group_caches(self.config, specs, self.options.block_size, self.wanted_length)

    @property
    def paging(self) -> Paging:
        return Paging.of(self.options, self.cache_groups.spans)

    @property
    def wanted_length(self) -> int:
        return self.options.max_model_len or self.config.context_length

    @property
    def block_bytes(self) -> int:
        return self.cache_groups.offsets(self.cache_specs, self.options.block_size)[1]

    @property
    def num_host_blocks(self) -> int:
        if self.options.preemption_mode != "swap" or not self.block_bytes:
            return 0
        return int(self.options.swap_space * GIB / self.num_neighbours // self.block_bytes)

    def num_blocks(self, available_bytes: int) -> int:
        widths = self.shard.narrow(self.config).activation_widths
        model_bytes = (
            self.weight_bytes + self.adapter_bytes + self.options.max_num_batched_tokens * sum(widths) * 4
        )
        count = self.num_neighbours
        model_bytes = count * model_bytes + (count - 1) * RANK_BYTES
        return size_pool(
            self.options,
            context_length=self.config.context_length,
            paging=self.paging,
            available=available_bytes,
            model_bytes=model_bytes,
            block_bytes=count * self.block_bytes,
        )

    def num_gpu_blocks(self, total_bytes: int, used_bytes: int, free_bytes: int) -> int:
        """The size of a GPU's pool, in blocks.

        `used_bytes` is what the weights and a step's buffers take. `free_bytes` is what they and other programs
        leave.
        """
        options, share = self.options, self.options.gpu_memory_utilization or GPU_SHARE
        free_bytes -= GPU_RESERVE_BYTES
        budget = min(int(total_bytes * share) - used_bytes, free_bytes)
        paging = self.paging
        num_blocks = _override(options, paging) or (
            budget // self.block_bytes
            if self.block_bytes
            else _most_blocks(options, self.wanted_length, paging)
        )
        if num_blocks < paging.num_tables or num_blocks * self.block_bytes > free_bytes:
            raise StartupError(
                f"not enough GPU memory: the model takes {used_bytes / GIB:.2f} of {total_bytes / GIB:.2f} "
                f"GiB, which leaves {max(budget, 0) / GIB:.2f} for the pool; raise --gpu-memory-utilization, "
                f"lower {'--max-loras or ' * options.enable_lora}--num-gpu-blocks-override, "
                "stop other programs or use a smaller model"
            )
        _check_longest_fits(options, num_blocks, paging)
        return num_blocks

    def describe_kv(self, num_blocks: int) -> str:
        if not self.block_bytes:
            return "no KV"
        room, size = self.describe_room(num_blocks), num_blocks * self.block_bytes / GIB
        return f"KV {self.kv_dtype}, {room} in up to {size:.2f} GiB"

    def describe_room(self, num_blocks: int) -> str:
        paging = self.paging
        if not paging.forgets:
            return f"{num_blocks * paging.block_size:,} tokens"
        # A long request has given blocks back, so the number of tokens that fit depends on their requests.
        length = self.max_length(num_blocks)
        count = num_blocks // paging.most_blocks(length)
        return f"{count:,} request{'s' * (count > 1)} of {length:,} tokens"

    def max_length(self, num_blocks: int) -> int:
        return self.paging.longest(num_blocks, self.wanted_length)

    def _cache_specs(self, config: ModelConfig) -> tuple[CacheSpec, ...]:
        return retyped(cache_specs(config, self.precise_dtype), config, self.options)

    @property
    def _footprint(self) -> Footprint:
        float_bytes, panels = itemsize(self.dtype), Panels()
        footprint = partial(Footprint, self.config, self.shard, self.options.bits)
        if self.backend == "reference":
            return footprint(float_bytes=4, widened_bytes=4, keeps_quantized=False, panels=panels)
        if not self.gpu:
            library = load_library(usable_libraries()[self.backend])
            rounds = self.dtype == "bfloat16" and self.options.dtype != "float32"
            panels = Panels(
                width=2 * library.creche_lanes(),
                pairs_inputs=rounds and bool(library.creche_has_bf16_dot()),
                minifloat_step=MINIFLOAT_STEP,
            )
        widened_bytes = float_bytes if self.gpu else 4
        return footprint(
            float_bytes=float_bytes, widened_bytes=widened_bytes, keeps_quantized=True, panels=panels
        )


def size_up(
    config: ModelConfig,
    options: Options,
    stored_dtype: str | None = None,
    gpu: Gpu | None = None,
    rank: int = 0,
    num_neighbours: int = 1,
) -> Sizing:
    shard = shards_of(config, options.tensor_parallel_size, options.bits)[rank]
    try:
        backend, warning = (
            ("triton", None) if gpu else resolve(options.kernels, usable_libraries(), options.block_size)
        )
    except BackendError as error:
        raise StartupError(str(error)) from error
    if (options.max_model_len or 0) > config.context_length:
        raise StartupError(
            f"--max-model-len is {options.max_model_len} but the model's context is {config.context_length}"
        )
    stored_dtype = "bfloat16" if options.load_format == "dummy" else stored_dtype or config.dtype
    if stored_dtype not in ("bfloat16", "float16"):
        stored_dtype = "float32"
    no_kv = NO_KV_NOTICE if config.encoding and options.kv_cache_dtype != "auto" else None
    warning = " ".join(filter(None, [warning, FOREIGN_NOTICE if config.foreign else None, no_kv])) or None
    num_threads = max((options.num_threads or available_cores()) // num_neighbours, 1)
    return Sizing(
        config=config,
        options=options,
        stored_dtype=stored_dtype,
        backend=backend,
        warning=warning,
        num_threads=num_threads,
        gpu=gpu,
        shard=shard,
        num_neighbours=num_neighbours,
    )


def size_pool(
    options: Options, context_length: int, paging: Paging, available: int, model_bytes: int, block_bytes: int
) -> int:
    """The number of blocks, given the bytes that are available, that the model takes and that a block takes."""
    swap_bytes = int(options.swap_space * GIB) if options.preemption_mode == "swap" else 0
    left = available - model_bytes - swap_bytes - RESERVE_BYTES
    most = _most_blocks(options, options.max_model_len or context_length, paging)
    fit = int(left * POOL_SHARE) // block_bytes if block_bytes else most  # an encoder's blocks hold nothing
    num_blocks = _override(options, paging) or min(fit, most)
    if num_blocks < paging.num_tables or num_blocks * block_bytes > left:
        needs = f"{(model_bytes + RESERVE_BYTES) / GIB:.2f} GiB for the model"
        remedies = "free some, raise the container's limit or use a smaller model"
        if options.enable_lora:
            needs += " with --max-loras slots of --max-lora-rank"
        if swap_bytes:
            needs += f", {swap_bytes / GIB:.2f} GiB for --swap-space"
        if options.num_gpu_blocks_override:
            needs += f", {num_blocks * block_bytes / GIB:.2f} GiB for --num-gpu-blocks-override"
        raise StartupError(
            f"not enough memory: {available / GIB:.2f} GiB is available, too little for {needs} and a pool; "
            + (remedies if needs.endswith("model") else f"lower those flags, or {remedies}")
        )
    _check_longest_fits(options, num_blocks, paging)
    return num_blocks


def _override(options: Options, paging: Paging) -> int:
    """The flag counts blocks of every layer, so that it holds at least as many tokens for any model."""
    return (options.num_gpu_blocks_override or 0) * paging.num_tables


def _most_blocks(options: Options, length: int, paging: Paging) -> int:
    """As many as a full house of the longest requests fills."""
    return options.max_num_seqs * paging.num_blocks(length) * paging.num_tables


def _check_longest_fits(options: Options, num_blocks: int, paging: Paging) -> None:
    wanted = options.max_model_len or 0
    if (fits := paging.longest(num_blocks, wanted)) < wanted:
        raise StartupError(
            f"--max-model-len is {wanted} but the pool holds {fits} tokens: "
            "lower it, or raise --num-gpu-blocks-override"
        )
