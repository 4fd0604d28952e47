"""The engine's child processes, each at the other end of a socket."""

import array
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import attrs
import trio

from creche.engine.device.protocol import DeviceLostError, Fault, Message
from creche.engine.errors import StartupError
from creche.engine.ipc import wire

EXIT_TIMEOUT_S = 10.0


def python_module(name: str) -> tuple[str, ...]:
    # -P keeps the current folder off sys.path, where an `http` or `kernels` of its own could shadow a library.
    return sys.executable, "-P", "-m", f"creche.engine.{name}"


def child_environment() -> dict[str, str]:
    return {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # a process that forks must have no threads


def describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"


class ClosedError(DeviceLostError):
    def __init__(self, channel: "Channel") -> None:
        super().__init__("the worker has exited")
        self.channel = channel


class Channel:
    """The engine's end of a socket to a child process."""

    def __init__(self, end: socket.socket) -> None:
        self.stream = trio.SocketStream(trio.socket.from_stdlib_socket(end))
        self._frames = wire.Frames()

    @property
    def is_readable(self) -> bool:
        """Whether the child has said something, or has gone."""
        return self.stream.socket.is_readable()

    async def send(self, data: bytes, *, attach: socket.socket | None = None) -> None:
        try:
            if attach is None:
                await self.stream.send_all(data)
            else:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [attach.fileno()]).tobytes())
                await self.stream.socket.sendmsg([data], [rights])
        except (trio.BrokenResourceError, trio.ClosedResourceError, OSError):
            pass  # `receive` reports it, after the answers that are still on their way

    async def receive(self) -> Any:
        try:
            while not self._frames.messages:
                self._frames.feed(await self.stream.receive_some(wire.RECEIVE_BYTES))
        except (trio.BrokenResourceError, trio.ClosedResourceError, EOFError) as error:
            raise ClosedError(self) from error
        message = self._frames.messages.popleft()
        if isinstance(message, wire.Refused):
            raise StartupError(message.reason)
        if isinstance(message, Fault):
            raise DeviceLostError(message.detail, message.kind)
        return message

    async def ask(self, message: Message) -> Any:
        await self.send(wire.encode(message))
        return await self.receive()

    def close(self) -> None:
        self.stream.socket.close()


@attrs.frozen
class Child:
    _process: trio.Process
    channel: Channel

    @classmethod
    async def spawn(cls, command: Sequence[str]) -> "Child":
        """Run `command`, with the file descriptor of the child's end of the socket as its last argument."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = await trio.lowlevel.open_process(
                [*command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the engine, which stops its children in order
                env=child_environment(),
            )
            return cls(process, Channel(ours.dup()))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def wait(self) -> int | None:
        """Its exit code, once it has exited."""
        await self._process.wait()
        return self._process.returncode

    async def aclose(self, grace_s: float = 0.0) -> None:
        """Close the socket, give the child `grace_s` to exit by itself, and then kill it."""
        self.channel.close()
        if grace_s:
            with trio.move_on_after(grace_s, shield=True):
                await self._process.wait()
        if self._process.returncode is None:  # once it has been waited for, its pid is no longer ours
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # its forks too
        with trio.move_on_after(EXIT_TIMEOUT_S, shield=True):
            await self._process.wait()
