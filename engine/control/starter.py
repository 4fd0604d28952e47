"""Starting a request: through the door, into the register, and onto a task of its own."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import count

import attrs
import trio

from creche.engine.control.adapters import Adapters
from creche.engine.control.entrance import Entrance
from creche.engine.control.fingerprint import Fingerprints
from creche.engine.errors import (
    CrecheError,
    DeadlineError,
    EngineStoppedError,
    GenerationError,
    InvalidRequestError,
)
from creche.engine.events import Arrived, Observer
from creche.engine.options import Options
from creche.engine.requests.holdings import max_unread_tokens
from creche.engine.requests.life import Life
from creche.engine.requests.outbox import Outbox
from creche.engine.requests.register import Register
from creche.engine.requests.request import Choice, Request, Terms
from creche.engine.requests.window import Window
from creche.engine.scheduling.input import Input
from creche.engine.scheduling.replicas import Replicas
from creche.engine.text.tokenizer import Tokenizer
from creche.nursery import Brood, Supervisor, Turnstile

TakeIn = Callable[[Input], Awaitable[tuple[Choice, ...]]]
"""Takes a request through the door. It is `Intake.to_generate` or `to_pool`, with all but `blank` bound."""


@attrs.frozen(kw_only=True)
class Starter:
    _options: Options
    _supervisor: Supervisor
    _requests: Brood
    _register: Register
    _entrance: Entrance
    _adapters: Adapters
    _replicas: Replicas
    _tokenizer: Tokenizer
    _fingerprints: Fingerprints
    _emit: Observer
    _readers: Turnstile = attrs.field(factory=Turnstile, init=False)
    _serials: Iterator[int] = attrs.field(factory=lambda: count(1), init=False)
    _cache_groups: Iterator[int] = attrs.field(factory=lambda: count(1), init=False)

    @asynccontextmanager
    async def living(self, take_in: TakeIn, num_choices: int, terms: Terms) -> AsyncIterator[Life]:
        """Start a request. However the block is left, the request has ended by the time that it exits."""
        life = await self._start(take_in, num_choices, terms)
        try:
            yield life
        finally:
            life.cancel("cancelled", GenerationError("the stream was read after its block was left"))
            # Safe to shield: ending takes a few turns of the event loop, and never waits for the device.
            with trio.CancelScope(shield=True):
                await life.over.wait()

    async def _start(self, take_in: TakeIn, num_choices: int, terms: Terms) -> Life:
        arrival = trio.current_time()
        timeout = min(terms.timeout or math.inf, self._options.request_timeout or math.inf)
        if terms.priority and self._options.scheduling_policy == "fcfs":
            raise InvalidRequestError("priority must be 0 under --scheduling-policy fcfs", "priority")
        self.check_running()
        adapter = self._adapters.find(terms.adapter)
        with (
            self._register.at_door(terms.request_id, num_choices, terms.tenant),
            trio.move_on_after(timeout) as at_door,
        ):
            try:
                choices = await take_in(Input((), terms.cache_salt, adapter.digest if adapter else None))
            except CrecheError:
                self.check_running()  # closing the engine cuts the door's work short, and is the true cause
                raise
        if at_door.cancelled_caught:
            raise DeadlineError(f"the request did not finish within its {timeout:g} s")

        # No checkpoint from here on, so no other request can take the room that `at_door` has just released.
        self.check_running()
        request = Request(
            id=terms.request_id,
            serial=next(self._serials),
            arrival=arrival,
            priority=terms.priority,
            tenant=terms.tenant,
            adapter_name=terms.adapter,
            adapter=adapter,
            choices=choices,
            cache_group=self._cache_group(choices),
        )
        life = Life(
            request,
            deadline=arrival + timeout,
            window=Window(self._options, len(choices)),
            outbox=Outbox(max_unread_tokens(request), self._readers),
            replicas=self._replicas,
            tokenizer=self._tokenizer,
            emit=self._emit,
            fingerprint_of=self._fingerprints,
        )
        self._register.add(life)
        self._emit(Arrived(request.id, request.serial))
        self._requests.spawn(f"request {request.id}", partial(self._run, life))
        return life

    async def _run(self, life: Life) -> None:
        try:
            await life.run(self._entrance.enter)
        finally:
            self._register.remove(life)

    def check_running(self) -> None:
        if not self._requests.is_open:
            cause = self._supervisor.failure
            raise EngineStoppedError(
                f"the engine has failed: {cause}" if cause else "the engine is closed"
            ) from cause

    def _cache_group(self, choices: Sequence[Choice]) -> int | None:
        """Requests in one group share cached prefixes, and one in no group shares none.

        With the prefix cache on, all are in group 0. With it off, a request of several choices gets a group of
        its own, so that they still compute their prompt only once.
        """
        if choices[0].recipe.is_whole:
            return None
        if self._options.enable_prefix_caching:
            return 0
        return next(self._cache_groups) if len(choices) > 1 else None
