"""Loading a model: check that it fits, and read it into the back end."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

import attrs
import torch
from tqdm import tqdm

from creche.engine.grammars.compiler import Matchers
from creche.engine.machine.resources import available_memory_bytes, return_freed_memory
from creche.engine.machine.sizing import GIB, Sizing, size_up
from creche.engine.models.adapters.targets import adaptable
from creche.engine.models.caches.groups import CacheGroups
from creche.engine.models.caches.scales import read_kv_scales
from creche.engine.models.caches.specs import CacheSpec
from creche.engine.models.checkpoints.identity import Identity
from creche.engine.models.checkpoints.weights import DummyWeights, Weights
from creche.engine.models.native.assembly import Assembly
from creche.engine.models.native.decoder import AnyDecoder, Decoder
from creche.engine.models.native.layout import EMBEDDING
from creche.engine.models.native.sharded import ShardedDecoder
from creche.engine.models.native.sharding import split_vocabulary
from creche.engine.models.pooling.assembly import assemble_pooling
from creche.engine.models.pooling.model import PoolingModel
from creche.engine.options import Options
from creche.engine.worker.adapters import AdapterSpec
from creche.engine.worker.driver import CpuDriver, Driver
from creche.engine.worker.messages import Assignment
from creche.engine.worker.ranks.group import Group
from creche.engine.worker.store import Allocate, KvStore
from creche.kernels.backends import choose_backend
from creche.kernels.ops import Ops


@attrs.frozen(eq=False, kw_only=True)
class LoadedModel:
    """A model whose weights are in memory, with all else that a runner needs to know."""

    decoder: AnyDecoder
    options: Options
    cache_specs: tuple[CacheSpec, ...]
    cache_groups: CacheGroups
    num_blocks: int
    num_host_blocks: int = 0
    summary: str = ""  # for the log
    warning: str | None = None
    matchers: Matchers | None = None
    make_driver: Callable[[AnyDecoder, Options], Driver] = CpuDriver
    group: Group | None = None
    identity: Identity | None = None
    store: KvStore | None = None  # one that outlives the worker; without it, the runner makes its own
    adapter_spec: AdapterSpec | None = None

    @property
    def speculates(self) -> bool:
        """Only where a token's bits do not depend on its batch. Elsewhere a draft could change an answer."""
        is_ours = isinstance(self.decoder, Decoder) and self.decoder.ops.name != "reference"
        is_exact = self.options.deterministic or self.make_driver is CpuDriver
        return self.options.speculation and is_ours and is_exact

    def make_store(self, on_device: Allocate, on_host: Allocate) -> KvStore:
        sizes = self.options.block_size, self.num_blocks, self.num_host_blocks
        return KvStore(self.cache_specs, self.cache_groups, *sizes, on_device, on_host)

    def in_group(self, group: Group | None) -> "LoadedModel":
        """This model, connected to the other ranks. A shard may be read before its group exists."""
        if group is None:
            return self
        vocabularies = tuple(split_vocabulary(self.decoder.config, self.options.tensor_parallel_size))

        def sharded(decoder: AnyDecoder) -> Decoder:
            assert isinstance(decoder, Decoder)
            return ShardedDecoder(
                **attrs.asdict(decoder, recurse=False), group=group, vocabularies=vocabularies
            )

        own = self.decoder
        decoder = attrs.evolve(own, body=sharded(own.body)) if isinstance(own, PoolingModel) else sharded(own)
        return attrs.evolve(self, decoder=decoder, group=group)


def load_model(assignment: Assignment, between_tensors: Callable[[], object] = lambda: None) -> LoadedModel:
    weights, sizing = open_weights(assignment)
    options = assignment.options
    num_blocks = assignment.num_blocks or sizing.num_blocks(available_memory_bytes())
    ops, _ = choose_backend(
        sizing.backend, sizing.num_threads, options.block_size, exact=options.dtype == "float32"
    )
    decoder = read_decoder(sizing, weights, ops, sizing.max_length(num_blocks), between_tensors)
    return complete_model(
        assignment, sizing, decoder, num_blocks, f"{ops.name} on {sizing.num_threads} threads"
    )


def open_weights(assignment: Assignment) -> tuple[Weights, Sizing]:
    torch.set_num_threads(1)  # OpenMP's threads would not survive the fork
    config, options = assignment.config, assignment.options
    weights = DummyWeights(()) if options.load_format == "dummy" else Weights(assignment.files)
    stored = None if config.foreign else str(weights.dtype(f"{EMBEDDING}.weight"))
    stored = stored and stored.removeprefix("torch.")
    sizing = size_up(
        config,
        options,
        stored_dtype=stored,
        gpu=assignment.gpu,
        rank=assignment.rank,
        num_neighbours=assignment.num_neighbours,
    )
    return weights, sizing


def read_decoder(
    sizing: Sizing, weights: Weights, ops: Ops, max_length: int, between_tensors: Callable[[], object]
) -> AnyDecoder:
    config, options, dtype = sizing.config, sizing.options, getattr(torch, sizing.dtype)
    scales = read_kv_scales(weights, config, sizing.shard, sizing.cache_specs)
    kv_scales = {layer: ops.place(pair) for layer, pair in scales.items()}
    tqdm.monitor_interval = 0  # tqdm's monitor is a thread, and a loader must have none when it forks
    with tqdm(
        desc="Loading weights",
        total=sizing.num_weights,
        unit="",
        unit_scale=True,
        disable=not options.use_tqdm_on_load or sizing.shard.heads.start > 0,  # one bar for a group
        mininterval=0.1 if sys.stderr.isatty() else 10,
    ) as bar:

        def on_read(num_weights: int) -> None:
            bar.update(num_weights)
            between_tensors()
            return_freed_memory()

        decoder: AnyDecoder
        if config.foreign:
            from creche.engine.models.transformers.model import load_foreign  # takes seconds to import

            foreign = load_foreign(config, options, ops, dtype=dtype, max_length=max_length, on_read=on_read)
            decoder = attrs.evolve(foreign, kv_scales=kv_scales)
        else:
            assembly = Assembly(
                config, weights, ops, dtype, options.bits, on_read, shard=sizing.shard, kv_scales=kv_scales
            )
            decoder = assemble_pooling(assembly, max_length) if config.pooler else assembly.decoder(max_length)
            overrides = options.hf_overrides or {}
            changed = {*overrides, *((config.wrapper and overrides.get("text_config")) or ())}
            assembly.check_nothing_is_left(truncated="num_hidden_layers" in changed)
    return_freed_memory()
    return decoder


def complete_model(
    assignment: Assignment, sizing: Sizing, decoder: AnyDecoder, num_blocks: int, backend: str
) -> LoadedModel:
    options = assignment.options
    summary = (
        f"Back end {backend}; weights {sizing.weights_format}, {sizing.weight_bytes / GIB:.2f} GiB; "
        f"{sizing.describe_kv(num_blocks)}"
    )
    if sizing.paging.has_state:
        summary += f"; blocks of {options.block_size} tokens, each with a snapshot of the recurrent state"
    if options.enable_lora:
        summary += f"; {options.max_loras} slots for adapters in up to {sizing.adapter_bytes / GIB:.2f} GiB"
    matchers = None
    # If the vocabulary does not load, the sandbox fails in the same way, and refuses requests with a grammar.
    with suppress(ValueError):
        matchers = (
            Matchers(assignment.vocabulary.load(), time.thread_time)
            if assignment.vocabulary and assignment.rank == 0 and not sizing.config.pooler
            else None
        )
    return LoadedModel(
        decoder=decoder,
        options=options,
        cache_specs=sizing.cache_specs,
        cache_groups=sizing.cache_groups,
        num_blocks=num_blocks,
        num_host_blocks=sizing.num_host_blocks,
        summary=summary,
        warning=sizing.warning,
        matchers=matchers,
        adapter_spec=adapter_spec(sizing),
    )


def adapter_spec(sizing: Sizing) -> AdapterSpec | None:
    if not sizing.options.enable_lora:
        return None
    layers = [adaptable(sizing.config, index, sizing.shard) for index in range(sizing.config.num_layers)]
    return AdapterSpec(layers, sizing.adapter_dtype)
