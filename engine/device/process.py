"""The engine's side of a worker process.

Two children take part. The *loader* imports torch and packs the weights, once. Each *worker* is a fork of
it that shares those pages, so replacing a worker reads, imports and packs nothing.
"""

import array
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import attrs
import trio

from creche.engine.device import wire
from creche.engine.device.protocol import Answer, Command, Device, DeviceInfo, DeviceLostError, Fault
from creche.engine.errors import StartupError

log = logging.getLogger(__name__)

# -P keeps the current folder off sys.path, where an `http` or `kernels` of its own could shadow a library.
LOADER_COMMAND = (sys.executable, "-P", "-m", "creche.engine.device.loader")
REAP_TIMEOUT_S = 10.0


class _ClosedError(DeviceLostError):
    def __init__(self) -> None:
        super().__init__("the worker has exited")


class _Channel:
    def __init__(self, end: socket.socket) -> None:
        self.stream = trio.SocketStream(trio.socket.from_stdlib_socket(end))
        self._frames = wire.Frames()

    async def send(self, data: bytes, *, attach: socket.socket | None = None) -> None:
        try:
            if attach is None:
                await self.stream.send_all(data)
            else:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [attach.fileno()]).tobytes())
                await self.stream.socket.sendmsg([data], [rights])
        except (trio.BrokenResourceError, OSError):
            pass  # `receive` reports it, after the answers that are still on their way

    async def receive(self) -> Any:
        try:
            while not self._frames.messages:
                self._frames.feed(await self.stream.receive_some(wire.RECEIVE_BYTES))
        except (trio.BrokenResourceError, EOFError):
            raise _ClosedError from None
        message = self._frames.messages.popleft()
        if isinstance(message, wire.Refused):
            raise StartupError(message.reason)
        if isinstance(message, Fault):
            raise DeviceLostError(message.detail, message.kind)
        return message

    def close(self) -> None:
        self.stream.socket.close()


@attrs.frozen
class _Worker:
    info: DeviceInfo
    _channel: _Channel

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
        self._loader: tuple[trio.Process, _Channel] | None = None

    @asynccontextmanager
    async def open_device(self) -> AsyncIterator[Device]:
        loader = await self._ensure_loader()
        ours, theirs = socket.socketpair()
        channel = _Channel(ours)
        closed = False
        try:
            with theirs:
                await loader.send(wire.FORK, attach=theirs)
            yield _Worker(await channel.receive(), channel)
        except _ClosedError:
            closed = True
        finally:
            fate = await self._reap(loader)
            channel.close()
        if closed:
            raise DeviceLostError(f"the worker {fate}")

    async def aclose(self) -> None:
        if self._loader is None:
            return
        (process, channel), self._loader = self._loader, None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # its worker too
        channel.close()
        with trio.move_on_after(REAP_TIMEOUT_S, shield=True):
            await process.wait()

    async def _ensure_loader(self) -> _Channel:
        if self._loader is not None and self._loader[0].poll() is None:
            return self._loader[1]
        await self.aclose()
        ours, theirs = socket.socketpair()
        channel = _Channel(ours)
        try:
            with theirs:
                process = await trio.lowlevel.open_process(
                    [*self._command, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the engine, which stops its children in order
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # a process that forks has no threads
                )
            self._loader = process, channel
            await channel.send(wire.encode(self._load))
            loaded: wire.Loaded = await channel.receive()
        except BaseException as error:
            channel.close()
            await self.aclose()
            if isinstance(error, DeviceLostError):
                raise StartupError(
                    "the process that loads the model died; with no error above, it ran out of memory"
                ) from None
            raise
        self._load = attrs.evolve(self._load, num_blocks=loaded.num_blocks)
        log.info("%s", loaded.summary)
        if loaded.warning:
            log.warning("%s", loaded.warning)
        return channel

    async def _reap(self, loader: _Channel) -> str:
        """Say how the worker ended, once it is dead. If the loader cannot tell, it goes too."""
        with trio.move_on_after(REAP_TIMEOUT_S, shield=True), suppress(DeviceLostError):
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
