"""The engine's side of its worker processes, one for each rank. Together they are one device.

Each rank has two processes. The *loader* imports torch and packs the rank's weights, once. Each *worker* is a
fork of it that shares those pages and the KV's, so replacing a worker reads, packs and computes nothing. A
GPU's memory cannot be shared that way, so there the loader only imports, and each worker reads the weights.
"""

import logging
import secrets
import signal
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import Any

import attrs
import trio
from msgspec.structs import replace

from creche.engine.device.protocol import Answer, Command, Device, DeviceInfo, DeviceLostError
from creche.engine.ipc import wire
from creche.engine.ipc.children import EXIT_TIMEOUT_S, Channel, ClosedError, describe_exit, python_module
from creche.engine.processes.loaders import Loaders, for_each
from creche.engine.worker.messages import Begin, Join, ModelReport
from creche.nursery import first_error

log = logging.getLogger(__name__)

LOADER_COMMAND = python_module("processes.loader_main")
# When another rank fails, wait this long for answers that rank 0 has sent, so that the right step is blamed.
LAST_ANSWERS_S = 0.05


@attrs.frozen
class _Worker:
    info: DeviceInfo
    _channel: Channel

    async def send(self, command: Command) -> None:
        await self._channel.send(wire.encode(command))

    async def receive(self) -> Answer:
        answer: Answer = await self._channel.receive()
        return answer


@attrs.frozen
class _Fate:
    """How a worker ended."""

    description: str
    kept_kv: bool = False
    is_external: bool = False


class Workers:
    """Opens one set of workers after another for a replica. It must be closed, which ends the loaders."""

    def __init__(self, loaders: Loaders) -> None:
        self.loaders = loaders
        self._successors: Loaders | None = None
        self._ranks = loaders.ranks
        self._begin: Begin | None = None  # reused after a restart, since the planner's pools keep their sizes

    @property
    def num_blocks(self) -> int | None:
        """The size of the pool, once the first workers have agreed on it."""
        return self._begin.num_blocks if self._begin else None

    def hand_over(self, successors: Loaders) -> Loaders | None:
        """Use other loaders from the next `prepare` on. Returns any that were waiting for it, to be closed."""
        unused, self._successors = self._successors, successors
        return unused

    async def prepare(self) -> None:
        """Call this before each `open_device`. It starts the loaders that are missing."""
        while self._successors:
            retired, self.loaders, self._successors = self.loaders, self._successors, None
            await retired.aclose()
        await self.loaders.replenish(self.num_blocks)

    @asynccontextmanager
    async def open_device(self) -> AsyncIterator[Device]:
        """When one rank fails, all are killed: the others' KV is of no use without its part."""
        workers: dict[int, Channel] = {}
        lost: DeviceLostError | None = None
        try:
            for rank in self._ranks:
                workers[rank] = await self.loaders.by_rank[rank].fork()
            info = await self._introduce(workers)
            with first_error():
                async with trio.open_nursery() as nursery:
                    for rank in self._ranks[1:]:
                        nursery.start_soon(_watch, workers[rank], name=f"rank {rank}")
                    yield _Worker(info, workers[0])
                    nursery.cancel_scope.cancel()
        except DeviceLostError as error:
            lost = error
        finally:
            with trio.CancelScope(shield=True):
                fates = await for_each(self.loaders.by_rank, self._reap)
            for channel in workers.values():
                channel.close()
        if lost is None:
            return
        is_external = False
        if isinstance(lost, ClosedError):
            rank = next(rank for rank, channel in workers.items() if channel is lost.channel)
            lost, is_external = (
                DeviceLostError(f"{self.loaders.name('the worker', rank)} {fates[rank].description}"),
                fates[rank].is_external,
            )
        is_external |= bool(self.loaders.missing)
        lost.conclude(kept_kv=all(fate.kept_kv for fate in fates.values()), is_external=is_external)
        raise lost

    async def aclose(self) -> None:
        await self.loaders.aclose()
        if self._successors:
            await self._successors.aclose()

    async def _introduce(self, workers: dict[int, Channel]) -> DeviceInfo:
        """Bring the ranks together, and give all the smallest of their pools."""
        secret, meeting = secrets.token_hex(16), None

        async def join(rank: int) -> Any:
            message = Join(
                host=self.loaders.by_rank[rank].host,
                secret=secret,
                meeting=meeting,
                num_blocks=self.num_blocks,
                identity=self.loaders.identities.get(rank),
            )
            return await workers[rank].ask(message)

        async def report(rank: int) -> ModelReport:
            # In a group, rank 0 has already been sent its `Join`, to learn the meeting place.
            answer: ModelReport = await (workers[0].receive() if meeting and rank == 0 else join(rank))
            self.loaders.note(rank, answer)
            return answer

        if len(workers) > 1:
            meeting = await join(0)
        reports = (await for_each(workers, report)).values()
        begin = self._begin or self._agree_on_pool(reports)
        infos: dict[int, DeviceInfo] = await for_each(workers, lambda rank: workers[rank].ask(begin))
        chips = [
            gpu.name if (gpu := self.loaders.by_rank[rank].gpu) else infos[rank].backend for rank in self._ranks
        ]
        pids = tuple(infos[rank].pids[0] for rank in self._ranks)
        arithmetic = chips[0] if len(set(chips)) == 1 else " and ".join(chips)
        replica, weights = self.loaders.replica, self.loaders.edition.digest
        return replace(infos[0], pids=pids, replica=replica, arithmetic=arithmetic, weights=weights)

    def _agree_on_pool(self, reports: Collection[ModelReport]) -> Begin:
        num_blocks = min(report.num_blocks for report in reports)
        if any(report.num_blocks > num_blocks for report in reports):
            log.info("The pool has %s blocks, which is what the fullest rank has room for", f"{num_blocks:,}")
        self._begin = Begin(num_blocks, min(report.num_host_blocks for report in reports))
        return self._begin

    async def _reap(self, rank: int) -> _Fate:
        """Have the worker killed, and say how it ended. A loader that does not answer is ended too."""
        loader = self.loaders.by_rank[rank]
        with trio.move_on_after(EXIT_TIMEOUT_S), suppress(DeviceLostError):
            await loader.channel.send(wire.REAP)
            reaped: wire.Reaped = await loader.channel.receive()
            code = reaped.exit_code
            # Any other signal may have come from a bad access, after who knows what writes.
            was_killed = -code in (signal.SIGKILL, signal.SIGTERM)
            return _Fate(
                describe_exit(code),
                kept_kv=loader.gpu is None and (code >= 0 or was_killed),
                is_external=was_killed,
            )
        await self.loaders.drop([rank])
        return _Fate("was lost with the process that loaded the model")


async def _watch(channel: Channel) -> None:
    """Ranks after the first speak only when they fail."""
    try:
        await channel.receive()
    except DeviceLostError:
        await trio.sleep(LAST_ANSWERS_S)
        raise
