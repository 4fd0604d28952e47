"""Room in the queue, counted in choices, and whose it is once it runs out.

A tenant may fill whatever is empty, up to its `queue_share`. In a full queue, each has a right to a part in
proportion to its weight. One that is under its part still gets in, at the cost of one that is over.
"""

from collections import Counter

from creche.engine.errors import OverloadedError, OverShareError
from creche.engine.requests.tenant import Tenant


class Room:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._num_held = 0
        self._num_promised = 0  # to requests at the door, beyond the limit
        self._counts: Counter[str] = Counter()  # held or promised, by tenant
        self._weights: dict[str, float] = {}

    def check(self, tenant: Tenant, num_choices: int) -> bool:
        """Raise if the request may not come in. Returns False if others would have to leave for it."""
        cap, own = tenant.room_in(self._limit), self._counts[tenant.name] + num_choices
        if not self.shortfall(num_choices) and own <= cap:
            return True
        is_alone = self._counts.keys() <= {tenant.name}
        if self.shortfall(num_choices) and (is_alone or self._num_promised + num_choices > self._limit):
            raise self.full()
        if own > min(cap, tenant.weight * self.part_per_weight(tenant)):
            raise over_share(tenant)
        return False

    def shortfall(self, num_choices: int) -> int:
        return max(self._num_held + num_choices - self._limit, 0)

    def part_per_weight(self, newcomer: Tenant) -> float:
        return self._limit / sum((self._weights | {newcomer.name: newcomer.weight}).values())

    def count_of(self, tenant: Tenant) -> int:
        return self._counts[tenant.name]

    def add(self, tenant: Tenant, num_choices: int, *, is_promise: bool = False) -> None:
        """A negative number gives room back."""
        self._num_promised += num_choices * is_promise
        self._num_held += num_choices * (not is_promise)
        self._counts[tenant.name] += num_choices
        self._weights[tenant.name] = tenant.weight
        if not self._counts[tenant.name]:
            del self._counts[tenant.name], self._weights[tenant.name]

    def full(self) -> OverloadedError:
        return OverloadedError(f"the queue is full (--max-num-queued-reqs is {self._limit}); try again shortly")


def over_share(tenant: Tenant) -> OverShareError:
    return OverShareError(f"the tenant {tenant.name!r} has more than its share of the queue; try again shortly")
