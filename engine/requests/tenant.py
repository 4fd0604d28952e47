"""Whom a request is for, as far as fairness goes."""

import attrs

from creche.engine import checks
from creche.engine.errors import InvalidRequestError


@attrs.frozen
class Tenant:
    """Requests with the same `name` share one part of the device's time and of the queue."""

    name: str = attrs.field(default="default", validator=checks.text(128))
    # Busy tenants get tokens, and room in a full queue, in proportion to this.
    weight: float = attrs.field(default=1.0, validator=checks.number(0.001, 1000))
    # A request with a lower priority than this is refused.
    most_urgent: int | None = attrs.field(default=None, validator=checks.integer(-(2**31), 0))
    # The most of `max_num_queued_reqs` that it may hold, even while the rest is empty.
    queue_share: float = attrs.field(default=1.0, validator=checks.number(0, 1, above=True))

    @staticmethod
    def refusal(name: str, problem: str) -> Exception:
        return InvalidRequestError(f"a tenant's {name} {problem}", "tenant")

    def room_in(self, queue_size: int) -> int:
        """The most choices that it may have in a queue of this size."""
        return max(int(self.queue_share * queue_size), 1)


def as_tenant(tenant: str | Tenant | None) -> Tenant:
    return tenant if isinstance(tenant, Tenant) else Tenant() if tenant is None else Tenant(tenant)
