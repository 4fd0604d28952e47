"""The device's slots for adapters: which adapter is in each, and whose turn it is when they are too few.

A slot is in use while a live resident has its adapter. A waiter whose adapter has none *claims* one. That slot
still admits those who were waiting for it when it was first claimed, and nobody later, so its turn ends. Other
waiters pass the claimant meanwhile.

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
    filled_for: Residency | None = None  # nobody may claim the slot until that one has had its chance
    last_admitted: int = 0  # the id of the newest residency that has used it
    last_in_turn: int | None = None  # once it has been claimed, the id of the last that it will admit

    @property
    def is_promised(self) -> bool:
        return self.filled_for is not None and self.filled_for.alive and not self.filled_for.lease.blocks


class AdapterSlots:
    def __init__(
        self, num_slots: int, residents: Sequence[Residency], preempt: Callable[[Residency], None]
    ) -> None:
        """`residents` is the roster's own list."""
        self._slots = [_Slot(number) for number in range(num_slots)]
        self._by_digest: dict[str, _Slot] = {}
        self._residents = residents
        self._preempt = preempt
        self._due: dict[_Slot, None] = {}  # those that have pieces to be sent, in order
        self._claims: dict[_Slot, Residency] = {}  # made in this pass through the queue
        self._newest_id = 0

    def joined(self, residency: Residency) -> None:
        self._newest_id = residency.id

    def begin_pass(self) -> None:
        self._claims.clear()

    def lets_in(self, waiter: Residency) -> bool:
        """Whether its adapter is ready for it. If not, this sets about that. Ask in the order of admission."""
        if (adapter := waiter.ticket.adapter) is None:
            return True
        if (slot := self._by_digest.get(adapter.digest)) is None:
            self._claim_for(waiter, adapter)
            return False
        if claimant := self._claims.get(slot):
            is_in_turn = slot.last_in_turn is not None and waiter.id <= slot.last_in_turn
            if not is_in_turn or waiter.ticket.priority > claimant.ticket.priority:
                return False
        return self._is_filled(slot)

    def admitted(self, residency: Residency) -> None:
        if adapter := residency.ticket.adapter:
            slot = self._by_digest[adapter.digest]
            slot.last_admitted = max(slot.last_admitted, residency.id)
            residency.opening = attrs.evolve(residency.opening, adapter_slot=slot.number)

    def lets_run(self, resident: Residency) -> bool:
        """False while a new device has yet to be given its adapter."""
        return (number := resident.opening.adapter_slot) is None or self._is_filled(self._slots[number])

    def next_fill(self) -> Fill | None:
        if (slot := next(iter(self._due), None)) is None:
            return None
        assert slot.adapter is not None
        index, slot.num_sent = slot.num_sent, slot.num_sent + 1
        if slot.num_sent == len(slot.adapter.pieces):
            del self._due[slot]
        return Fill(slot.number, index, slot.adapter.pieces[index])

    def forget_device(self) -> None:
        self._due.clear()
        for slot in self._slots:
            slot.num_sent = 0

    def _is_filled(self, slot: _Slot) -> bool:
        """If it is not, its pieces become due."""
        assert slot.adapter is not None
        if slot.num_sent < len(slot.adapter.pieces):
            self._due[slot] = None
        return slot not in self._due

    def _claim_for(self, waiter: Residency, adapter: Adapter) -> None:
        """Claim the slot that will be free soonest, and take it now if its residents may be preempted."""
        users = {
            slot: list[Residency]() for slot in self._slots if not (slot in self._claims or slot.is_promised)
        }
        if not users or any(other.ticket.input.adapter == adapter.digest for other in self._claims.values()):
            return
        for resident in self._residents:
            if resident.alive and (number := resident.opening.adapter_slot) is not None:
                users.get(self._slots[number], []).append(resident)

        def num_staying(slot: _Slot) -> int:
            return sum(not waiter.ticket.may_preempt(user.ticket) for user in users[slot])

        slot = min(users, key=lambda slot: (num_staying(slot), len(users[slot]), slot.last_admitted))
        if num_staying(slot):
            self._claims[slot] = waiter
            slot.last_in_turn = self._newest_id if slot.last_in_turn is None else slot.last_in_turn
            return
        for user in users[slot]:
            self._preempt(user)
        if slot.adapter is not None:
            del self._by_digest[slot.adapter.digest]
        slot.adapter, slot.num_sent, slot.filled_for, slot.last_in_turn = adapter, 0, waiter, None
        self._by_digest[adapter.digest] = slot
        self._due[slot] = None
