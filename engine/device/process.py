"""The engine's side of a worker process.

Two children take part. The *loader* imports torch and packs the weights, once. Each *worker* is a fork of
it that shares those pages, so replacing a worker reads, imports and packs nothing. A GPU's memory
cannot be shared that way, so there the loader only imports, and each worker reads the weights.
"""

import logging
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import attrs
import trio

from creche.engine.device import wire
from creche.engine.device.children import EXIT_TIMEOUT_S, Channel, Child, ClosedError, python_module
from creche.engine.device.protocol import Answer, Command, Device, DeviceInfo, DeviceLostError
from creche.engine.errors import StartupError

log = logging.getLogger(__name__)

LOADER_COMMAND = python_module("device.loader")


@attrs.frozen
class _Worker:
    info: DeviceInfo
    _channel: Channel

    async def send(self, command: Command) -> None:
        await self._channel.send(wire.encode(command))

    async def receive(self) -> Answer:
        answer: Answer = await self._channel.receive()
        return answer


class Workers:
    """Opens one worker after another for a model. It must be closed, which ends the loader."""

    def __init__(self, load: wire.Load, command: tuple[str, ...] = LOADER_COMMAND) -> None:
        self._load = load
        self._command = command
        self._loader: Child | None = None

    @asynccontextmanager
    async def open_device(self) -> AsyncIterator[Device]:
        loader = await self._ensure_loader()
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        closed = False
        try:
            with theirs:
                await loader.send(wire.FORK, attach=theirs)
            if self._load.gpu:
                await self._load_through(channel)
            yield _Worker(await channel.receive(), channel)
        except ClosedError:
            closed = True
        finally:
            fate = await self._reap(loader)
            channel.close()
        if closed:
            raise DeviceLostError(f"the worker {fate}")

    async def aclose(self) -> None:
        loader, self._loader = self._loader, None
        if loader is not None:
            await loader.aclose()

    async def _ensure_loader(self) -> Channel:
        if self._loader is not None and self._loader.is_alive:
            return self._loader.channel
        await self.aclose()
        self._loader = await Child.spawn(self._command)
        channel = self._loader.channel
        try:
            if self._load.gpu:
                await channel.send(wire.encode(self._load))
                await channel.receive()
            else:
                await self._load_through(channel)
        except BaseException as error:
            await self.aclose()
            if isinstance(error, DeviceLostError):
                raise StartupError(
                    "the process that loads the model died; with no error above, it ran out of memory"
                ) from None
            raise
        return channel

    async def _load_through(self, channel: Channel) -> None:
        await channel.send(wire.encode(self._load))
        loaded: wire.Loaded = await channel.receive()
        self._load = attrs.evolve(self._load, num_blocks=loaded.num_blocks)
        log.info("%s", loaded.summary)
        if loaded.warning:
            log.warning("%s", loaded.warning)

    async def _reap(self, loader: Channel) -> str:
        """Say how the worker ended, once it is dead. If the loader cannot tell, it goes too."""
        with trio.move_on_after(EXIT_TIMEOUT_S, shield=True), suppress(DeviceLostError):
            await loader.send(wire.REAP)
            reaped: wire.Reaped = await loader.receive()
            code = reaped.exit_code
            return (
                f"exited with code {code}"
                if code >= 0
                else f"died of signal {-code} ({signal.strsignal(-code)})"
            )
        await self.aclose()
        return "was lost with the process that loaded the model"
