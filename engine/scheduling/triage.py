"""Triage: after a step takes the device down, find out whether a request, a size or the device is at fault.

1. Every row of the step becomes a suspect, and is retried like anybody else. Passing clears it.
2. A suspect that fails there again gets steps to itself.
3. One that then fails twice more is blamed, but only once a probe has passed on the new device.

A step may only have been too large, and the kernel's out-of-memory kill looks like any other crash. So steps
shrink, and a failure counts towards blame only when the step cannot be made smaller. If a suspect's client
leaves, its record is *shelved* under its fingerprint, and resumed when the request is sent again.

KV that outlived a worker may itself be the cause. So it is all dropped at step 2, and whenever a probe fails.
"""

from collections.abc import Callable, Sequence

import attrs

from creche.engine.device.protocol import DeviceInfo, Fault, Opening, Row, RowResult
from creche.engine.events import Blamed, DeviceFailed, Observer, SuspectLeft
from creche.engine.options import Options
from creche.engine.scheduling.probes import probes_for
from creche.engine.scheduling.residency import Residency, Ticket

MARGIN_TOKENS = 8  # a suspect is watched this far past its failure, in case it fails at every token
SHRINK_BY = 8  # steep, since a step that is still too large costs a restart, and one too small costs little
MAX_SHELVED = 1024
CALM_STEPS = 10_000  # after this many steps without shrinking, the limit grows at full pace again


@attrs.define
class _Charge:
    """What one failure cost its replica: a restart. All the rows of the step share it."""

    refund: Callable[[], None] | None  # None once it has been given back

    def settle(self) -> None:
        if self.refund is not None:
            self.refund()
            self.refund = None


@attrs.define
class _Suspicion:
    start: int  # the positions of the row that failed
    stop: int
    charges: list[_Charge] = attrs.Factory(list)  # one for each failure
    num_failures_alone: int = 0  # in isolation, and in a step of one token or one whole prompt
    passed: bool = False  # it has since got past the row that failed
    guilty: bool = False

    @property
    def num_failures(self) -> int:
        return len(self.charges)

    @property
    def isolated(self) -> bool:
        return self.num_failures >= 2


class StepLimit:
    """The most tokens in a step. It falls at once and grows back by doubling.

    It grows more slowly after each failure that suggests a real limit on size: memory ran out, or no step as
    large had passed since the limit last fell. Other failures may be chance, so they do not slow its growth.
    """

    def __init__(self, options: Options) -> None:
        self._ceiling = options.max_num_batched_tokens
        self._safe_s = options.step_timeout / 4
        self.restore()

    def restore(self) -> None:
        self.num_tokens = self._ceiling
        self._patience = 0  # full steps that must pass before each doubling
        self._num_passed = self._num_calm = self._largest_passed = 0

    def shrink(self, num_tokens: int, *, lacked_memory: bool) -> None:
        is_ceiling = lacked_memory or num_tokens > self._largest_passed
        self.num_tokens = max(min(num_tokens, self.num_tokens) // SHRINK_BY, 1)
        self._patience = max(min(self._patience * 8, CALM_STEPS), 1) if is_ceiling else 1
        self._num_passed = self._num_calm = self._largest_passed = 0

    def relent(self) -> None:
        """Go back to doubling after each full step, since the cause of the failures may have gone."""
        self._patience = min(self._patience, 1)

    def observe(self, num_tokens: int, duration_s: float) -> None:
        self._num_calm += 1
        if self._num_calm > CALM_STEPS:
            self.relent()
        if duration_s >= self._safe_s:  # a larger step would come too near the timeout
            return
        self._largest_passed = max(self._largest_passed, num_tokens)
        if num_tokens >= self.num_tokens:
            self._num_passed += 1
            if self._num_passed >= self._patience:
                self.num_tokens, self._num_passed = min(2 * self.num_tokens, self._ceiling), 0


class Triage:
    def __init__(
        self, options: Options, device: DeviceInfo, emit: Observer, refund_restart: Callable[[bool], None]
    ) -> None:
        self._replica = device.replica
        # Not `Paging.longest`: a probe holds all its blocks in every table, and gives none back.
        num_pool_tokens = device.num_blocks // len(device.spans) * options.block_size
        max_length = min(options.max_model_len or num_pool_tokens, num_pool_tokens)
        self._canary, self._rehearsal = probes_for(device, max_length)
        self._emit = emit
        self._refund_restart = refund_restart
        self._suspects: dict[Ticket, _Suspicion] = {}
        self._shelved: dict[bytes, _Suspicion] = {}  # by fingerprint, oldest first
        self.limit = StepLimit(options)
        self.probe: Opening | None = None  # what a new device must pass before any other step
        self._is_fruitless = False  # no request has had a token since the last failure

    def device_failed(self, fault: Fault, rows: Sequence[tuple[Ticket, Row]]) -> DeviceFailed:
        """Record a failure against each row, and choose the next probe and the limit on a step's size.

        `rows` are those of the running step and those with a deferred mask, even if their requests have left.
        """
        keeps_kv = fault.kept_kv and self.probe is None
        if self.probe is not None:  # the device failed before passing its probe, so no request is at fault
            self._suspects.clear()
        self.probe = self._rehearsal if self._is_fruitless else self._canary
        self._is_fruitless = True

        num_tokens = sum(row.stop - row.start for _, row in rows)
        may_be_too_large = fault.kind == "out of memory" and min(num_tokens, self.limit.num_tokens) > 1
        repeated = alone = False
        charge = _Charge(lambda: self._refund_restart(repeated))
        for ticket, row in rows:
            if ticket.retired:  # any record of it was shelved when it left
                self.joined(ticket)
            suspicion = self._suspects.get(ticket)
            if suspicion is not None and row.stop <= suspicion.start and may_be_too_large:
                # Smaller steps may pass. Keep the record of the later position, which this would replace.
                continue
            if suspicion is None or row.stop <= suspicion.start:
                suspicion = self._suspects[ticket] = _Suspicion(row.start, row.stop)
            repeated |= suspicion.num_failures > 0
            alone = suspicion.isolated and len(rows) == 1
            suspicion.start, suspicion.stop, suspicion.passed = row.start, row.stop, False
            suspicion.charges.append(charge)
            keeps_kv &= suspicion.num_failures != 2
            suspicion.num_failures_alone += alone and (num_tokens == 1 or ticket.is_whole)
        if not alone and num_tokens > 1 and (repeated or fault.kind != "crash"):
            self.limit.shrink(num_tokens, lacked_memory=fault.kind == "out of memory")
        shapes = tuple((ticket.request_id, row.start, row.stop) for ticket, row in rows)
        return DeviceFailed(
            fault.kind, fault.detail, shapes, diagnosing=repeated, replica=self._replica, kept_kv=keeps_kv
        )

    def device_proved(self) -> None:
        """The new device has passed its probe, so suspects can be blamed for the failures before it."""
        self.probe = None
        for ticket, suspicion in list(self._suspects.items()):
            suspicion.guilty = suspicion.num_failures_alone >= 2
            if ticket.retired:
                self.left(ticket)
            else:
                self._judge(ticket, suspicion)

    def joined(self, ticket: Ticket) -> None:
        """Resume the shelved record of an earlier suspect with the same fingerprint, if there is one."""
        for key in ticket.fingerprint.keys if self._shelved else ():
            if ticket not in self._suspects and key in self._shelved:
                self._suspects[ticket] = self._shelved.pop(key)
                self._judge(ticket, self._suspects[ticket])

    def forget_shelved(self) -> None:
        self._shelved.clear()

    def num_failures_like(self, ticket: Ticket) -> int:
        """How often the device has failed on this choice's prompt, unless it has since got past that place."""
        prompt = ticket.fingerprint.of_prompt
        records = [record for other, record in self._suspects.items() if other.fingerprint.of_prompt == prompt]
        records += filter(None, map(self._shelved.get, ticket.fingerprint.keys))
        return max((record.num_failures for record in records if not record.passed), default=0)

    def hand_over(self, ticket: Ticket, other: "Triage") -> None:
        """A suspect that moves to another replica takes its record along."""
        if suspicion := self._suspects.pop(ticket, None):
            other._suspects[ticket] = suspicion

    def is_suspect(self, ticket: Ticket) -> bool:
        return ticket in self._suspects

    def is_isolated(self, ticket: Ticket) -> bool:
        return ticket in self._suspects and self._suspects[ticket].isolated

    def isolated_row(self, ready: Sequence[Residency]) -> tuple[Residency, int] | None:
        """The suspect that gets the next step to itself, if any, and the most tokens that it may compute."""
        for residency in ready if self._suspects else ():
            suspicion = self._suspects.get(residency.ticket)
            if suspicion is not None and suspicion.isolated:
                # Whole chunks up to where it failed, and from there a fraction of the row that did.
                small = max((suspicion.stop - suspicion.start) // SHRINK_BY, 1)
                return residency, min(self.limit.num_tokens, max(suspicion.start - residency.planned, small))
        return None

    def advanced(self, ticket: Ticket, result: RowResult) -> None:
        if result.token_ids or result.vector:
            self._is_fruitless = False
        if self._suspects and (suspicion := self._suspects.get(ticket)):
            suspicion.passed = result.position >= suspicion.stop
            if result.position >= suspicion.stop + MARGIN_TOKENS:
                del self._suspects[ticket]

    def left(self, ticket: Ticket) -> None:
        suspicion = self._suspects.pop(ticket, None)
        if suspicion is None or suspicion.passed:
            return
        self.limit.relent()
        for charge in suspicion.charges:
            charge.settle()
        self._emit(SuspectLeft(ticket.request_id, suspicion.num_failures))
        self._shelved[ticket.fingerprint.up_to(suspicion.stop)] = suspicion
        if len(self._shelved) > MAX_SHELVED:
            del self._shelved[next(iter(self._shelved))]

    def _judge(self, ticket: Ticket, suspicion: _Suspicion) -> None:
        if suspicion.guilty and not ticket.request_scope.cancel_called:
            self.limit.restore()
            self._emit(Blamed(ticket.request_id, self._replica))
            ticket.blame(ticket.fingerprint.up_to(suspicion.stop))
