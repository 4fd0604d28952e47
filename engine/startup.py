"""Starting an engine: its supervisor, and the actors under it."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from difflib import get_close_matches
from functools import partial
from typing import Any

import attrs
import trio

from creche.engine.api import Engine, Offload
from creche.engine.device.actor import DeviceActor, DeviceRestarts
from creche.engine.device.process import LOADER_COMMAND, Workers
from creche.engine.device.protocol import DeviceLostError, OpenDevice
from creche.engine.device.wire import Load
from creche.engine.errors import StartupError
from creche.engine.incidents import log_incident
from creche.engine.models.checkpoint import find_checkpoint
from creche.engine.models.config import GenerationConfig
from creche.engine.observers import Observers
from creche.engine.options import Options
from creche.engine.requests.door import Door
from creche.engine.requests.tokenizer import HubTokenizer, Tokenizer
from creche.engine.scheduling.loop import StepLoop
from creche.nursery import Brood, open_plain_nursery, open_supervisor

log = logging.getLogger(__name__)

NUM_DOOR_THREADS = 4


@attrs.frozen
class Parts:
    """All that an engine needs from outside. The simulator supplies its own."""

    model: str
    vocab_size: int
    context_length: int
    defaults: GenerationConfig
    open_device: OpenDevice
    load_tokenizer: Callable[[], Awaitable[Tokenizer]]
    offload: Offload


@asynccontextmanager
async def open_engine(model: str | os.PathLike[str], **options: Any) -> AsyncIterator[Engine]:
    """Load a model, by hub name or from a folder, and serve it until the block is left.

    The keywords are the fields of `Options`. Raises `StartupError` if the model cannot be served.
    """
    parsed = parse_options(options)
    async with open_parts(os.fspath(model), parsed) as parts, assemble(parts, parsed) as engine:
        yield engine


def parse_options(keywords: dict[str, Any]) -> Options:
    known = attrs.fields_dict(Options)
    for name in keywords.keys() - known.keys():
        hint = "".join(f"; did you mean {match}?" for match in get_close_matches(name, known, n=1))
        raise TypeError(f"there is no option {name}{hint}")
    return Options(**keywords)


@asynccontextmanager
async def open_parts(
    model: str, options: Options, loader_command: tuple[str, ...] = LOADER_COMMAND
) -> AsyncIterator[Parts]:
    """The parts of a real model, run by a worker process."""
    in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)
    checkpoint = await in_thread(find_checkpoint, model, options)
    config = checkpoint.config
    if (options.max_model_len or 0) > config.context_length:
        raise StartupError(
            f"--max-model-len is {options.max_model_len} but the model's context is {config.context_length}"
        )
    load = Load(config, tuple(map(str, checkpoint.shards)), options, num_blocks=None)
    async with aclosing(Workers(load, loader_command)) as workers:
        yield Parts(
            model,
            config.vocab_size,
            config.context_length,
            checkpoint.generation,
            workers.open_device,
            load_tokenizer=partial(in_thread, HubTokenizer, checkpoint.folder),
            offload=partial(in_thread, limiter=trio.CapacityLimiter(NUM_DOOR_THREADS)),
        )


@asynccontextmanager
async def assemble(parts: Parts, options: Options) -> AsyncIterator[Engine]:
    async with open_supervisor("engine") as supervisor:
        device = DeviceActor(parts.open_device, options)
        restarts = DeviceRestarts(options)

        async def start_device() -> None:
            try:
                await supervisor.start("device", device.run, restarts)
            except DeviceLostError as error:
                raise StartupError(f"the model could not be started: {error}") from error

        async with open_plain_nursery() as nursery:  # each takes seconds
            nursery.start_soon(start_device)
            tokenizer = await parts.load_tokenizer()

        wanted = options.max_model_len or parts.context_length
        fits = device.info.num_blocks * options.block_size
        if fits < wanted:
            log.warning("The pool holds %d tokens, so requests are limited to that instead of %d", fits, wanted)
        door = Door(
            tokenizer, parts.defaults, parts.vocab_size, min(wanted, fits), limited_by_pool=fits < wanted
        )

        observers = Observers(restarts.observe, log_incident)
        loop = StepLoop(options, device, observers.emit)
        await supervisor.start("step loop", loop.run)
        requests = Brood()
        await supervisor.start("requests", requests.run)
        yield Engine(parts.model, options, door, parts.offload, supervisor, device, loop, requests, observers)
