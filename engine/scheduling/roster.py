"""Who holds a slot and blocks, and who waits: admission, growth and preemption.

All go in queue order, except that tenants take turns at admission: see shares.py.

Preempting is only cancelling a scope. The victim's own task then leaves, which frees its blocks, and queues
again. A resident takes blocks only from those behind it, so the first in the queue always advances.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from typing import Literal

from creche.engine.events import Admitted, Observer, Preempted
from creche.engine.memory.paging import Paging
from creche.engine.memory.pool import BlockPool, Forecast
from creche.engine.options import Options
from creche.engine.scheduling.adapters import AdapterSlots
from creche.engine.scheduling.in_flight import InFlight
from creche.engine.scheduling.residency import Residency, Ticket
from creche.engine.scheduling.shares import Shares
from creche.engine.scheduling.start import Start, start_of
from creche.engine.scheduling.swap import SwapSpace

# What a residency is waiting for. docs/operations.md explains each, under `waiting_for`.
Holdup = Literal["slot", "blocks", "step", "swap", "prefix", "grammar", "adapter"]


def _queue_order(residency: Residency) -> tuple[float, int]:
    return residency.ticket.queue_order


def _remove(queue: list[Residency], residency: Residency) -> None:
    removed = queue.pop(bisect_left(queue, _queue_order(residency), key=_queue_order))
    assert removed is residency


def _same_prompt(a: Residency, b: Residency) -> bool:
    """Whether they would find the same blocks in the cache, and wait for the same residents."""
    first, second = (
        (r.ticket.input, r.ticket.cache_group, r.ticket.priority, r.num_reusable_tokens, r.opening.token_ids)
        for r in (a, b)
    )
    return first == second


def _computes_first(resident: Residency, waiter: Residency) -> bool:
    """Whether its prompt would hold up the waiter's. Those of equally urgent tenants take turns."""
    ours, theirs = waiter.ticket, resident.ticket
    takes_turns = resident.account is not waiter.account and theirs.priority == ours.priority
    return theirs.priority <= ours.priority and theirs.queue_order < ours.queue_order and not takes_turns


class Roster:
    def __init__(
        self,
        options: Options,
        pool: BlockPool,
        paging: Paging,
        swap: SwapSpace,
        in_flight: InFlight,
        emit: Observer,
        on_admitted: Callable[[Residency], None],
        replica: int,
    ) -> None:
        self._block_size = options.block_size
        self._paging = paging
        self._num_slots = options.num_slots
        self._pool = pool
        self._num_reserved_blocks = pool.counts().total // 4  # these are never taken for drafts
        self._swap = swap
        self._in_flight = in_flight
        self._emit = emit
        self._on_admitted = on_admitted
        self._replica = replica
        self.shares = Shares()
        self.num_resets = 0  # of the prefix cache
        self.waiting: list[Residency] = []
        self.residents: list[Residency] = []
        self.adapters = AdapterSlots(options.num_adapter_slots, self.residents, self._preempt)
        self.evicted: set[Residency] = set()  # cancelled by `evict`, but their tasks have not left yet
        self.holdups: dict[Ticket, Holdup] = {}  # as of the last step planned; only for status reports

    def join(self, residency: Residency) -> None:
        insort(self.waiting, residency, key=_queue_order)
        self.shares.joined(residency)
        self.adapters.joined(residency)

    def leave(self, residency: Residency) -> None:
        was_resident = residency.lease.length > 0
        _remove(self.residents if was_resident else self.waiting, residency)
        self.shares.left(residency, was_resident=was_resident)
        self.holdups.pop(residency.ticket, None)
        self.evicted.discard(residency)

    def evict(self, residency: Residency) -> None:
        self.evicted.add(residency)
        residency.ended = True
        residency.scope.cancel()

    def reset_prefix_cache(self) -> None:
        """Empty the cache, and keep out of it all existing KV and all that will be computed from that."""
        self.num_resets += 1
        self._pool.forget()
        self._swap.withhold()
        for resident in self.residents:
            resident.keys = None

    def admit(self, max_num_prefill_tokens: float) -> bool:
        """Admit waiters in turn, up to the first that does not fit.

        Returns False if residents are leaving to make room. No step may be sent until they have left.
        """
        waiting, lacking_adapters = self.adapters.allot(self.waiting)
        self.holdups = {waiter.ticket: "adapter" for waiter in lacking_adapters}
        if self.evicted:
            return False
        # Waiters whose next block a resident is about to publish. Those behind may pass them, but each keeps a
        # slot reserved, which also bounds this loop.
        prefix_waiters: list[Residency] = []
        for waiter in self.shares.in_turn(waiting, len(self.waiting)):
            if not waiter.alive:
                continue
            holdup, room_is_coming = self._try_to_admit(waiter, prefix_waiters, max_num_prefill_tokens)
            if holdup is None:
                continue
            self.holdups[waiter.ticket] = holdup
            if holdup != "prefix":
                self.shares.promised = waiter.account if room_is_coming else None
                return not room_is_coming
            prefix_waiters.append(waiter)
        return True

    def grow(self) -> list[Residency]:
        """Give each resident the blocks for its next row, and return those that can advance."""
        ready = []
        num_short = 0
        for index, resident in enumerate(self.residents):
            if resident.planned >= resident.stop or not resident.alive:
                continue
            if resident.awaits_mask and resident.planned >= resident.prefill_stop - 1:
                self.holdups[resident.ticket] = "grammar"
                continue
            if not self.adapters.lets_run(resident):
                self.holdups[resident.ticket] = "adapter"
                continue
            lease, reach, num_lacking = resident.lease, resident.reach, 0
            if lease.length * self._block_size < (stop := max(resident.prefill_stop, reach + 1)):
                lengths = self._paging.lengths(resident.computed, stop)
                num_lacking = lease.shortfall(lengths)
                # Blocks that come back while an earlier resident is short are meant for that one.
                if num_lacking <= self._pool.num_available and not num_short:
                    lease.extend(lengths)
            if reach < lease.length * self._block_size:
                ready.append(resident)
            elif reach == resident.computed:
                # Never preempt to look ahead: a row in flight may end the answer before the block is needed.
                self.holdups[resident.ticket] = "blocks"
                num_short += num_lacking
                self._make_room(self.residents[index + 1 :], num_blocks=num_short)
        return ready

    def spare(self, num_blocks: int) -> None:
        """Preempt the last residents, if that is what it takes for this many blocks to come free."""
        self._make_room(self.residents, num_blocks)

    def stretch(self, resident: Residency, num_positions: int) -> int:
        """Find a resident blocks for up to this many positions after its next, and return for how many.

        A draft is only a bet, so it takes no block that another request may soon need. While blocks are
        short it gets no room at all, since a row waits if the room in flight could take it past its last block.
        """
        holdups = set(self.holdups.values())
        if "blocks" in holdups or self._pool.num_available < self._paging.num_tables:
            return 0
        lease, needed = resident.lease, min(resident.reach + 1 + num_positions, resident.stop)
        if needed > lease.length * self._block_size and "step" not in holdups:
            lengths = self._paging.lengths(resident.computed, needed)
            if lease.shortfall(lengths) <= self._pool.num_available - self._num_reserved_blocks:
                lease.extend(lengths)
        capacity = lease.length * self._block_size
        return num_positions if needed <= capacity else capacity - resident.reach - 1

    def _try_to_admit(
        self, waiter: Residency, prefix_waiters: Sequence[Residency], max_num_prefill_tokens: float
    ) -> tuple[Holdup | None, bool]:
        """Returns what keeps the waiter out (None if it was admitted), and whether room is being made."""
        slots_short = len(self.residents) + len(prefix_waiters) + 1 - self._num_slots
        if slots_short > 0 and slots_short > len(self._candidates(waiter)):
            return "slot", False
        # A shortcut for siblings, which are next to each other in the queue and wait for the same block.
        if prefix_waiters and _same_prompt(waiter, prefix_waiters[-1]):
            return "prefix", False
        prompts = [r for r in self.residents if r.computed < r.prefill_stop and r.alive]
        # If earlier prompts already fill the next step, this one would hold blocks that it cannot use yet.
        num_ahead = sum(
            r.prefill_stop - r.planned for r in prompts if r.in_prefill and _computes_first(r, waiter)
        )
        if num_ahead >= max_num_prefill_tokens:
            return "step", False
        if waiter.ticket.swapped is not None and not waiter.ticket.swapped.complete:
            return "swap", False
        start = start_of(waiter, self._pool, self._paging, self._swap)
        if self._can_follow(waiter, start.num_cached // self._block_size, prompts):
            return "prefix", False
        # Leave each resident its next blocks, or it could preempt the newcomer at once.
        ahead = self.residents[: bisect_left(self.residents, _queue_order(waiter), key=_queue_order)]
        num_needed, hits = start.num_new_blocks + sum(map(self._num_next_blocks, ahead)), start.all_hits
        if slots_short > 0 or Forecast(self._pool, hits).num_available < num_needed:
            candidates = self._candidates(waiter)
            is_coming = bool(candidates) and self._make_room(candidates, num_needed, slots_short, hits)
            return "slot" if slots_short > 0 else "blocks", is_coming
        self._grant(waiter, start)
        return None, False

    def _num_next_blocks(self, resident: Residency) -> int:
        """The most that `grow` could preempt for: those of its next chunks, or one for each table."""
        paging, lease = self._paging, resident.lease
        if lease.length * self._block_size >= resident.stop:
            return 0
        if lease.length * self._block_size >= resident.prefill_stop:
            return paging.num_tables
        return max(lease.shortfall(paging.lengths(resident.computed, resident.prefill_stop)), paging.num_tables)

    def _candidates(self, waiter: Residency) -> list[Residency]:
        """The residents that may be preempted for it, with the first to go last."""
        may_preempt = waiter.ticket.may_preempt
        unfair = [r for r in self.shares.excess(waiter, self.residents) if not may_preempt(r.ticket)]
        return unfair + [r for r in self.residents if may_preempt(r.ticket)]

    def _can_follow(self, waiter: Residency, index: int, prompts: Sequence[Residency]) -> bool:
        """Whether a resident at least as urgent is about to publish the next block that the waiter needs.

        That resident may be behind the waiter in queue order, since requests do not pass the door in order.
        """
        stop = (index + 1) * self._block_size
        if waiter.keys is None or waiter.num_reusable_tokens < stop:
            return False
        return any(
            leader.keys is not None
            and leader.computed < stop <= leader.prefill_stop
            and leader.ticket.priority <= waiter.ticket.priority
            and leader.keys[index] == waiter.keys[index]
            for leader in prompts
        )

    def _grant(self, waiter: Residency, start: Start) -> None:
        ticket, num_cached = waiter.ticket, start.num_cached
        waiter.lease.begin(start.firsts, start.hits)
        waiter.lease.extend(start.lengths)
        waiter.num_published = num_cached // self._block_size
        waiter.planned = waiter.computed = start.position
        self._swap.restore(waiter, num_cached)
        _remove(self.waiting, waiter)
        insort(self.residents, waiter, key=_queue_order)
        self.shares.admitted(waiter)
        self.adapters.admitted(waiter)
        self._on_admitted(waiter)
        ticket.on_admitted(num_cached)
        self._emit(
            Admitted(
                ticket.request_id,
                num_tokens=waiter.prefill_stop,
                num_cached_tokens=num_cached,
                num_restored_tokens=start.position - num_cached,
                replica=self._replica,
                serial=ticket.serial,
            )
        )

    def _make_room(
        self, candidates: Sequence[Residency], num_blocks: int, num_slots: int = 0, wanted: Sequence[int] = ()
    ) -> bool:
        """Preempt candidates, last first, until this many blocks and slots will be free.

        Room that is already on its way back counts. If even all the candidates would not be enough, this
        preempts none and returns False.
        """
        forecast = Forecast(self._pool, wanted)
        leaving = [r.lease for r in self.residents if not r.alive]
        num_slots -= len(leaving)
        for lease in leaving + self._in_flight.closed_leases():
            forecast.release(lease.blocks)

        remaining = [r for r in candidates if r.alive]
        victims: list[Residency] = []
        while forecast.num_available < num_blocks or len(victims) < num_slots:
            if not remaining:
                return False
            victims.append(remaining.pop())
            forecast.release(victims[-1].lease.blocks)

        for victim in victims:
            self._preempt(victim)
        return True

    def _preempt(self, victim: Residency) -> None:
        ticket, is_swapped = victim.ticket, self._swap.save(victim)
        ticket.num_preemptions += 1
        self._emit(Preempted(ticket.request_id, is_swapped, self._replica, ticket.serial))
        self.evict(victim)
