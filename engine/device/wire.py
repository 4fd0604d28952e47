"""Messages between the engine and its child processes, and their framing on a socket.

A frame is one byte that names the message's type, four that give its length, and its msgpack.
"""

import select
import socket
import struct
import threading
from collections import deque

import attrs
import msgspec

from creche.engine.device.gpus import Gpu
from creche.engine.device.protocol import (
    Close,
    Compile,
    Compiled,
    Copied,
    Copy,
    DeviceInfo,
    Fault,
    Step,
    StepResult,
    Withdraw,
)
from creche.engine.grammars.compiler import Source, Verdict, Vocabulary
from creche.engine.models.config import ModelConfig
from creche.engine.options import Options


@attrs.frozen
class Load:
    """The first message to the loader; or with a GPU to each worker, since only that can reach it."""

    config: ModelConfig
    shards: tuple[str, ...]
    options: Options
    num_blocks: int | None  # set if an earlier loader has already sized the pool
    vocabulary: Vocabulary | None = None  # for grammars
    gpu: Gpu | None = None


@attrs.frozen
class Loaded:
    num_blocks: int
    summary: str
    warning: str | None


@attrs.frozen
class Refused:
    reason: str


@attrs.frozen
class Reaped:
    """The loader has killed its worker, or found it dead."""

    exit_code: int


KINDS: tuple[type, ...] = (
    *(Load, Loaded, Refused, Reaped, DeviceInfo),
    *(Step, Copy, Close, Withdraw, StepResult, Copied, Fault),
    *(Compile, Compiled, Vocabulary, Source, Verdict),
)
HEADER = struct.Struct("<BI")
RECEIVE_BYTES = 1 << 16

# Single bytes from the engine to the loader, after `Load`.
FORK = b"f"  # with the worker's end of a socket attached
REAP = b"r"

_encoder = msgspec.msgpack.Encoder()
_decoders: list[msgspec.msgpack.Decoder[object]] = [msgspec.msgpack.Decoder(kind) for kind in KINDS]


def encode(message: object) -> bytes:
    body = _encoder.encode(message)
    return HEADER.pack(KINDS.index(type(message)), len(body)) + body


class Frames:
    """Bytes in, messages out."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.messages: deque[object] = deque()

    def feed(self, data: bytes | bytearray) -> None:
        """Raises EOFError for no data, which is how a socket says that it has closed."""
        if not data:
            raise EOFError
        self._buffer += data
        while len(self._buffer) >= HEADER.size:
            kind, length = HEADER.unpack_from(self._buffer)
            stop = HEADER.size + length
            if len(self._buffer) < stop:
                break
            self.messages.append(_decoders[kind].decode(self._buffer[HEADER.size : stop]))
            del self._buffer[:stop]


class BlockingChannel:
    """A child process's end of a socket."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.setblocking(True)
        self._frames = Frames()
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)

    def send(self, message: object) -> None:
        with self._sending:
            self.socket.sendall(encode(message))

    def receive(self, *, wait: bool) -> list[object]:
        """Every message that has arrived. With `wait`, at least one."""
        while (wait and not self._frames.messages) or self._poll.poll(0):
            self._frames.feed(self.socket.recv(RECEIVE_BYTES))
        messages = list(self._frames.messages)
        self._frames.messages.clear()
        return messages
