"""The replicas: which one a choice queues for, and when it must leave for another.

Moving is only cancelling a residency's scope. The choice then queues again from its transcript, as it does
after a preemption, and `reside` picks a replica anew.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Literal

import attrs
import trio

from creche.engine.device.protocol import Recipe, RowResult
from creche.engine.errors import InvalidRequestError
from creche.engine.events import Moved, Observer
from creche.engine.options import Options
from creche.engine.scheduling.loop import StepLoop
from creche.engine.scheduling.residency import Ticket
from creche.nursery import Mailbox, Started

log = logging.getLogger(__name__)

State = Literal["serving", "restarting", "drained", "failed"]

RETURN_S = 1.0  # how long a choice whose KV was kept waits for a new worker, rather than compute it elsewhere
POLL_S = 0.1
LOAD_TOKENS = 32  # each choice that a replica already has counts against it as much as these prompt tokens
SLACK_CHOICES = 8  # one with more than twice the least load plus these is passed over, whatever it has cached


@attrs.define(eq=False)
class Replica:
    loop: StepLoop
    is_drained: bool = False
    revived: trio.Event | None = None  # set while it has no restarts left

    @property
    def number(self) -> int:
        return self.loop.device.info.replica

    @property
    def arithmetic(self) -> str:
        return self.loop.device.info.arithmetic

    @property
    def load(self) -> int:
        roster = self.loop.planner.roster
        return len(roster.residents) + len(roster.waiting)

    @property
    def in_service(self) -> bool:
        return not self.is_drained and self.revived is None

    @property
    def state(self) -> State:
        if not self.in_service:
            return "drained" if self.revived is None else "failed"
        return "serving" if self.loop.device.is_up else "restarting"


class Replicas:
    def __init__(self, options: Options, emit: Observer) -> None:
        self.all: list[Replica] = []
        self._options = options
        self._emit = emit
        self._numbers = count()
        self._changes: Mailbox[None] = Mailbox(capacity=0)  # used only for wake-ups
        self._latest: tuple[bytes, Replica] | None = None  # the last prompt that was placed, and where

    def add(self, loop: StepLoop) -> None:
        self.all.append(replica := Replica(loop))
        loop.on_change = self._changes.wake
        if replica.arithmetic != self.all[0].arithmetic:
            difference = f"runs {replica.arithmetic} and replica 0 {self.all[0].arithmetic}"
            log.warning("Replica %d %s, so their answers may differ", replica.number, difference)

    def queue_order(self, arrival: float, priority: int) -> tuple[float, int]:
        """The key that sorts the queue. A level of priority is worth a fixed wait, so nobody waits forever."""
        return arrival + priority * self._options.priority_aging, next(self._numbers)

    def reside(
        self,
        ticket: Ticket,
        token_ids: tuple[int, ...],
        recipe: Recipe,
        unscored: tuple[int, int],
        take: Callable[[RowResult], None],
    ) -> AbstractContextManager[None]:
        """Pick a replica, and queue for it. See `StepLoop.reside`."""
        has_begun = len(token_ids) > len(ticket.input.token_ids)
        replica = self._cheapest(self._open_to(ticket, has_begun), ticket, token_ids)
        if ticket.replica is not None and ticket.replica != replica.number:
            old = self.all[ticket.replica].loop.planner
            old.swap.drop(ticket)
            old.triage.hand_over(ticket, replica.loop.planner.triage)
            self._emit(Moved(ticket.request_id, ticket.serial, ticket.replica, replica.number))
            if has_begun and replica.arithmetic != ticket.arithmetic:
                change = f"from {ticket.arithmetic} to {replica.arithmetic}"
                log.warning(
                    "Request %r moves %s, so the rest of its answer may differ", ticket.request_id, change
                )
        ticket.replica, ticket.arithmetic = replica.number, replica.arithmetic
        return replica.loop.reside(ticket, token_ids, recipe, unscored, take)

    def retire(self, ticket: Ticket) -> None:
        """Called when the ticket's choice has ended. Frees what it had in a swap space."""
        for replica in self.all:  # one that it has left may still have a step of it in flight
            replica.loop.planner.retire(ticket)

    async def run(self, started: Started) -> None:
        """Whenever a replica comes or goes, make the choices that may now go elsewhere queue again."""
        started()
        while True:
            now = trio.current_time()
            returns = [replica.loop.outage.since + RETURN_S for replica in self.all if replica.loop.outage]
            with trio.move_on_at(min((due for due in returns if due > now), default=math.inf)):
                await self._changes.collect()
            for replica in self.all:
                self._release(replica)

    async def drain(self, replica: Replica) -> None:
        if not self._has_relief(replica):
            raise InvalidRequestError(
                f"replica {replica.number} is the last in service: pause instead", "replica"
            )
        replica.is_drained = True
        self._changes.wake()
        while replica.is_drained and replica.load:  # noqa: ASYNC110
            await trio.sleep(POLL_S)

    def restore(self, replica: Replica) -> None:
        replica.is_drained = False
        if (revived := replica.revived) is not None:
            replica.revived = None
            replica.loop.device.restarts.renew()
            revived.set()
        self._changes.wake()

    async def reprieve(self, number: int, error: Exception) -> bool:
        """A replica that has used up its restarts waits to be restored, unless it was the last in service."""
        if number >= len(self.all) or not self._has_relief(replica := self.all[number]):
            return False
        log.error("Replica %d has no restarts left, and the others serve without it: %s", number, error)
        replica.revived = revived = trio.Event()
        self._changes.wake()
        await revived.wait()
        return True

    def _has_relief(self, replica: Replica) -> bool:
        return any(other.in_service and other is not replica for other in self.all)

    def _release(self, replica: Replica) -> None:
        roster, outage = replica.loop.planner.roster, replica.loop.outage
        stays = replica.state != "failed" and (outage is None or self._awaits_return(replica))
        for residency in roster.waiting if stays else (*roster.residents, *roster.waiting):
            has_begun = len(residency.token_ids) > len(residency.ticket.input.token_ids)
            if residency.alive and self._open_to(residency.ticket, has_begun) != [replica]:
                roster.evict(residency)

    def _open_to(self, ticket: Ticket, has_begun: bool) -> Sequence[Replica]:
        """The replicas that a choice may queue for now. There is always one."""
        if len(self.all) == 1:
            return self.all
        serving = [replica for replica in self.all if replica.state == "serving"]
        if keeper := next((r for r in self.all if self._keeps(r, ticket, serving)), None):
            return [keeper]
        in_service = [replica for replica in self.all if replica.in_service]
        if ticket.replica is None:
            return serving or in_service
        home = [replica for replica in [self.all[ticket.replica]] if replica.state != "failed"]

        def alike(replicas: list[Replica]) -> list[Replica]:
            return [r for r in replicas if not has_begun or r.arithmetic == ticket.arithmetic]

        waits_at_home = [replica for replica in home if replica.in_service]
        return alike(serving) or waits_at_home or alike(in_service) or home or serving or in_service

    def _keeps(self, replica: Replica, ticket: Ticket, serving: Sequence[Replica]) -> bool:
        """Whether the choice must stay with this replica, as a suspect or for the sake of its swapped KV."""
        is_home, outage = ticket.replica == replica.number, replica.loop.outage
        if replica.state == "failed" or (replica.is_drained and not is_home):
            return False
        if num_failures := replica.loop.planner.triage.num_failures_like(ticket):
            # A suspect moves once at most, and if it may be the cause, never onto the last replica standing.
            is_safe = outage is not None and (outage.fault.is_external or len(serving) > 1)
            if num_failures > 1 or not is_safe:
                return True
        return is_home and ticket.swapped is not None and (outage is None or self._awaits_return(replica))

    def _awaits_return(self, replica: Replica) -> bool:
        outage = replica.loop.outage
        return outage is not None and outage.fault.kept_kv and trio.current_time() < outage.since + RETURN_S

    def _cheapest(self, replicas: Sequence[Replica], ticket: Ticket, token_ids: Sequence[int]) -> Replica:
        """The one with the least to do first: the tokens that it has not cached, and its other choices."""
        if len(replicas) == 1:
            return replicas[0]
        size, prompt = self._options.block_size, ticket.fingerprint.of_prompt
        keys = ticket.prefix_keys(token_ids, size)

        def cost(replica: Replica) -> int:
            num_cached = 0
            if keys is not None:
                planner = replica.loop.planner
                num_cached = size * keys.num_cached(planner.pool, planner.paging, len(token_ids))
                if self._latest == (prompt, replica):  # a sibling is about to compute the prompt there
                    num_cached = max(num_cached, len(ticket.input.token_ids))
            return LOAD_TOKENS * replica.load - num_cached

        most = 2 * min(replica.load for replica in replicas) + SLACK_CHOICES
        chosen = min((replica for replica in replicas if replica.load <= most), key=cost)
        self._latest = prompt, chosen
        return chosen
