"""Starting loaders on a Ray cluster.

Ray's client blocks, starts threads and takes over signals, so it runs in a child process: placer.py. Once a
loader is up, the engine speaks to it and its workers over TCP, with the same messages as to local ones.
"""

import importlib.util
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import attrs
import trio
from msgspec.structs import replace

from creche.engine.device.protocol import Message
from creche.engine.errors import StartupError
from creche.engine.ipc import links, wire
from creche.engine.ipc.children import EXIT_TIMEOUT_S, Channel, Child, ClosedError, python_module
from creche.engine.machine.gpus import Gpu
from creche.engine.processes.launchers import Loader
from creche.engine.processes.ray.messages import Connect, Connected, Hire, Inquire, Place, Placed, Seat
from creche.engine.worker.messages import Assignment

SLACK_S = 15.0  # for the placer to start, and to report at its own deadline with a better message


class RayLauncher:
    """A launcher on Ray. It must be closed, which removes the actors, and any cluster started for them."""

    def __init__(
        self,
        assignment: Assignment,
        command: Sequence[str],
        on_gpu: bool | None,
        first: "RayLauncher | None" = None,
    ) -> None:
        """If `on_gpu` is None, ranks take GPUs if the cluster has any.

        Each replica has a launcher, so that its wait for a node holds up no other. All join `first`'s cluster.
        """
        if importlib.util.find_spec("ray") is None:
            raise StartupError("Ray is not installed: pip install 'creche[ray]', or leave out the flag for Ray")
        options = assignment.options
        self._connect = Connect(
            size=options.tensor_parallel_size,
            on_gpu=on_gpu,
            arguments=tuple(command[1:]),
            secret=secrets.token_hex(16),
            timeout_s=options.placement_timeout,
            num_workers=options.num_workers,
        )
        self._first = first
        self.address: str | None = None
        self._placer: Child | None = None
        self._actors: dict[int, Seat] = {}  # by rank

    async def connect(self) -> bool:
        """Returns whether the ranks will run on GPUs."""
        await self.aclose()
        self._placer = await Child.spawn(python_module("processes.ray.placer"))
        try:
            connected: Connected = await self._ask(
                replace(self._connect, address=self._first and self._first.address)
            )
        except StartupError:
            await self.aclose()  # a placer that has not connected could place nothing
            raise
        self._connect = replace(self._connect, on_gpu=connected.on_gpu)
        self.address = connected.address
        return connected.on_gpu

    async def launch(self, ranks: Sequence[int], loaders: dict[int, Loader], files: Sequence[str]) -> None:
        if not ranks:
            return
        if self._placer is None or not self._placer.is_alive:
            await self.connect()
        placed: Placed = await self._ask(Place(tuple(ranks)))
        self._actors.update(zip(ranks, placed.seats, strict=True))
        await self.launch_beside(ranks, loaders, files)

    async def launch_beside(
        self, ranks: Sequence[int], loaders: dict[int, Loader], files: Sequence[str]
    ) -> None:
        for rank in ranks:
            loaders[rank] = await _hire(self._actors[rank], self._connect.secret, files)

    async def aclose(self, grace_s: float = EXIT_TIMEOUT_S) -> None:
        placer, self._placer = self._placer, None
        if placer is not None:
            await placer.aclose(grace_s)

    async def _ask(self, message: Message) -> Any:
        assert self._placer is not None
        timeout_s = self._connect.timeout_s
        try:
            with trio.fail_after(timeout_s + SLACK_S):
                return await self._placer.channel.ask(message)
        except (trio.TooSlowError, ClosedError) as error:
            await self.aclose(grace_s=0)
            what = "exited" if isinstance(error, ClosedError) else f"did not answer within {timeout_s:g} s"
            raise StartupError(f"Ray {what}: check RAY_ADDRESS, and that the cluster is up") from error
        except trio.Cancelled:
            await self.aclose()  # or its answer would be taken for the next question's
            raise


@attrs.frozen
class _RemoteLoader:
    channel: Channel
    _leash: Channel
    _seat: Seat
    _secret: str

    @property
    def host(self) -> str:
        return self._seat.host

    @property
    def gpu(self) -> Gpu | None:
        return self._seat.gpu

    async def fork(self) -> Channel:
        await self.channel.send(wire.FORK)
        return await _dial(self._seat, self._secret)

    async def wait(self) -> int | None:
        with suppress(ClosedError):
            reaped: wire.Reaped = await self._leash.ask(Inquire())
            return reaped.exit_code
        return None

    async def aclose(self) -> None:
        self.channel.close()
        self._leash.close()


async def _hire(actor: Seat, secret: str, files: Sequence[str]) -> _RemoteLoader:
    leash = await _dial(actor, secret)
    with ExitStack() as on_failure:
        on_failure.callback(leash.close)
        try:
            seat: Seat = await leash.ask(Hire(tuple(files)))
        except ClosedError as error:
            raise StartupError(f"node {actor.host} could not start a loader: see Ray's log there") from error
        loader = _RemoteLoader(await _dial(seat, secret), leash, seat, secret)
        on_failure.pop_all()
    return loader


async def _dial(seat: Seat, secret: str) -> Channel:
    try:
        return Channel(
            await trio.to_thread.run_sync(
                partial(links.dial, seat.host, seat.port, secret), abandon_on_cancel=True
            )
        )
    except OSError as error:
        raise StartupError(f"cannot reach the rank at {seat.host}, port {seat.port}: {error}") from error
