"""The commands on their way to the device, and the leases that each borrows until it is answered."""

from collections import deque
from collections.abc import Iterable, Sequence

import attrs

from creche.engine.device.protocol import Close, Command, Compile, Copy, Fill, Row, Step, Transfer, Withdraw
from creche.engine.memory.lease import Lease
from creche.engine.scheduling.residency import Residency, Swapped


@attrs.frozen
class Pending:
    """A step or a copy that the device has not answered yet."""

    command: Step | Transfer
    leases: Sequence[Lease]  # those that it borrows in the device's pool
    swapped: Swapped | None = None  # for a copy, its end in the swap space
    residencies: Sequence[Residency] = ()  # one for each row of a step; a probe has none
    work: float = 0.0  # as the cost model counts it

    @property
    def rows(self) -> Iterable[tuple[Residency, Row]]:
        """Each row with its residency. Empty for a copy or a probe."""
        return zip(self.residencies, self.command.rows, strict=False) if isinstance(self.command, Step) else ()


class InFlight:
    def __init__(self) -> None:
        self._pending: deque[Pending] = deque()
        self._unsent: list[Command] = []
        self.num_steps = 0

    @property
    def oldest(self) -> Pending | None:
        """The step or copy that the device is working on, and will answer next."""
        return self._pending[0] if self._pending else None

    @property
    def has_fill(self) -> bool:
        return any(isinstance(pending.command, Fill) for pending in self._pending)

    def send(self, pending: Pending) -> None:
        for lease in pending.leases:
            lease.borrow()
        if pending.swapped is not None:
            pending.swapped.lease.borrow()
        self.num_steps += isinstance(pending.command, Step)
        self._pending.append(pending)
        self._unsent.append(pending.command)

    def notify(self, command: Compile | Close | Withdraw) -> None:
        """Send a command that touches no block."""
        self._unsent.append(command)

    def take_unsent(self) -> list[Command]:
        commands, self._unsent = self._unsent, []
        return commands

    def finish_oldest(self) -> Pending:
        pending = self._pending.popleft()
        self.num_steps -= isinstance(pending.command, Step)
        for lease in pending.leases:
            lease.give_back()
        if pending.swapped is not None:
            pending.swapped.lease.give_back()
        return pending

    def abandon(self) -> None:
        """Give back every lease without an answer. Only safe once the device can no longer use the blocks."""
        while self._pending:
            self.finish_oldest()
        self._unsent.clear()

    def unrestored_leases(self) -> list[Lease]:
        """Leases whose KV is still on its way back from the swap space."""
        return [p.leases[0] for p in self._pending if isinstance(p.command, Copy) and not p.command.to_host]

    def closed_leases(self) -> list[Lease]:
        """Leases whose owners have left. Their blocks come back once the device has answered."""
        return list(dict.fromkeys(lease for p in self._pending for lease in p.leases if lease.closed))
