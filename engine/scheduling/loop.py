"""The step loop: the only task that plans steps and applies results, and the requests' way in to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import trio

from creche.engine.device.actor import DeviceActor, DeviceDown, DeviceUp
from creche.engine.device.protocol import Command, Opening, Recipe, RowResult
from creche.engine.events import Observer
from creche.engine.options import Options
from creche.engine.scheduling.planner import Planner
from creche.engine.scheduling.residency import Ticket
from creche.nursery import Mailbox, Started


class StepLoop:
    def __init__(self, options: Options, device: DeviceActor, emit: Observer) -> None:
        self.planner = Planner(options, device.info, emit)
        self._mailbox = device.reports
        self._priority_aging = options.priority_aging
        self._numbers = count()

    async def run(self, started: Started) -> None:
        device: Mailbox[Command] | None = None
        started()
        try:
            while True:
                for report in await self._mailbox.collect():
                    if isinstance(report, DeviceUp):
                        device = report.commands
                    elif isinstance(report, DeviceDown):
                        device = None
                        self.planner.reset()
                    else:
                        self.planner.apply(report)
                if device is not None:
                    for command in self.planner.plan():
                        device.post(command)
        finally:
            self.planner.reset()  # no step follows, so the blocks will not be used again

    @contextmanager
    def ticket(
        self, request_id: str, arrival: float, priority: int, salt: bytes | None, scope: trio.CancelScope
    ) -> Iterator[Ticket]:
        """A choice's place in the order, and the owner of its blocks in the swap space."""
        rank = (arrival + priority * self._priority_aging, next(self._numbers))
        ticket = Ticket(request_id, rank, priority, salt, scope)
        try:
            yield ticket
        finally:
            self.planner.swap.drop(ticket)

    @contextmanager
    def reside(
        self,
        ticket: Ticket,
        token_ids: tuple[int, ...],
        recipe: Recipe,
        unscored: tuple[int, int],
    ) -> Iterator[Mailbox[RowResult]]:
        """Queue for the device, and yield the mailbox that results come to.

        The block runs in the residency scope: preemption or a restart ends it early, and quietly.
        Neither entering nor leaving waits.
        """
        opening = Opening(next(self._numbers), token_ids, recipe, unscored)
        results: Mailbox[RowResult] = Mailbox(recipe.max_length)  # each result advances a position
        with trio.CancelScope() as scope:
            residency = self.planner.join(ticket, opening, scope, results.post)
            try:
                self._mailbox.wake()
                yield results
            finally:
                self.planner.leave(residency)
                self._mailbox.wake()
