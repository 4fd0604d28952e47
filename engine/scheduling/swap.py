"""The swap space: a second pool, in host memory, for the KV of preempted choices."""

from creche.engine.device.protocol import Copy
from creche.engine.memory.lease import Lease
from creche.engine.memory.paging import Paging
from creche.engine.memory.pool import BlockPool
from creche.engine.scheduling.in_flight import InFlight, Pending
from creche.engine.scheduling.residency import Residency, Swapped, Ticket


class SwapSpace:
    def __init__(self, num_blocks: int, paging: Paging, in_flight: InFlight) -> None:
        self.pool = BlockPool(num_blocks)
        self._paging = paging
        self._in_flight = in_flight
        self._tickets: dict[Ticket, None] = {}  # an ordered set of the tickets with KV here

    def save(self, residency: Residency) -> bool:
        """Start copying the confirmed KV out, if there is any and it fits."""
        paging, lease = self._paging, residency.lease
        num_tokens = paging.resumable(residency.computed)
        length = paging.num_blocks(num_tokens)
        sources = lease.between(lease.firsts, length)
        if not 0 < len(sources) <= self.pool.num_available:
            return False
        swapped = residency.ticket.swapped = Swapped(Lease(self.pool, paging.num_tables), num_tokens)
        swapped.publishes = residency.keys is not None
        swapped.lease.begin(lease.firsts)
        swapped.lease.extend([length] * paging.num_tables)
        self._tickets[residency.ticket] = None
        copy = Copy(to_host=True, sources=sources, targets=swapped.lease.between(lease.firsts, length))
        self._in_flight.send(Pending(copy, [lease], swapped))
        return True

    def restorable(self, residency: Residency) -> int:
        """The position that its copy would let it go on from, or 0."""
        swapped = residency.ticket.swapped
        if swapped is None:
            return 0
        # The copy may be ahead of the transcript, if a sampled token never reached it. Restore only positions
        # that need no logits, so that the token is sampled again.
        stop = self._paging.resumable(min(swapped.num_tokens, residency.num_reusable_tokens))
        needed = zip(self._paging.first_needed(stop), swapped.lease.firsts, strict=True)
        return stop if all(first >= first_saved for first, first_saved in needed) else 0

    def restore(self, residency: Residency, num_cached: int) -> None:
        """Start copying back its confirmed positions, but for those that the cache supplied.

        The residency's rows follow the copy through the device's queue, so they need not wait for it here.
        """
        swapped, lease = residency.ticket.swapped, residency.lease
        if swapped is not None and residency.computed > num_cached:
            assert swapped.complete
            firsts = [max(first, self._paging.num_blocks(num_cached)) for first in lease.firsts]
            stop = self._paging.num_blocks(residency.computed)
            sources, targets = swapped.lease.between(firsts, stop), lease.between(firsts, stop)
            copy = Copy(to_host=False, sources=sources, targets=targets)
            self._in_flight.send(Pending(copy, [lease], swapped))
            if not swapped.publishes:
                residency.keys = None
        self.drop(residency.ticket)

    def drop(self, ticket: Ticket) -> None:
        if ticket in self._tickets:
            assert ticket.swapped is not None
            ticket.swapped.lease.close()
            ticket.swapped = None
            del self._tickets[ticket]

    def withhold(self) -> None:
        """Mark all the KV here so that it stays out of the prefix cache once it is restored."""
        for ticket in self._tickets:
            assert ticket.swapped is not None
            ticket.swapped.publishes = False

    def drop_incomplete(self) -> None:
        for ticket in list(self._tickets):
            if not (ticket.swapped and ticket.swapped.complete):
                self.drop(ticket)

    def forget(self) -> None:
        for ticket in list(self._tickets):
            self.drop(ticket)
