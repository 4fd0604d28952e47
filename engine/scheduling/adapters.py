"""The device's slots for adapters: which adapter is in each, and whose turn it is when they are too few.

Slots go by queue order. The first waiter for each adapter *holds* the slot that has it, or else *claims* one
that nobody before it holds. A claimed slot still admits those who were waiting when it was first claimed, and
nobody later, so its turn ends. It changes hands once no live resident has its adapter.

The device works in order. So a slot may be refilled as soon as no more rows will be sent for its old adapter,
and used as soon as the last piece of the new one has been sent.
"""

from collections.abc import Callable, Sequence

import attrs

from creche.engine.device.protocol import Fill
from creche.engine.scheduling.residency import Residency
from creche.engine.tuning import Adapter


@attrs.define(eq=False)
class _Slot:
    number: int
    adapter: Adapter | None = None
    num_sent: int = 0  # of the adapter's pieces
    last_admitted: int = 0  # the id of the newest residency that has used it
    last_in_turn: int | None = None  # once it has been claimed, the id of the last that it will admit

    @property
    def is_filled(self) -> bool:
        return self.adapter is not None and self.num_sent == len(self.adapter.pieces)


class AdapterSlots:
    def __init__(
        self, num_slots: int, residents: Sequence[Residency], preempt: Callable[[Residency], None]
    ) -> None:
        """`residents` is the roster's own list."""
        self._slots = [_Slot(number) for number in range(num_slots)]
        self._by_digest: dict[str, _Slot] = {}
        self._residents = residents
        self._preempt = preempt
        self._holders: dict[_Slot, Residency] = {}  # the waiter that holds or claims each
        self._newest_id = 0

    def joined(self, residency: Residency) -> None:
        self._newest_id = residency.id

    def allot(self, waiting: Sequence[Residency]) -> tuple[Sequence[Residency], list[Residency]]:
        """Give out the slots. Returns the waiters that may be admitted now, and those that lack an adapter."""
        if not self._slots:
            return waiting, []
        self._holders.clear()
        ready, lacking, seen = list[Residency](), list[Residency](), set[str]()
        for waiter in waiting:
            if (adapter := waiter.ticket.adapter) is None or not waiter.alive:
                ready.append(waiter)
                continue
            if adapter.digest not in seen and len(self._holders) < len(self._slots):
                seen.add(adapter.digest)
                self._find_slot(waiter, adapter)
            (ready if self._admits(waiter, adapter) else lacking).append(waiter)
        return ready, lacking

    def admitted(self, residency: Residency) -> None:
        if adapter := residency.ticket.adapter:
            slot = self._by_digest[adapter.digest]
            slot.last_admitted = max(slot.last_admitted, residency.id)
            residency.opening = attrs.evolve(residency.opening, adapter_slot=slot.number)

    def lets_run(self, resident: Residency) -> bool:
        """False while a new device has yet to be given its adapter."""
        return (number := resident.opening.adapter_slot) is None or self._slots[number].is_filled

    def next_fill(self) -> Fill | None:
        """The next piece of an adapter that a resident or a waiter needs."""
        if not any(slot.adapter and not slot.is_filled for slot in self._slots):
            return None
        for slot in (*(slot for slot, users in self._users().items() if users), *self._holders):
            if slot.adapter and not slot.is_filled:
                slot.num_sent += 1
                return Fill(slot.number, slot.num_sent - 1, slot.adapter.pieces[slot.num_sent - 1])
        return None

    def forget_device(self) -> None:
        self._holders.clear()
        for slot, users in self._users().items():
            self._assign(slot, slot.adapter if users else None)

    def _admits(self, waiter: Residency, adapter: Adapter) -> bool:
        if (slot := self._by_digest.get(adapter.digest)) is None or not slot.is_filled:
            return False
        holder = self._holders[slot].ticket
        if holder.adapter and holder.adapter.digest == adapter.digest:
            return True
        return waiter.id <= (slot.last_in_turn or 0) and waiter.ticket.priority <= holder.priority

    def _find_slot(self, waiter: Residency, adapter: Adapter) -> None:
        """Hold its slot, or claim the one that will be free soonest. Take that if no user of it need stay."""
        if slot := self._by_digest.get(adapter.digest):
            self._holders.setdefault(slot, waiter)
            return
        users = {slot: found for slot, found in self._users().items() if slot not in self._holders}

        def num_staying(slot: _Slot) -> int:
            return sum(not waiter.ticket.may_preempt(user.ticket) for user in users[slot])

        slot = min(users, key=lambda slot: (num_staying(slot), len(users[slot]), slot.last_admitted))
        self._holders[slot] = waiter
        if num_staying(slot):
            slot.last_in_turn = slot.last_in_turn or self._newest_id
            return
        for user in users[slot]:
            self._preempt(user)
        self._assign(slot, adapter)

    def _users(self) -> dict[_Slot, list[Residency]]:
        users: dict[_Slot, list[Residency]] = {slot: [] for slot in self._slots}
        for resident in self._residents:
            if resident.alive and (number := resident.opening.adapter_slot) is not None:
                users[self._slots[number]].append(resident)
        return users

    def _assign(self, slot: _Slot, adapter: Adapter | None) -> None:
        if slot.adapter is not None:
            del self._by_digest[slot.adapter.digest]
        slot.adapter, slot.num_sent, slot.last_in_turn = adapter, 0, None
        if adapter is not None:
            self._by_digest[adapter.digest] = slot
