"""The loader process: loads the model once, then forks a worker whenever the engine asks for one.

On a CPU it also holds the KV, in memory that its workers share with it, so that the KV outlives each of them.
It keeps no threads, since only the forking thread survives a fork. It exits when the engine's socket
closes, and takes its worker with it. On a Ray node it is given a listening socket, which the engine dials.
"""

import ctypes
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import attrs
from msgspec.structs import replace

from creche.engine.errors import StartupError
from creche.engine.ipc import links, wire
from creche.engine.models.checkpoints.identity import files_of, unchanged
from creche.engine.worker.audition import audit
from creche.engine.worker.loop import serve
from creche.engine.worker.messages import Assignment, Audition, Begin, Join, ModelReport
from creche.engine.worker.model import LoadedModel, load_model
from creche.engine.worker.ranks.group import Group
from creche.engine.worker.runner import Runner
from creche.engine.worker.store import shared_with_forks

PR_SET_PDEATHSIG = 1
DIAL_TIMEOUT_S = 600.0
OOM_SCORE = Path("/proc/self/oom_score_adj")

MakeRunner = Callable[[LoadedModel], Runner]
# These two are called in a worker, after the fork.
Fetch = Callable[[Assignment, Group | None], LoadedModel]  # gives the loader's model, or on a GPU loads one
Start = Callable[[wire.BlockingChannel], Runner]  # is given the worker's end of its socket


def main(make_runner: MakeRunner = Runner) -> None:
    fd, admit = int(sys.argv[-1]), None
    with suppress(EOFError, ConnectionError, TimeoutError):
        if secret := os.environ.pop(links.SECRET_VARIABLE, None):
            _die_with_parent()
            admit = partial(links.admit, socket.socket(fileno=fd), secret, DIAL_TIMEOUT_S)
            fd = admit().detach()
        engine = wire.BlockingChannel(fd)
        start = partial(_start, *_take_assignment(engine), make_runner)
        gc.freeze()  # or a worker's collections would copy every page of torch's objects
        while _run_one_worker(engine, admit, start):
            pass


def _take_assignment(engine: wire.BlockingChannel) -> tuple[Assignment, Fetch]:
    first = engine.expect(Assignment, Audition)
    if isinstance(first, Assignment):
        return first, _prepare(engine, first)
    assert isinstance(first, Audition)
    with _first_to_be_killed():
        with _refusing(engine):
            engine.send(ModelReport(identity=audit(first, partial(engine.receive, wait=False))))
        assignment = engine.expect(Assignment)
        return assignment, _prepare(engine, assignment)


@contextmanager
def _first_to_be_killed() -> Iterator[None]:
    """If memory runs out while a standby loads, Linux should end it, and not the worker that is serving."""
    usual = None
    with suppress(OSError):
        usual = OOM_SCORE.read_text()
        OOM_SCORE.write_text("1000")
    yield
    if usual:
        with suppress(OSError):
            OOM_SCORE.write_text(usual)


@contextmanager
def _refusing(engine: wire.BlockingChannel) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        engine.send(wire.Refused(str(error)))
        sys.exit()


def _prepare(engine: wire.BlockingChannel, assignment: Assignment) -> Fetch:
    """Do the loading that all workers can share, and return the function with which each gets its model."""
    if assignment.gpu:
        from creche.engine.worker.gpu.model import load_onto_gpu  # imports Triton

        engine.send(ModelReport())
        return lambda assignment, group: _identified(partial(load_onto_gpu, group=group), assignment)
    # Looking at the socket between tensors ends a long load as soon as the engine has gone.
    read = partial(load_model, between_tensors=lambda: engine.receive(wait=False))
    model = _load(engine, lambda: _identified(read, assignment))
    # The pool may be agreed smaller than this, and its other blocks are then never touched.
    store = model.make_store(shared_with_forks, shared_with_forks)
    return lambda assignment, group: attrs.evolve(model, summary="", warning=None, store=store).in_group(group)


def _identified(read: Callable[[Assignment], LoadedModel], assignment: Assignment) -> LoadedModel:
    """Read the model and note its files' identity. Raises if they differ from those of an earlier load."""
    with unchanged(files_of(assignment.config, assignment.files), assignment.identity) as identity:
        return attrs.evolve(read(assignment), identity=identity)


def _load(engine: wire.BlockingChannel, read: Callable[[], LoadedModel]) -> LoadedModel:
    with _refusing(engine):
        model = read()
    engine.send(
        ModelReport(
            num_blocks=model.num_blocks,
            num_host_blocks=model.num_host_blocks,
            summary=model.summary,
            warning=model.warning,
            identity=model.identity,
        )
    )
    return model


def _start(
    assignment: Assignment, fetch: Fetch, make_runner: MakeRunner, engine: wire.BlockingChannel
) -> Runner:
    join = engine.expect(Join)
    group = Group(assignment, join, engine.send) if assignment.options.tensor_parallel_size > 1 else None
    assignment = replace(assignment, num_blocks=join.num_blocks, identity=join.identity)
    model = _load(engine, lambda: fetch(assignment, group))
    begin = engine.expect(Begin)
    return make_runner(attrs.evolve(model, num_blocks=begin.num_blocks, num_host_blocks=begin.num_host_blocks))


def _run_one_worker(
    engine: wire.BlockingChannel, admit: Callable[[], socket.socket] | None, start: Start
) -> bool:
    """Fork a worker on `FORK`, and kill it on `REAP`. Returns False once the engine has gone."""
    command, fds, _, _ = socket.recv_fds(engine.socket, bufsize=1, maxfds=1)
    if command == wire.REAP:  # the engine gave up on the device before it asked this rank to fork
        engine.send(wire.Reaped(exit_code=0))
    if command != wire.FORK:
        return command == wire.REAP
    fd, loader_pid = admit().detach() if admit else fds[0], os.getpid()
    pid = os.fork()
    if pid == 0:
        engine.socket.close()
        _be_worker(fd, loader_pid, start)
    os.close(fd)
    try:
        command = engine.socket.recv(1)
    finally:
        os.kill(pid, signal.SIGKILL)  # it has not been waited for, so the pid is still its own
        _, status = os.waitpid(pid, 0)
    engine.send(wire.Reaped(os.waitstatus_to_exitcode(status)))
    return command == wire.REAP


def _be_worker(fd: int, loader_pid: int, start: Start) -> NoReturn:
    try:
        _die_with_parent()
        if os.getppid() == loader_pid:  # otherwise the loader died before that took effect
            engine = wire.BlockingChannel(fd)
            serve(engine, lambda: start(engine))
    finally:
        os._exit(1)


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
