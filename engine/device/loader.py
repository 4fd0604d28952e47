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
from functools import partial
from typing import NoReturn

from creche.engine.device import wire
from creche.engine.device.loading import LoadedModel, load_model
from creche.engine.device.runner import Runner
from creche.engine.device.worker import serve
from creche.engine.errors import StartupError

PR_SET_PDEATHSIG = 1

MakeRunner = Callable[[LoadedModel], Runner]
Start = Callable[[wire.BlockingChannel], Runner]  # in a worker, given its end of the socket


def main(make_runner: MakeRunner = Runner) -> None:
    engine = wire.BlockingChannel(int(sys.argv[-1]))
    with suppress(EOFError, ConnectionError):
        (load,) = engine.receive(wait=True)
        assert isinstance(load, wire.Load)
        if load.gpu:
            from creche.engine.device.gpu_loading import load_onto_gpu  # imports Triton, once for all workers

            engine.send(wire.Loaded(0, "", None))
            start = partial(_start_on_gpu, load_onto_gpu, make_runner)
        else:
            # Looking at the socket between tensors ends a long load as soon as the engine has gone.
            model = _load(engine, lambda: load_model(load, between_tensors=lambda: engine.receive(wait=False)))
            start = partial(_start_on_cpu, model, make_runner)
        gc.freeze()  # or a worker's collections would copy every page of torch's objects
        while _run_one_worker(engine, start):
            pass


def _load(engine: wire.BlockingChannel, read: Callable[[], LoadedModel]) -> LoadedModel:
    try:
        model = read()
    except StartupError as error:
        engine.send(wire.Refused(str(error)))
        sys.exit()
    engine.send(wire.Loaded(model.num_blocks, model.summary, model.warning))
    return model


def _start_on_cpu(model: LoadedModel, make_runner: MakeRunner, engine: wire.BlockingChannel) -> Runner:
    return make_runner(model)


def _start_on_gpu(
    read: Callable[[wire.Load], LoadedModel], make_runner: MakeRunner, engine: wire.BlockingChannel
) -> Runner:
    (load,) = engine.receive(wait=True)
    assert isinstance(load, wire.Load)
    return make_runner(_load(engine, lambda: read(load)))


def _run_one_worker(engine: wire.BlockingChannel, start: Start) -> bool:
    order, fds, _, _ = socket.recv_fds(engine.socket, 1, 1)
    if order != wire.FORK:
        return False
    loader_pid = os.getpid()
    pid = os.fork()
    if pid == 0:
        engine.socket.close()
        _be_worker(fds[0], loader_pid, start)
    os.close(fds[0])
    try:
        order = engine.socket.recv(1)
    finally:
        os.kill(pid, signal.SIGKILL)  # it has not been waited for, so the pid is still its own
        _, status = os.waitpid(pid, 0)
    engine.send(wire.Reaped(os.waitstatus_to_exitcode(status)))
    return order == wire.REAP


def _be_worker(fd: int, loader_pid: int, start: Start) -> NoReturn:
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == loader_pid:
            engine = wire.BlockingChannel(fd)
            serve(engine, lambda: start(engine))
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
