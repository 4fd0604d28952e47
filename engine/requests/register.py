"""The register of requests: which are in the engine, how many may be, and which are refused."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import trio

from creche.engine.errors import AbortedError, InvalidRequestError
from creche.engine.requests.life import Life
from creche.engine.requests.room import Room, over_share
from creche.engine.requests.tenant import Tenant

MAX_POISONS = 1024
MAX_PLACES = 2048  # that one request holds in the queue


class Register:
    def __init__(self, limit: int, num_slots: int) -> None:
        self._limit = limit
        self._num_slots = num_slots
        self._room = Room(limit)
        self._at_door: dict[trio.CancelScope, str] = {}
        self._poisons: dict[bytes, None] = {}  # the fingerprint keys of blamed requests, oldest first
        self.lives: dict[Life, int] = {}  # in order of arrival, each with the room that it holds

    @contextmanager
    def at_door(self, request_id: str, num_choices: int, tenant: Tenant) -> Iterator[None]:
        """Holds room for a request while it is tokenized, and lets it be aborted meanwhile."""
        num_choices = self._places(num_choices, tenant)
        is_promise = not self._room.check(tenant, num_choices)
        with trio.CancelScope() as scope:
            self._at_door[scope] = request_id
            self._room.add(tenant, num_choices, is_promise=is_promise)
            try:
                yield
            finally:
                del self._at_door[scope]
                self._room.add(tenant, -num_choices, is_promise=is_promise)
        if scope.cancel_called:
            raise AbortedError

    def check_n(self, n: int, tenant: Tenant) -> None:
        if n > (most := tenant.room_in(self._limit)):
            raise InvalidRequestError(f"n is {n}, and may be at most {most}, the room in the queue", "n")

    def add(self, life: Life) -> None:
        request = life.request
        for choice in request.choices if self._poisons else ():
            if any(key in self._poisons for key in choice.fingerprint.keys):
                error = InvalidRequestError(
                    "this request is refused because it has crashed or hung the model before"
                )
                raise error.about(choice.prompt_index)
        num_places = self._places(len(request.choices), request.tenant)
        if shortfall := self._room.shortfall(num_places):
            self._shed(shortfall, request.tenant)
        self.lives[life] = num_places
        self._room.add(request.tenant, num_places)

    def remove(self, life: Life) -> None:
        self._room.add(life.request.tenant, -self.lives.pop(life))
        if life.poison is not None:
            self._remember(life.poison)

    def abort(self, request_ids: Collection[str] | None, serial: int | None = None) -> int:
        def chosen(request_id: str, scope: trio.CancelScope) -> bool:
            return (request_ids is None or request_id in request_ids) and not scope.cancel_called

        scopes = [scope for scope, request_id in self._at_door.items() if chosen(request_id, scope)]
        lives = [life for life in self.lives if chosen(life.request.id, life.scope)]
        if serial is not None:  # a request at the door has none yet
            scopes, lives = [], [life for life in lives if life.request.serial == serial]
        for scope in scopes:
            scope.cancel()
        for life in lives:
            life.cancel("aborted", AbortedError())
        return len(scopes) + len(lives)

    def forget_poisons(self) -> None:
        self._poisons.clear()

    def _places(self, num_choices: int, tenant: Tenant) -> int:
        """A list too long for the queue waits outside it, and holds only the places of its `Window`."""
        most = min(tenant.room_in(self._limit), MAX_PLACES)
        return num_choices if num_choices <= most else min(self._num_slots, max(most // 2, 1))

    def _shed(self, num_choices: int, newcomer: Tenant) -> None:
        """End the newest requests that have no token yet, of tenants over their part. If too few, end none."""
        part = self._room.part_per_weight(newcomer)
        victims: list[Life] = []
        taken: Counter[str] = Counter()
        for life, num_held in reversed(self.lives.items()):
            tenant = life.request.tenant
            is_over = self._room.count_of(tenant) - taken[tenant.name] > tenant.weight * part
            if is_over and num_held and not life.has_results:
                victims.append(life)
                taken[tenant.name] += num_held
                if taken.total() >= num_choices:
                    break
        else:
            raise self._room.full()
        for life in victims:
            life.cancel("shed", over_share(life.request.tenant))
            self._room.add(life.request.tenant, -self.lives[life])
            self.lives[life] = 0

    def _remember(self, key: bytes) -> None:
        self._poisons[key] = None
        if len(self._poisons) > MAX_POISONS:
            del self._poisons[next(iter(self._poisons))]
