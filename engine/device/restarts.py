"""How often the device may be replaced before the engine gives up."""

import math

from creche.engine.options import Options
from creche.nursery import Restarts

MAX_DIAGNOSIS_RESTARTS = 64
MIN_ALLOWANCE_S = 3.0


class DeviceRestarts:
    """Two budgets of restarts: one for the device's own failures, and one for diagnosing poison.

    They are separate so that retrying a suspect does not use up `--max-restarts`.
    """

    def __init__(self, options: Options) -> None:
        self._limit = options.max_restarts
        slowest_s = max(options.step_timeout, options.placement_timeout if options.uses_ray else 0)
        # The window is long enough that failures which each take a whole timeout can still exhaust the budget.
        window_s = 300 + 2 * options.max_restarts * slowest_s
        self._device = Restarts(options.max_restarts, window_s)
        self._diagnosis = Restarts(MAX_DIAGNOSIS_RESTARTS, window_s, backoff_s=0.0)
        self._next = self._device  # the budget that pays for the next restart
        self.num_failed_starts = 0  # in a row

    @property
    def min_allowance_s(self) -> float:
        """The least time that the watchdog gives a step.

        It doubles with each further restart that no request explains, and has no end once the budget is used
        up. So only a step that outlasts the whole of `--step-timeout` can make a stalling machine give up.
        """
        num_spent = self._device.num_spent
        if num_spent >= self._limit:
            return math.inf
        return MIN_ALLOWANCE_S * 2.0 ** min(max(num_spent - 1, 0), 32)

    def renew(self) -> None:
        """Called when an operator brings back a replica that had used up its restarts."""
        self._device.refund(self._limit)
        self._diagnosis.refund(MAX_DIAGNOSIS_RESTARTS)
        self.num_failed_starts = 0

    def charge_next_to_diagnosis(self) -> None:
        """Called when the device failed while running a request that was already a suspect."""
        self._next = self._diagnosis

    def refund(self, was_diagnosis: bool) -> None:
        """Give back a restart that a suspect caused, once it has been blamed or has left."""
        (self._diagnosis if was_diagnosis else self._device).refund(1)

    def spend(self) -> float | None:
        """How long to wait before restarting, or None to give up."""
        budget, self._next = self._next, self._device
        # Consecutive failed starts are counted apart from the window, which slow ones might never fill.
        return None if self.num_failed_starts > self._limit else budget.spend()
