"""The process that tries each new grammar in a fork of itself.

A long chain of `$ref`s overflows llguidance's stack, and a short regular expression can take minutes. A fork
that crashes costs nothing, and one that is slow ends when the engine closes its socket.
"""

import os
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress

import psutil
from llguidance import LLTokenizer

from creche.engine.device import wire
from creche.engine.grammars.compiler import Source, Vocabulary, check

STACK_BYTES = 4 << 20  # far less than the worker compiles with, so that what fits here fits there
MEMORY_BYTES = 1 << 30
BACKSTOP_S = 60


def main() -> None:
    engine = wire.BlockingChannel(int(sys.argv[-1]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # forks need no waiting for
    with suppress(EOFError, ConnectionError):
        vocabulary = engine.expect(Vocabulary)
        try:
            tokens = vocabulary.load()
        except (OSError, ValueError) as error:
            engine.send(wire.Refused(f"needs a tokenizer.json that llguidance can read: {error}"[:300]))
            return
        engine.send(vocabulary)
        while fds := socket.recv_fds(engine.socket, 1, 1)[1]:
            if os.fork() == 0:
                try:
                    engine.socket.close()
                    _try_one(wire.BlockingChannel(fds[0]), tokens)
                finally:
                    os._exit(0)
            os.close(fds[0])


def _try_one(engine: wire.BlockingChannel, tokens: LLTokenizer) -> None:
    signal.alarm(BACKSTOP_S)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash here is an answer, and may quote the grammar
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_BYTES,) * 2)
    source = engine.expect(Source)

    def answer() -> None:
        try:
            engine.send(check(source, tokens))
        finally:
            os._exit(0)

    threading.stack_size(STACK_BYTES)
    threading.Thread(target=answer).start()
    engine.receive(wait=True)  # raises when the engine gives up


if __name__ == "__main__":
    main()
