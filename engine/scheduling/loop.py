"""The step loop: the only task that plans steps and applies results, and the requests' way in to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

import attrs
import trio

from creche.engine.device.actor import DeviceActor, DeviceDown, DeviceRecalled, DeviceUp
from creche.engine.device.protocol import Command, Fault, Opening, Recipe, RowResult
from creche.engine.events import Observer
from creche.engine.options import Options
from creche.engine.scheduling.planner import Planner
from creche.engine.scheduling.residency import Ticket
from creche.engine.scheduling.watcher import Watcher
from creche.nursery import Gate, Mailbox, Started


@attrs.frozen
class Outage:
    fault: Fault
    since: float


class StepLoop:
    """One replica of the model: a device, and the planner with its pool. A request needs nothing else."""

    def __init__(self, options: Options, device: DeviceActor, emit: Observer, watcher: Watcher) -> None:
        self.device = device
        self.planner = Planner(options, device.info, emit, device.restarts.refund)
        self.idle = Gate()  # open while the device has nothing to answer
        self.outage: Outage | None = None
        self.on_change: Callable[[], None] = lambda: None  # called when its device goes down or comes up
        self._mailbox = device.reports
        self._watcher = watcher
        self._numbers = count(1)
        watcher.started(self.planner)

    async def run(self, started: Started) -> None:
        commands: Mailbox[Command] | None = None  # None while the device is down
        started()
        try:
            while True:
                for report in await self._mailbox.collect():
                    if isinstance(report, DeviceUp):
                        commands, self.outage = report.commands, None
                        self.on_change()
                    elif isinstance(report, DeviceDown):
                        commands = None
                        self._fail(report)
                    elif isinstance(report, DeviceRecalled):
                        commands = None
                        self._watcher.recalled()
                        self.planner.start_afresh()
                    else:
                        self._watcher.applying(report)
                        self.planner.apply(report)
                if commands is not None:
                    self._plan(commands)
                self.idle.set(is_open=self.planner.is_idle)
        finally:
            # Steps in flight can give up their blocks unanswered, since no later step will reuse them.
            self.planner.forget_device()
            self.idle.set(is_open=True)

    def freeze(self, frozen: bool) -> None:
        """While frozen, queued steps are withdrawn and none is planned."""
        self.planner.frozen = frozen
        self._mailbox.wake()

    @contextmanager
    def reside(
        self,
        ticket: Ticket,
        token_ids: tuple[int, ...],
        recipe: Recipe,
        unscored: tuple[int, int],
        take: Callable[[RowResult], None],
    ) -> Iterator[None]:
        """Queue for the device. The step loop calls `take` with each result, so that must not raise or be slow.

        The `with` block runs in the residency scope: preemption or a restart ends it early, with no exception.
        Neither entering nor leaving waits.
        """

        def deliver(result: RowResult) -> None:
            self._watcher.delivering(result)
            take(result)

        opening = Opening(next(self._numbers), token_ids, recipe, unscored, self.planner.share_key(ticket))
        with trio.CancelScope() as scope:
            residency = self.planner.join(ticket, opening, scope, deliver)
            try:
                self._watcher.joined(residency)
                self._mailbox.wake()
                yield
            finally:
                self._watcher.leaving(residency)
                self.planner.leave(residency)
                self._mailbox.wake()

    def _plan(self, commands: Mailbox[Command]) -> None:
        self._watcher.planning()
        planned = self.planner.plan()
        self._watcher.planned(planned)
        for command in planned:
            commands.post(command)

    def _fail(self, report: DeviceDown) -> None:
        self._watcher.failing(report.fault)
        if self.planner.fail(report.fault):
            self.device.restarts.charge_next_to_diagnosis()
        self.outage = Outage(report.fault, trio.current_time())
        self.on_change()
        report.noted.set()
