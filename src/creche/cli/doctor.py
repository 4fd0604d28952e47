"""creche doctor"""

from collections.abc import Iterator
from typing import Any

import attrs
import click

import creche
from creche.cli import vllm_flags
from creche.cli.flags import model_command, values_for
from creche.engine.device.resources import available_memory_bytes
from creche.engine.device.sizing import GIB, size_up
from creche.engine.models.checkpoint import find_checkpoint
from creche.engine.models.config import ModelConfig
from creche.http.options import ServerOptions


@model_command
def doctor(model: str, **values: Any) -> None:
    """Say what `creche serve` would do with MODEL and the same flags, without reading any weights.

    The exit status is 1 if it could not start.
    """
    try:
        ServerOptions(**values_for(ServerOptions, values))
        for label, finding in _examine(model, creche.Options(**values_for(creche.Options, values))):
            click.echo(f"{label + ':':<17}{finding}")
    except creche.CrecheError as error:
        raise click.ClickException(str(error)) from None


def _examine(model: str, options: creche.Options) -> Iterator[tuple[str, str]]:
    yield "Model", model
    yield "No effect", ", ".join([*options.idle_flags(), *vllm_flags.accepted()]) or "none of the flags"
    try:
        config = find_checkpoint(model, attrs.evolve(options, load_format="dummy")).config
    except creche.StartupError:
        yield "Supported", "no"
        raise
    yield "Supported", f"yes, on {'its code in transformers' if config.foreign else 'the native decoder'}"
    yield "Architecture", _architecture(config)

    sizing, available = size_up(config, options), available_memory_bytes()
    backend = sizing.backend if sizing.backend == "reference" else f"cpu-{sizing.backend}"
    yield "Back end", f"{backend} on {sizing.num_threads} threads"
    if sizing.warning:
        yield "Note", sizing.warning
    yield "Device", f"cpu, {available / GIB:.2f} GiB available"
    yield "  Weights", f"{sizing.weight_bytes / GIB:.2f} GiB, {sizing.weights_format}"
    num_blocks = sizing.num_blocks(available)
    per_token = f"{sizing.block_bytes / options.block_size / 1024:.1f} KiB a token"
    yield "  KV", f"up to {num_blocks * sizing.block_bytes / GIB:.2f} GiB, {sizing.kv_dtype}, {per_token}"
    yield (
        "Tokens that fit",
        f"{num_blocks * options.block_size:,}, and {sizing.max_length(num_blocks):,} in a request",
    )


def _architecture(config: ModelConfig) -> str:
    facts = [config.model_type, f"{config.num_layers} layers", f"a context of {config.context_length:,}"]
    if any(config.windows):
        facts.append(f"a window of {max(config.windows):,}")
    if config.mixture:
        facts.append(f"{config.mixture.num_active} of {config.mixture.num_experts} experts")
    return ", ".join(facts)
