"""Where a request that has passed the door waits, while the engine is paused or its weights are replaced."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

import trio

from creche.engine.errors import InvalidRequestError
from creche.engine.requests.life import Life
from creche.engine.requests.register import Register
from creche.engine.scheduling.replicas import Replicas
from creche.engine.tuning import WeightsId
from creche.nursery import Gate, open_plain_nursery

MAX_STALL_S = 10
PauseMode = Literal["abort", "wait", "keep"]


class Entrance:
    def __init__(self, weights: WeightsId, register: Register, replicas: Replicas) -> None:
        self.weights = weights
        self.is_paused = False
        self.is_clearing = False  # see `cleared`
        self._register = register
        self._loops = [replica.loop for replica in replicas.all]
        self._gate = Gate()
        self._pausing: dict[trio.CancelScope, None] = {}  # the calls to `pause` that are still waiting

    @property
    def holdup(self) -> str | None:
        """What new requests wait for."""
        return "resume" if self.is_paused else "weights" if self.is_clearing else None

    async def enter(self) -> WeightsId:
        """Returns the weights that the request will have to its end."""
        await self._gate.wait()
        return self.weights

    async def pause(self, mode: PauseMode) -> None:
        if mode not in ("abort", "wait", "keep"):
            raise InvalidRequestError("mode must be abort, wait or keep", "mode")
        self._set_pause(paused=True, frozen=mode == "keep")
        if mode == "abort":
            self._register.abort(None)
        with trio.CancelScope() as scope:
            self._pausing[scope] = None
            try:
                if mode != "keep":
                    await self._wait_for_begun()
                await trio.lowlevel.checkpoint()
                for loop in self._loops:
                    await loop.idle.wait()
            finally:
                del self._pausing[scope]

    def resume(self) -> None:
        self._set_pause(paused=False, frozen=False)

    @asynccontextmanager
    async def cleared(self) -> AsyncIterator[None]:
        """Hold new requests, and enter the block once all that have begun have ended."""
        self._set(is_paused=self.is_paused, is_clearing=True)
        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._refuse_to_wait_in_vain)
                await self._wait_for_begun()
                nursery.cancel_scope.cancel()
            yield
        finally:
            self._set(is_paused=self.is_paused, is_clearing=False)

    async def _refuse_to_wait_in_vain(self) -> None:
        """Raises if a request that has begun is kept from ending, since every new one waits for it."""
        stalled_s: dict[Life, int] = {}
        while True:
            begun = [life for life in self._register.lives if life.begun]
            if begun and self._loops[0].planner.frozen:
                raise InvalidRequestError(
                    "the pause keeps answers that need the old weights: resume, or pause with wait or abort"
                )
            stalled_s = {life: stalled_s.get(life, -1) + 1 for life in begun if life.outbox.full}
            if life := next((life for life, seconds in stalled_s.items() if seconds >= MAX_STALL_S), None):
                raise InvalidRequestError(
                    f"the request {life.request.id!r} needs the old weights, and has not been read for "
                    f"{MAX_STALL_S} s: read it or abort it, and update again"
                )
            await trio.sleep(1)

    async def _wait_for_begun(self) -> None:
        for life in [life for life in self._register.lives if life.begun]:
            await life.over.wait()

    def _set(self, *, is_paused: bool, is_clearing: bool) -> None:
        self.is_paused, self.is_clearing = is_paused, is_clearing
        self._gate.set(is_open=not (is_paused or is_clearing))

    def _set_pause(self, *, paused: bool, frozen: bool) -> None:
        self._set(is_paused=paused, is_clearing=self.is_clearing)
        for loop in self._loops:
            loop.freeze(frozen)
        for scope in self._pausing:
            scope.cancel()
