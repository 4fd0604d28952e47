"""creche doctor"""

from collections.abc import Iterator
from typing import Any

import attrs
import click

import creche
from creche.cli.findings import current_findings
from creche.cli.flags import model_command, values_for
from creche.engine.machine.gpus import INTERPRETER, choose_gpus
from creche.engine.machine.resources import available_memory_bytes
from creche.engine.machine.sizing import GIB, size_up
from creche.engine.models.adapters.reading import read_listed
from creche.engine.models.checkpoints.checkpoint import Checkpoint, find_checkpoint
from creche.engine.models.config import ModelConfig
from creche.engine.pooler import Pooler
from creche.http.options import ServerOptions
from creche.http.tenants import Tenants

GPU_BUFFER_BYTES = GIB  # a guess at the size of a step's buffers, which a real start-up measures


@model_command
def doctor(model: str, **values: Any) -> None:
    """Say what `creche serve` would do with MODEL and the same flags, without reading any weights.

    The exit status is 1 if it could not start.
    """
    try:
        Tenants(ServerOptions(**values_for(ServerOptions, values)))
        for label, finding in _examine(model, creche.Options(**values_for(creche.Options, values))):
            click.echo(f"{label + ':':<17}{finding}")
    except creche.CrecheError as error:
        raise click.ClickException(str(error)) from None


def _examine(model: str, options: creche.Options) -> Iterator[tuple[str, str]]:
    yield "Model", model
    try:
        checkpoint = find_checkpoint(model, attrs.evolve(options, load_format="dummy"))
    except creche.StartupError:
        yield "Supported", "no"
        raise
    config, options = checkpoint.config, attrs.evolve(options, **checkpoint.overrides(options))
    native = "the native encoder" if config.encoding else "the native decoder"
    yield "Supported", f"yes, on {'its code in transformers' if config.foreign else native}"
    yield "Architecture", _architecture(config)
    if config.pooler:
        yield "Task", _task(config.pooler)
    yield from _adapters(checkpoint, options)

    size = options.tensor_parallel_size
    if options.uses_ray:
        yield "Note", "Ray will choose the nodes. These figures are for one like this machine, with one rank"
    here = attrs.evolve(options, tensor_parallel_size=1, data_parallel_size=1) if options.uses_ray else options
    gpu = next(iter(choose_gpus(config, here)), None)
    idle = [*options.idle_flags(on_gpu=gpu is not None), *current_findings().idle_flags]
    yield "No effect", ", ".join(idle) or "none of the flags"
    ranks = [
        size_up(config, options, gpu=gpu, rank=rank, num_neighbours=here.num_workers) for rank in range(size)
    ]
    sizing = max(ranks, key=lambda rank: (rank.block_bytes, rank.weight_bytes))
    if options.data_parallel_size > 1:
        yield "Replicas", f"{options.data_parallel_size}. The figures below are for each"
    if size > 1:
        heads = ", ".join(str(len(rank.shard.heads)) for rank in ranks)
        yield "Ranks", f"{size}, with {heads} heads. The figures below are for the largest"
    backend = sizing.backend if sizing.backend == "reference" else f"cpu-{sizing.backend}"
    yield "Back end", f"triton on {gpu.name}" if gpu else f"{backend} on {sizing.num_threads} threads"
    if sizing.warning:
        yield "Note", sizing.warning
    card = None if gpu == INTERPRETER else gpu
    available = card.free_bytes if card else available_memory_bytes()
    yield "Device", f"{'cuda' if card else 'cpu'}, {available / GIB:.2f} GiB available"
    yield "  Weights", f"{sizing.weight_bytes / GIB:.2f} GiB, {sizing.weights_format}"
    if options.enable_lora:
        slots = f"{options.max_loras} slots of rank {options.max_lora_rank}"
        yield "  Adapters", f"up to {sizing.adapter_bytes / GIB:.2f} GiB, {sizing.adapter_dtype}, {slots}"
    used = sizing.weight_bytes + sizing.adapter_bytes + GPU_BUFFER_BYTES
    num_blocks = (
        sizing.num_gpu_blocks(card.total_bytes, used_bytes=used, free_bytes=available - used)
        if card
        else sizing.num_blocks(available)
    )
    if not sizing.block_bytes:
        yield "  KV", "none, since an encoder keeps nothing between steps"
        yield "Tokens that fit", f"{sizing.max_length(num_blocks):,} in a request"
        return
    paging, longest = sizing.paging, sizing.max_length(num_blocks)
    kv = f"up to {num_blocks * sizing.block_bytes / GIB:.2f} GiB, {sizing.kv_dtype}"
    if paging.forgets:
        each = paging.most_blocks(longest) * sizing.block_bytes / GIB
        yield "  KV", f"{kv}, {each:.2f} GiB for the longest request, in blocks of {paging.block_size} tokens"
        yield "Tokens that fit", sizing.describe_room(num_blocks)
    else:
        yield "  KV", f"{kv}, {sizing.block_bytes / paging.block_size / 1024:.1f} KiB a token"
        yield "Tokens that fit", f"{num_blocks * paging.block_size:,}, and {longest:,} in a request"


def _adapters(checkpoint: Checkpoint, options: creche.Options) -> Iterator[tuple[str, str]]:
    """They are small, so they are read and checked in full."""
    if checkpoint.adapter:
        yield "Adapter", f"of rank {checkpoint.adapter.rank}, for every request"
    for name, adapter in read_listed(checkpoint.config, options):
        yield "Adapter", f"{name}, of rank {adapter.rank}"


def _architecture(config: ModelConfig) -> str:
    name = (
        f"{config.model_type} from {config.wrapper}, without its vision tower"
        if config.wrapper
        else config.model_type
    )
    facts = [name, f"{config.num_layers} layers", f"a context of {config.context_length:,}"]
    if config.rope.short_factor:
        facts[-1] += " unless --max-model-len asks for more"
    if any(config.windows):
        facts.append(f"a window of {max(config.windows):,}")
    if config.mixture:
        facts.append(f"{config.mixture.num_active} of {config.mixture.num_experts} experts")
    return ", ".join(facts)


def _task(pooler: Pooler) -> str:
    unit = "dimension" if pooler.task == "embed" else "label"
    facts = [pooler.task, f"{pooler.width} {unit}{'s' * (pooler.width > 1)}", f"{pooler.method} pooling"]
    if pooler.activation:
        facts.append(f"then {pooler.activation}")
    if pooler.prefix:
        facts.append(f"with the prompt {pooler.prefix!r}")
    return ", ".join(facts)
