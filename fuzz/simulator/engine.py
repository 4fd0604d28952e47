"""The real engine, assembled around a simulated device."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import trio

from creche.engine.api import Engine
from creche.engine.device.protocol import Device
from creche.engine.models.config import GenerationConfig
from creche.engine.options import Options
from creche.engine.startup import Parts, ReplicaParts, assemble, parse_options
from creche.fuzz.simulator.device import SimulatedHardware
from creche.fuzz.simulator.model import VOCAB_SIZE, ByteTokenizer, check_grammar
from creche.fuzz.simulator.tunings import read_adapter, stage_weights

CONTEXT_LENGTH = 4096
Value = TypeVar("Value")
Wrap = Callable[[Device], Device]


def open_simulated_engine(
    hardware: SimulatedHardware | None = None, *, wrap: Wrap = lambda device: device, **options: Any
) -> AbstractAsyncContextManager[Engine]:
    """Like `open_engine`. It uses no thread or process, so it runs under `trio.testing.MockClock`.

    `wrap` is given each device that starts, and returns the one that the engine talks to.
    """
    parsed = parse_options(options)
    return assemble(simulated_parts(hardware or SimulatedHardware(), wrap, parsed), parsed)


def simulated_replica(hardware: SimulatedHardware, wrap: Wrap, options: Options, number: int) -> ReplicaParts:
    @asynccontextmanager
    async def open_device() -> AsyncIterator[Device]:
        async with hardware.open_device(options, number) as device:
            yield wrap(device)

    hardware.kept.clear()
    return ReplicaParts(trio.lowlevel.checkpoint, open_device)


def simulated_parts(
    hardware: SimulatedHardware, wrap: Wrap, options: Options, tokenizer: type[ByteTokenizer] = ByteTokenizer
) -> Parts:
    return Parts(
        model="simulated",
        vocab_size=VOCAB_SIZE,
        context_length=CONTEXT_LENGTH,
        defaults=GenerationConfig(),
        replicas=[simulated_replica(hardware, wrap, options, n) for n in range(options.data_parallel_size)],
        load_tokenizer=lambda: _inline(tokenizer),
        open_offload=lambda door: nullcontext(lambda job, size: _inline(lambda: job(door))),
        check_grammar=lambda source, salt: _inline(lambda: check_grammar(source)),
        read_adapter=read_adapter,
        stage_weights=partial(stage_weights, hardware.install),
        pooler=hardware.pooler,
    )


async def _inline(work: Callable[[], Value]) -> Value:
    await trio.lowlevel.checkpoint()
    return work()
