"""The device actor: opens the device, carries messages between it and the step loop, and watches its steps."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import attrs
import trio

from creche.engine.device.protocol import (
    Answer,
    Command,
    Device,
    DeviceInfo,
    DeviceLostError,
    Fault,
    OpenDevice,
)
from creche.engine.device.restarts import DeviceRestarts
from creche.engine.device.watchdog import StartStage, Watchdog
from creche.engine.options import Options
from creche.nursery import Mailbox, Started, first_error

log = logging.getLogger(__name__)


@attrs.frozen
class DeviceUp:
    """Tells the step loop that a device has started, and where to post its commands."""

    commands: Mailbox[Command]  # new for each device, so none inherits commands meant for the last


@attrs.frozen
class DeviceDown:
    """Tells the step loop that the device is dead, and can touch no block. It follows the last answer."""

    fault: Fault
    noted: trio.Event = attrs.Factory(trio.Event)  # set by the step loop once it has handled the fault


@attrs.frozen
class DeviceRecalled:
    """Tells the step loop that the device was ended on purpose, with no request's KV on it."""


class DeviceActor:
    info: DeviceInfo  # unset until the device has first started

    def __init__(
        self, prepare_device: Callable[[], Awaitable[None]], open_device: OpenDevice, options: Options
    ) -> None:
        """`prepare_device` does work that outlasts a device, such as loading.

        It is called before every start, and skips whatever is already done.
        """
        self._prepare_device, self._open_device = prepare_device, open_device
        self._preparing, self._opening = StartStage(options), StartStage(options)
        self._options = options
        # The most messages that a mailbox can need to hold. Each step in flight admits at most one residency
        # for each slot, and each of those causes at most a copy in, a copy out, a compile, a late mask and a
        # close.
        self._capacity = (options.depth + 2) * (6 * options.num_slots + 2)
        self.reports: Mailbox[Answer | DeviceUp | DeviceDown | DeviceRecalled] = Mailbox(self._capacity)
        self.num_restarts = 0  # after failures
        self._has_started = self._has_failed = False
        self.restarts = DeviceRestarts(options)
        self.is_up = False
        self._scope = trio.CancelScope()  # around the present device's whole life

    def recall(self) -> None:
        """Replace the device, at no cost to any budget. It is sent nothing more from this moment."""
        self.is_up = False
        self._scope.cancel()

    async def run(self, started: Started) -> None:
        try:
            while True:
                with trio.CancelScope() as self._scope:
                    await self._run_one(started)
                self.restarts.num_failed_starts = 0
                self.reports.post(DeviceRecalled())
        except Exception as error:
            if self._has_started:
                down = DeviceDown(
                    error.fault if isinstance(error, DeviceLostError) else Fault("crash", str(error))
                )
                self.reports.post(down)
                await down.noted.wait()  # triage decides which budget the restart comes out of
            self._has_failed = True
            raise

    async def _run_one(self, started: Started) -> None:
        async with AsyncExitStack() as stack:
            self.restarts.num_failed_starts += 1
            device = await self._open(stack)
            self.restarts.num_failed_starts = 0
            if self._has_started and device.info.arithmetic != self.info.arithmetic:
                change = f"from {self.info.arithmetic} to {device.info.arithmetic}"
                log.warning("The device has changed %s, so running answers may change too", change)
            self.info, self._has_started = device.info, True
            self.num_restarts, self._has_failed = self.num_restarts + self._has_failed, False
            started()
            await self._relay(device)

    async def _open(self, stack: AsyncExitStack) -> Device:
        deadline = trio.current_time() + self._options.load_timeout
        with self._preparing.limit(deadline) as stop_timing:
            await self._prepare_device()
            stop_timing()
        # Cancel scopes must nest, and the device opens its own inside this one. So this one stays open for the
        # device's whole life, and only its deadline is removed once the device is up.
        stop_timing = stack.enter_context(self._opening.limit(deadline))
        device = await stack.enter_async_context(self._open_device())
        stop_timing()
        return device

    async def _relay(self, device: Device) -> None:
        commands: Mailbox[Command] = Mailbox(self._capacity)
        watchdog = Watchdog(self._options.step_timeout, lambda: self.restarts.min_allowance_s)
        self.reports.post(DeviceUp(commands))
        self.is_up = not self._scope.cancel_called
        try:
            with first_error():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_forward, commands, device, watchdog, name="commands")
                    nursery.start_soon(watchdog.run, name="watchdog")
                    while True:
                        watchdog.note(answer := await device.receive())
                        self.reports.post(answer)
        finally:
            self.is_up = False


async def _forward(commands: Mailbox[Command], device: Device, watchdog: Watchdog) -> None:
    while True:
        for command in await commands.collect():
            watchdog.expect(command)
            await device.send(command)
