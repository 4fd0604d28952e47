"""The loader process: loads the model once, then forks a worker whenever the engine asks for one.

It starts no threads, since only the forking thread survives a fork. It exits when the engine's socket
closes, and takes its worker with it.
"""

import ctypes
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from creche.engine.device import wire
from creche.engine.device.loading import LoadedModel, load_model
from creche.engine.device.runner import Runner
from creche.engine.device.worker import serve
from creche.engine.errors import StartupError

PR_SET_PDEATHSIG = 1


def main(make_runner: Callable[[LoadedModel], Runner] = Runner) -> None:
    engine = wire.BlockingChannel(int(sys.argv[-1]))
    with suppress(EOFError, ConnectionError):
        (load,) = engine.receive(wait=True)
        assert isinstance(load, wire.Load)
        try:
            # Looking at the socket between tensors ends a long load as soon as the engine has gone.
            model = load_model(load, between_tensors=lambda: engine.receive(wait=False))
        except StartupError as error:
            engine.send(wire.Refused(str(error)))
            return
        gc.freeze()  # or a worker's collections would copy every page of torch's objects
        engine.send(wire.Loaded(model.num_blocks, model.summary, model.warning))
        while _run_one_worker(engine, lambda: make_runner(model)):
            pass


def _run_one_worker(engine: wire.BlockingChannel, make_runner: Callable[[], Runner]) -> bool:
    order, fds, _, _ = socket.recv_fds(engine.socket, 1, 1)
    if order != wire.FORK:
        return False
    loader_pid = os.getpid()
    pid = os.fork()
    if pid == 0:
        engine.socket.close()
        _be_worker(fds[0], loader_pid, make_runner)
    os.close(fds[0])
    try:
        order = engine.socket.recv(1)
    finally:
        os.kill(pid, signal.SIGKILL)  # it has not been waited for, so the pid is still its own
        _, status = os.waitpid(pid, 0)
    engine.send(wire.Reaped(os.waitstatus_to_exitcode(status)))
    return order == wire.REAP


def _be_worker(fd: int, loader_pid: int, make_runner: Callable[[], Runner]) -> NoReturn:
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == loader_pid:
            serve(wire.BlockingChannel(fd), make_runner)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
