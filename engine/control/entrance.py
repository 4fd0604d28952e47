"""Where a request that has passed the door waits, while the engine is paused or its weights are replaced."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal, get_args

import trio

from creche.engine.errors import InvalidRequestError
from creche.engine.requests.life import Life
from creche.engine.requests.register import Register
from creche.engine.scheduling.replicas import Replicas
from creche.engine.tuning import WeightsId
from creche.nursery import Gate, open_plain_nursery

MAX_STALL_S = 10  # how long an update of the weights waits for a request whose reader has stopped
PauseMode = Literal["abort", "wait", "keep"]


class Entrance:
    def __init__(self, weights: WeightsId, register: Register, replicas: Replicas) -> None:
        self.weights = weights
        self.is_paused = False
        self._is_clearing = False  # an update of the weights is holding new requests; see `cleared`
        self._register = register
        self._loops = [replica.loop for replica in replicas.all]
        self._gate = Gate()
        self._pausing: dict[trio.CancelScope, None] = {}  # the calls to `pause` that are still waiting

    @property
    def holdup(self) -> str | None:
        """What new requests are waiting for, in the words of `waiting_for`, or None if they may enter."""
        return "resume" if self.is_paused else "weights" if self._is_clearing else None

    async def enter(self) -> WeightsId:
        """Wait until the request may begin. Returns the weights, which it then keeps to its end."""
        await self._gate.wait()
        return self.weights

    async def pause(self, mode: PauseMode) -> None:
        if mode not in get_args(PauseMode):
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
        self._is_clearing = True
        self._set_gate()
        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._refuse_to_wait_in_vain)
                await self._wait_for_begun()
                nursery.cancel_scope.cancel()
            yield
        finally:
            self._is_clearing = False
            self._set_gate()

    async def _refuse_to_wait_in_vain(self) -> None:
        """Raises if a request that has begun cannot end, since all new ones would wait for it for ever."""
        stalled_s: dict[Life, int] = {}
        while True:
            begun = self._begun()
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
        for life in self._begun():
            await life.over.wait()

    def _begun(self) -> list[Life]:
        return [life for life in self._register.lives if life.begun]

    def _set_gate(self) -> None:
        self._gate.set(is_open=self.holdup is None)

    def _set_pause(self, *, paused: bool, frozen: bool) -> None:
        """`frozen` also stops the requests that have begun. Any earlier call to `pause` stops waiting."""
        self.is_paused = paused
        self._set_gate()
        for loop in self._loops:
            loop.freeze(frozen)
        for scope in self._pausing:
            scope.cancel()
