"""While two tenants both have requests waiting, they get tokens in proportion to their weights.

A bug that breaks this changes no answer, only who waits.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import combinations

from creche.engine.options import Options
from creche.engine.scheduling.residency import Residency, Ticket
from creche.engine.scheduling.shares import ADVANCE_TOKENS
from creche.fuzz.simulator.journal import Journal


class Fairness:
    """For one replica. It stops checking once it has seen a priority or an adapter, which change the order."""

    def __init__(self, options: Options, journal: Journal) -> None:
        self._num_slots = options.num_slots
        self._journal = journal
        self._is_on = True
        self._longest = 0
        self._reached: Counter[Ticket] = Counter()
        self._served: dict[str, float] = {}  # tokens over weight
        self._leads: dict[tuple[str, str], float] = {}  # how far the first was ahead when both began to wait

    def admitted(self, residency: Residency) -> None:
        ticket = residency.ticket
        self._reached[ticket] = max(self._reached[ticket], residency.computed)
        self._longest = max(self._longest, residency.stop)
        self._is_on &= ticket.priority == 0 and ticket.adapter is None

    def computed(self, ticket: Ticket, position: int) -> None:
        num_new = max(position - self._reached[ticket], 0)
        self._reached[ticket] += num_new
        self._served[ticket.tenant] = self._served.get(ticket.tenant, 0) + num_new / ticket.weight

    def check(self, waiting: Iterable[Residency]) -> None:
        if not self._is_on or len(self._served) < 2:
            return
        leads = {}
        for pair in combinations(sorted({residency.ticket.tenant for residency in waiting}), 2):
            lead = self._served.get(pair[0], 0) - self._served.get(pair[1], 0)
            leads[pair] = self._leads.get(pair, lead)
            # Either may have been ahead by all that a full batch can still compute, and may end as far behind.
            if abs(lead - leads[pair]) > 2 * self._num_slots * (self._longest + ADVANCE_TOKENS):
                self._journal.violate("a tenant got more than its share", f"{pair}: {lead - leads[pair]:.0f}")
        self._leads = leads
