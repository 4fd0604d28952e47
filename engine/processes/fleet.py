"""Choosing where each replica's workers run."""

import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial

import attrs

from creche.engine.control.updates import StageWeights
from creche.engine.machine.gpus import choose_gpus, wants_gpu
from creche.engine.machine.sizing import size_up
from creche.engine.models.checkpoints.succession import Incumbent
from creche.engine.models.native.sharding import shards_of
from creche.engine.processes.hosts import Hosts
from creche.engine.processes.launchers import Launcher, LocalLauncher
from creche.engine.processes.loaders import Edition, Loaders
from creche.engine.processes.ray.launcher import RayLauncher
from creche.engine.processes.staging import Stager
from creche.engine.processes.threads import in_thread
from creche.engine.processes.workers import Workers
from creche.engine.worker.messages import Assignment

log = logging.getLogger(__name__)


@attrs.frozen
class Fleet:
    """Each replica's workers, and the way to give them all new weights."""

    _replicas: Sequence[Workers]
    stage_weights: StageWeights

    def __iter__(self) -> Iterator[Workers]:
        return iter(self._replicas)


@asynccontextmanager
async def open_fleet(assignment: Assignment, command: tuple[str, ...]) -> AsyncIterator[Fleet]:
    """Errors that can be found before any worker starts are raised here."""
    options = assignment.options
    shards_of(assignment.config, options.tensor_parallel_size)  # called only for its errors
    incumbent = await in_thread(Incumbent.read, assignment.config, assignment.files)
    async with AsyncExitStack() as stack:
        launchers = await (
            _on_ray(assignment, command, stack) if options.uses_ray else _here(assignment, command)
        )
        edition, hosts = Edition(assignment), Hosts(len(launchers))
        replicas = [
            await stack.enter_async_context(aclosing(Workers(Loaders(edition, launcher, hosts, n))))
            for n, launcher in enumerate(launchers)
        ]
        yield Fleet(replicas, Stager(assignment, incumbent, replicas).stage)


async def _here(assignment: Assignment, command: tuple[str, ...]) -> Sequence[Launcher]:
    config, options = assignment.config, assignment.options
    gpus, size = await in_thread(choose_gpus, config, options), options.tensor_parallel_size
    _give_notices(assignment, on_gpu=bool(gpus))
    await in_thread(partial(size_up, config, options, gpu=gpus[0] if gpus else None))
    return [LocalLauncher(command, gpus[first : first + size]) for first in range(0, options.num_workers, size)]


async def _on_ray(
    assignment: Assignment, command: tuple[str, ...], stack: AsyncExitStack
) -> Sequence[Launcher]:
    on_gpu = wants_gpu(assignment.config, assignment.options)
    first = await stack.enter_async_context(aclosing(RayLauncher(assignment, command, on_gpu)))
    _give_notices(assignment, on_gpu := await first.connect())
    return [first] + [
        await stack.enter_async_context(aclosing(RayLauncher(assignment, command, on_gpu, first)))
        for _ in range(1, assignment.options.data_parallel_size)
    ]


def _give_notices(assignment: Assignment, on_gpu: bool) -> None:
    for notice in assignment.options.notices(on_gpu):
        log.info("%s", notice)
