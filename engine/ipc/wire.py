"""Messages on a socket. Each is four bytes that give its length, and then its msgpack."""

import operator
import select
import socket
import struct
import threading
from collections import deque
from functools import reduce
from typing import TypeVar

import msgspec

from creche.engine.device.protocol import Message

Expected = TypeVar("Expected", bound=Message)

HEADER = struct.Struct("<I")
RECEIVE_BYTES = 1 << 16

# A loader or a sandbox that has been set up takes these single bytes instead of messages.
FORK = b"f"  # the fork's socket comes attached, or over TCP, as the next connection
REAP = b"r"  # kill the fork, and answer with `Reaped`


class Refused(Message, frozen=True):
    """The child cannot do what it was asked. The reason is for the operator."""

    reason: str


class Reaped(Message, frozen=True):
    """How a fork ended: a loader's worker, or a sandbox's job."""

    exit_code: int


_encoder = msgspec.msgpack.Encoder()


def encode(message: Message) -> bytes:
    body = _encoder.encode(message)
    return HEADER.pack(len(body)) + body


class Frames:
    """Bytes in, messages out. It decodes every kind of `Message` that this process has imported."""

    def __init__(self) -> None:
        self._decoder = msgspec.msgpack.Decoder(reduce(operator.or_, Message.__subclasses__()))
        self._buffer = bytearray()
        self.messages: deque[Message] = deque()

    def feed(self, data: bytes | bytearray) -> None:
        """Raises EOFError for no data, which is how a socket says that it has closed."""
        if not data:
            raise EOFError
        self._buffer += data
        while len(self._buffer) >= HEADER.size:
            (length,) = HEADER.unpack_from(self._buffer)
            stop = HEADER.size + length
            if len(self._buffer) < stop:
                break
            with memoryview(self._buffer) as view:
                self.messages.append(self._decoder.decode(view[HEADER.size : stop]))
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

    def send(self, message: Message) -> None:
        with self._sending:
            self.socket.sendall(encode(message))

    def receive(self, *, wait: bool) -> list[Message]:
        """Every message that has arrived. With `wait`, at least one."""
        while (wait and not self._frames.messages) or self._poll.poll(0):
            self._frames.feed(self.socket.recv(RECEIVE_BYTES))
        messages = list(self._frames.messages)
        self._frames.messages.clear()
        return messages

    def expect(self, *kinds: type[Expected]) -> Expected:
        """Wait for the next message, where the protocol allows only one, of these kinds."""
        (message,) = self.receive(wait=True)
        assert isinstance(message, kinds)
        return message

    def wait_for_close(self) -> None:
        """Block until the other end closes. This reads nothing, so another thread may go on receiving."""
        poll = select.poll()
        poll.register(self.socket, 0)  # a hang-up is always reported
        poll.poll()
