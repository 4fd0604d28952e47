"""Starting loaders on this machine, and reaching the workers that they fork. ray/ does so on a cluster."""

import socket
from collections.abc import Sequence
from typing import Protocol

import attrs

from creche.engine.ipc import wire
from creche.engine.ipc.children import Channel, Child
from creche.engine.ipc.links import LOOPBACK
from creche.engine.machine.gpus import Gpu


class Loader(Protocol):
    @property
    def channel(self) -> Channel: ...

    @property
    def host(self) -> str:
        """The address at which other ranks reach its worker."""

    @property
    def gpu(self) -> Gpu | None: ...

    async def fork(self) -> Channel:
        """Returns the channel to a new worker."""

    async def wait(self) -> int | None:
        """Call once its channel has closed. Returns its exit code, or None if that cannot be learned."""

    async def aclose(self) -> None: ...


class Launcher(Protocol):
    async def launch(self, ranks: Sequence[int], loaders: dict[int, Loader], files: Sequence[str]) -> None:
        """Start a loader for each rank. Each enters `loaders` at once, to be closed if a later one fails.

        `files` are those of the weights, which its machine must have.
        """

    async def launch_beside(
        self, ranks: Sequence[int], loaders: dict[int, Loader], files: Sequence[str]
    ) -> None:
        """The same, but where each rank's last loader was started, which is left running."""


@attrs.frozen
class LocalLauncher:
    _command: Sequence[str]
    _gpus: Sequence[Gpu]  # by rank; empty on a CPU

    async def launch(self, ranks: Sequence[int], loaders: dict[int, Loader], files: Sequence[str]) -> None:
        for rank in ranks:
            loaders[rank] = _LocalLoader(
                await Child.spawn(self._command), self._gpus[rank] if self._gpus else None
            )

    launch_beside = launch


@attrs.frozen
class _LocalLoader:
    _child: Child
    gpu: Gpu | None
    host: str = LOOPBACK

    @property
    def channel(self) -> Channel:
        return self._child.channel

    async def fork(self) -> Channel:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            await self.channel.send(wire.FORK, attach=theirs)
            return Channel(ours.dup())

    async def wait(self) -> int | None:
        return await self._child.wait()

    async def aclose(self) -> None:
        await self._child.aclose()
