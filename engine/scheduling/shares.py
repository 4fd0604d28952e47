"""Fair shares: whose waiter is admitted next, and whose residents make room for it.

Each tenant has a clock, which counts the tokens computed for it, over its weight. The tenant that is furthest
behind goes next, and its own requests go in queue order. A tenant that starts to wait has its clock moved up to
those of the others that wait, so it saves up nothing while it is idle.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate

from creche.engine.scheduling.residency import Account, Residency

# A resident counts as this many tokens before it has had any. Otherwise the tenant that is behind would take
# every slot that came free at one moment.
ADVANCE_TOKENS = 64
MAX_ACCOUNTS = 256  # busy tenants beyond these share one more, since each admission looks at all of them


def _standing(account: Account) -> float:
    return account.clock + ADVANCE_TOKENS * account.num_residents / account.weight


class Shares:
    def __init__(self) -> None:
        self._accounts: dict[str | None, Account] = {}
        self._now = 0.0
        self.promised: Account | None = None  # residents are leaving to make room for it, so it goes first

    def joined(self, residency: Residency) -> None:
        residency.account = account = self._account_of(residency.ticket.tenant)
        account.weight = residency.ticket.weight
        if not account.num_waiting:
            # Those that have had nothing yet are left out, or a stream of new names would stop the clock.
            accounts = self._accounts.values()
            waiting = [other.clock for other in accounts if other.num_waiting and other.has_been_served]
            self._now = max(self._now, min(waiting) if waiting else max(other.clock for other in accounts))
            account.clock = max(account.clock, self._now)
        account.num_waiting += 1

    def admitted(self, residency: Residency) -> None:
        residency.account.num_waiting -= 1
        residency.account.num_residents += 1
        residency.ticket.num_charged = max(residency.ticket.num_charged, residency.computed)
        self.promised = None

    def left(self, residency: Residency, *, was_resident: bool) -> None:
        residency.account.num_residents -= was_resident
        residency.account.num_waiting -= not was_resident

    def charge(self, residency: Residency) -> None:
        """Count the positions that it has newly computed."""
        ticket, account = residency.ticket, residency.account
        if residency.computed > ticket.num_charged:
            account.clock += (residency.computed - ticket.num_charged) / account.weight
            account.has_been_served, ticket.num_charged = True, residency.computed

    def in_turn(self, waiting: Sequence[Residency], num_in_queue: int) -> Iterator[Residency]:
        """These waiters, given in queue order, in the order to try them. Each may be admitted meanwhile.

        A tenant's next waiter passes no other tenant's that is more urgent, which could preempt it at once.
        """
        if not waiting or waiting[0].account.num_waiting == num_in_queue:
            yield from tuple(waiting)
            return
        queues: defaultdict[Account, deque[Residency]] = defaultdict(deque)
        for waiter in waiting:
            queues[waiter.account].append(waiter)
        while queues:
            heads = sorted((queue[0] for queue in queues.values()), key=lambda r: r.ticket.queue_order)
            most_urgent = accumulate((head.ticket.priority for head in heads), min)
            rivals = [
                h.account for h, best in zip(heads, most_urgent, strict=True) if h.ticket.priority == best
            ]
            account = self.promised if self.promised and self.promised in queues else min(rivals, key=_standing)
            yield queues[account].popleft()
            if not queues[account]:
                del queues[account]

    def excess(self, waiter: Residency, residents: Sequence[Residency]) -> list[Residency]:
        """The residents that the waiter may preempt for fairness, with the first to go last.

        Their tenant is ahead of the waiter's, and keeps at least as many slots for its weight. Each has had a
        token since it was admitted, so preemptions cannot go round in a circle with nothing computed.
        """
        ours = waiter.account
        if ours.num_residents == len(residents):
            return []
        wanted, standing = (ours.num_residents + 1) / ours.weight, _standing(ours)
        num_before: defaultdict[Account, int] = defaultdict(int)
        found = []
        for resident in residents:
            theirs = resident.account
            kept = num_before[theirs] / theirs.weight
            has_advanced = len(resident.token_ids) > resident.prefill_stop
            is_rival = resident.ticket.priority >= waiter.ticket.priority and _standing(theirs) > standing
            if kept >= wanted and has_advanced and is_rival:
                found.append((kept, resident))
            num_before[theirs] += resident.alive
        return [resident for _, resident in sorted(found, key=lambda pair: pair[0])]

    def _account_of(self, tenant: str) -> Account:
        if tenant not in self._accounts and len(self._accounts) >= MAX_ACCOUNTS:
            self._accounts = {name: a for name, a in self._accounts.items() if a.num_waiting or a.num_residents}
        has_own = tenant in self._accounts or len(self._accounts) < MAX_ACCOUNTS
        return self._accounts.setdefault(tenant if has_own else None, Account())
