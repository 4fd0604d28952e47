"""The engine's side of one replica's loaders: one for each rank, all with the same weights."""

import logging
import signal
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import attrs
import trio
from msgspec.structs import replace

from creche.engine.device.protocol import DeviceLostError, Message
from creche.engine.errors import StartupError
from creche.engine.ipc.children import describe_exit
from creche.engine.models.checkpoints.identity import Identity
from creche.engine.processes.hosts import Hosts
from creche.engine.processes.launchers import Launcher, Loader
from creche.engine.worker.messages import Assignment, Audition, ModelReport
from creche.nursery import first_error

log = logging.getLogger(__name__)

LAST_WORDS_S = 5.0  # for a loader that has closed its socket to exit
HINTS = {  # by exit code
    1: "; its error is in the server's log",
    -signal.SIGKILL: "; unless someone killed it, the machine ran out of memory",
    -signal.SIGBUS: "; a file may have been cut short meanwhile",
}

T = TypeVar("T")


@attrs.define
class Edition:
    """One set of weights, which every rank of every replica must have."""

    assignment: Assignment
    digest: str = ""  # known once a rank has read them


class Loaders:
    """It must be closed, which ends them."""

    def __init__(self, edition: Edition, launcher: Launcher, hosts: Hosts, replica: int) -> None:
        self.edition, self.replica = edition, replica
        self.ranks = range(edition.assignment.options.tensor_parallel_size)
        self.by_rank: dict[int, Loader] = {}
        self.identities: dict[int, Identity] = {}  # by rank, since a file's stamp differs between machines
        self._launcher, self._hosts = launcher, hosts

    @property
    def missing(self) -> list[int]:
        return [rank for rank in self.ranks if rank not in self.by_rank]

    def successors(self, edition: Edition) -> "Loaders":
        """The same replica's loaders for other weights. None has started."""
        return Loaders(edition, self._launcher, self._hosts, self.replica)

    async def replenish(self, num_blocks: int | None) -> None:
        """Start those that are missing, and have them load."""
        missing = self.missing
        try:
            await self._launcher.launch(missing, self.by_rank, self.edition.assignment.files)
            await self._hosts.place(self.replica, [loader.host for loader in self.by_rank.values()])
            await self.load(missing, num_blocks)
        except BaseException:
            await self.drop(missing)
            raise

    async def audition(self, tokenizer_json: bytes | None) -> None:
        """Start them all as standbys, beside those that serve, and have them check their weights."""
        await self._launcher.launch_beside(self.ranks, self.by_rank, self.edition.assignment.files)
        await for_each(
            self.ranks, lambda rank: self._ask(rank, Audition(self._assignment(rank), tokenizer_json))
        )

    async def load(self, ranks: Iterable[int], num_blocks: int | None) -> None:
        await for_each(ranks, lambda rank: self._ask(rank, self._assignment(rank, num_blocks)))

    def note(self, rank: int, report: ModelReport) -> None:
        place = self._place(rank)
        if identity := report.identity:
            digest = identity.digest(self.edition.assignment.config)
            if self.edition.digest not in ("", digest):
                raise StartupError(
                    f"{place or 'the loader'} has other weights than were first read: "
                    "give every node the same files, and leave them unchanged"
                )
            self.identities[rank], self.edition.digest = identity, digest
        if report.summary:
            log.info("%s%s", place and f"{place.capitalize()}: ", report.summary)
        if report.warning and rank == self.replica == 0:
            log.warning("%s", report.warning)

    def name(self, process: str, rank: int) -> str:
        place = self._place(rank)
        return f"{process} of {place}" if place else process

    async def drop(self, ranks: Iterable[int]) -> None:
        """It goes to its end even if it is cancelled."""
        for rank in ranks:
            if loader := self.by_rank.pop(rank, None):
                await loader.aclose()

    async def aclose(self) -> None:
        await self.drop(self.ranks)

    def _assignment(self, rank: int, num_blocks: int | None = None) -> Assignment:
        common, loader = self.edition.assignment, self.by_rank[rank]
        return replace(
            common,
            options=attrs.evolve(common.options, use_tqdm_on_load=False) if self.replica else common.options,
            num_blocks=num_blocks,
            vocabulary=None if rank else common.vocabulary,
            gpu=loader.gpu,
            rank=rank,
            num_neighbours=self._hosts.num_ranks_on(loader.host),
            identity=self.identities.get(rank),
        )

    async def _ask(self, rank: int, message: Message) -> None:
        loader = self.by_rank[rank]
        try:
            self.note(rank, await loader.channel.ask(message))
        except DeviceLostError as error:
            raise StartupError(f"{self.name('the loader', rank)} {await _cause_of_death(loader)}") from error

    def _place(self, rank: int) -> str:
        is_one_of_several = self.edition.assignment.options.data_parallel_size > 1
        return ", ".join(
            [f"replica {self.replica}"] * is_one_of_several + [f"rank {rank}"] * (len(self.ranks) > 1)
        )


async def _cause_of_death(loader: Loader) -> str:
    with trio.move_on_after(LAST_WORDS_S):
        if (code := await loader.wait()) is not None:
            return f"{describe_exit(code)} as it read the weights{HINTS.get(code, '')}"
    return "was lost as it read the weights, perhaps with its machine"


async def for_each(ranks: Iterable[int], call: Callable[[int], Awaitable[T]]) -> dict[int, T]:
    """Call for all ranks at once. In turn, a call could hang on a rank that waits for one that has failed."""
    results: dict[int, T] = {}

    async def run(rank: int) -> None:
        results[rank] = await call(rank)

    with first_error():
        async with trio.open_nursery() as nursery:
            for rank in ranks:
                nursery.start_soon(run, rank, name=f"rank {rank}")
    return results
