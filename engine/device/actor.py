"""The device actor: opens the device, and carries messages between it and the step loop."""

import attrs
import trio

from creche.engine.device.protocol import Answer, Command, Device, DeviceInfo, OpenDevice
from creche.engine.options import Options
from creche.nursery import Mailbox, Started


@attrs.frozen
class DeviceUp:
    commands: Mailbox[Command]  # new for each device, so none inherits commands meant for the last


@attrs.frozen
class DeviceDown:
    """Follows the device's last answer, once it can no longer touch its blocks."""


class DeviceActor:
    info: DeviceInfo  # from the first start on

    def __init__(self, open_device: OpenDevice, options: Options) -> None:
        self._open_device = open_device
        # Each step in flight admits at most a slot's worth of residencies, and each of those causes at
        # most a copy in, a copy out and a close.
        self._capacity = (options.depth + 2) * (3 * options.num_slots + 2)
        self.reports: Mailbox[Answer | DeviceUp | DeviceDown] = Mailbox(self._capacity)
        self.num_restarts = -1

    async def run(self, started: Started) -> None:
        try:
            async with self._open_device() as device, trio.open_nursery() as nursery:
                self.info = device.info
                self.num_restarts += 1
                commands: Mailbox[Command] = Mailbox(self._capacity)
                nursery.start_soon(_forward, commands, device, name="commands")
                self.reports.post(DeviceUp(commands))
                started()
                while True:
                    self.reports.post(await device.receive())
        finally:
            self.reports.post(DeviceDown())


async def _forward(commands: Mailbox[Command], device: Device) -> None:
    while True:
        for command in await commands.collect():
            await device.send(command)
