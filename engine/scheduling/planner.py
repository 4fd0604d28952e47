"""The planner: decides what to send to the device, and applies what comes back.

It is synchronous, with no trio, clock or torch, so a test can drive it one call at a time.
"""

from collections.abc import Callable
from hashlib import sha256
from itertools import count
from math import ceil

import attrs

from creche.engine.device.protocol import (
    Answer,
    Close,
    Command,
    Compile,
    Copied,
    DeviceInfo,
    Fault,
    MaskReady,
    Opening,
    Row,
    RowResult,
    Step,
    StepResult,
    Withdraw,
)
from creche.engine.events import Observer, Stepped
from creche.engine.memory.lease import Lease
from creche.engine.memory.paging import Paging
from creche.engine.memory.pool import BlockPool
from creche.engine.options import Options
from creche.engine.scheduling import probes
from creche.engine.scheduling.batching import Batcher, StepPlan
from creche.engine.scheduling.costs import CostModel
from creche.engine.scheduling.drafts import DraftBudget
from creche.engine.scheduling.in_flight import InFlight, Pending
from creche.engine.scheduling.residency import Residency, Scope, Ticket
from creche.engine.scheduling.roster import Roster
from creche.engine.scheduling.swap import SwapSpace
from creche.engine.scheduling.triage import Triage


class Planner:
    def __init__(
        self,
        options: Options,
        device: DeviceInfo,
        emit: Observer,
        refund_restart: Callable[[bool], None] = lambda was_diagnosis: None,
    ) -> None:
        """`refund_restart` is called for each failure that turns out to be a request's, not the device's."""
        self._options = options
        self._emit = emit
        self._replica = device.replica
        self._in_flight = InFlight()
        self._costs = CostModel(device.speed)
        self.paging = paging = Paging.of(options, device.spans)
        self._batcher = Batcher(options, self._costs, paging)
        self.pool = BlockPool(device.num_blocks, keep_cached=options.enable_prefix_caching)
        self.swap = SwapSpace(device.num_host_blocks, paging, self._in_flight)
        self.roster = Roster(
            options,
            pool=self.pool,
            paging=paging,
            swap=self.swap,
            in_flight=self._in_flight,
            emit=emit,
            on_admitted=self._compile_grammar,
            replica=device.replica,
        )
        self.triage = Triage(options, device, emit, refund_restart)
        self._drafts = DraftBudget(device.max_draft_lines, self._costs, self.roster, self.triage.is_suspect)
        self._step_numbers = count(1)
        self._opened: dict[int, Residency] = {}  # by id: the residencies that the device has been told of
        self._closed: list[int] = []  # the ids of those that have left since the last plan
        self._num_compiles = 0  # `Compile` commands that have not been answered
        self._deferred: dict[int, tuple[Ticket, Row]] = {}  # rows whose masks the device is still working on
        self._urgent_arrival = False  # one that may preempt a resident has joined since the last plan
        self._withdrawing = False  # no step is planned until every withdrawn one has been answered
        self.frozen = False  # no step is planned while this is set

    @property
    def is_idle(self) -> bool:
        return self._in_flight.oldest is None

    @property
    def max_step_tokens(self) -> int:
        """The most tokens in a step. Triage may lower it for a while after the device has failed."""
        return self.triage.limit.num_tokens

    def share_key(self, ticket: Ticket) -> bytes | None:
        """The same for choices that may share prefixes, until the prefix cache is reset."""
        if ticket.cache_group is None:
            return None
        return sha256(
            b"%d %d %s" % (self.roster.num_resets, ticket.cache_group, ticket.input.namespace)
        ).digest()

    def join(
        self, ticket: Ticket, opening: Opening, scope: Scope, deliver: Callable[[RowResult], None]
    ) -> Residency:
        """Queue a residency. It gets an empty lease at once, so `leave` is valid at any later moment."""
        token_ids = list(opening.token_ids)
        residency = Residency(
            id=opening.residency_id,
            ticket=ticket,
            opening=opening,
            scope=scope,
            lease=Lease(self.pool, self.paging.num_tables),
            deliver=deliver,
            token_ids=token_ids,
            keys=ticket.prefix_keys(token_ids, self._options.block_size),
            prefill_stop=len(token_ids),
            stop=opening.recipe.max_length - 1,
            awaits_mask=opening.has_grammar,
        )
        self.roster.join(residency)
        self.triage.joined(ticket)
        if any(ticket.may_preempt(resident.ticket) for resident in self.roster.residents):
            self._urgent_arrival = True
        return residency

    def leave(self, residency: Residency) -> None:
        residency.ended = True
        self.roster.leave(residency)
        residency.lease.close()
        if self._opened.pop(residency.id, None) is not None:
            self._closed.append(residency.id)

    def retire(self, ticket: Ticket) -> None:
        ticket.retired = True
        self.swap.drop(ticket)
        self.triage.left(ticket)

    def plan(self) -> list[Command]:
        """Everything that should be sent to the device now."""
        in_flight = self._in_flight
        if self._closed:
            in_flight.notify(Close(tuple(self._closed)))
            self._closed.clear()
        if self._urgent_arrival or self.frozen:
            self._urgent_arrival = False
            self._batcher.prefill_next = True
            if in_flight.num_steps and not self._withdrawing:
                self._withdrawing = True
                in_flight.notify(Withdraw())
        self._plan_steps()
        # One piece at a time, so that steps go between them.
        if not (in_flight.has_fill or self.frozen or self.triage.probe) and (
            fill := self.roster.adapters.next_fill()
        ):
            in_flight.send(Pending(fill, leases=()))
            self._plan_steps()  # the piece may have been an adapter's last
        return in_flight.take_unsent()

    def apply(self, answer: Answer) -> None:
        match answer:
            case StepResult():
                self._apply_step(self._in_flight.finish_oldest(), answer)
            case Copied():
                if swapped := self._in_flight.finish_oldest().swapped:
                    swapped.complete = True
            case MaskReady():
                if self._deferred.pop(answer.residency_id, None) is None:
                    self._num_compiles -= 1
                if residency := self._opened.get(answer.residency_id):
                    residency.awaits_mask = False

    def fail(self, fault: Fault) -> bool:
        """Handle the device's death. Returns whether it was running a request that was already a suspect."""
        at_work: dict[Ticket, Row] = {}
        if running := self._in_flight.oldest:
            at_work = {residency.ticket: residency.extent_of(row) for residency, row in running.rows}
        at_work.update(self._deferred.values())
        failure = self.triage.device_failed(fault, list(at_work.items()))
        serials = {r.ticket.serial for r in (*self.roster.residents, *self.roster.waiting)}
        self._emit(attrs.evolve(failure, serials=tuple(sorted(serials))))
        if failure.kept_kv:
            self._keep_confirmed()
        else:
            self.forget_device()
        return failure.diagnosing

    def forget_device(self) -> None:
        """Forget a dead device and all its KV. Every resident queues again, from its transcript."""
        self._forget_commands()
        for resident in self.roster.residents:
            if resident.alive:
                self.roster.evict(resident)
        self.swap.forget()
        self.pool.forget()

    def start_afresh(self) -> None:
        """Forget a device that was recalled for new weights. Its cached blocks are keyed by the old ones."""
        self._forget_commands()
        self.triage.forget_shelved()
        for resident in self.roster.residents:  # admitted since the recall, so with nothing computed
            if resident.alive:
                self.roster.evict(resident)

    def _keep_confirmed(self) -> None:
        """Keep the KV that a dead device had confirmed. What it was still asked for may be half written."""
        unrestored = set(self._in_flight.unrestored_leases())
        self._forget_commands()
        for resident in self.roster.residents:
            # A step overwrites a recurrent state. Its last snapshot is sound, and the prefix cache may have it.
            if resident.alive and (resident.lease in unrestored or self.paging.has_state):
                self.roster.evict(resident)
            else:
                resident.rewind()
        self.swap.drop_incomplete()

    def _forget_commands(self) -> None:
        self._in_flight.abandon()
        self.roster.adapters.forget_device()
        self._opened.clear()
        self._closed.clear()
        self._num_compiles = 0
        self._deferred.clear()
        self._withdrawing = False

    def _plan_steps(self) -> None:
        while not self._withdrawing and self._in_flight.num_steps < self._options.depth and self._plan_step():
            pass

    def _plan_step(self) -> bool:
        # Wait until every evicted residency has queued again, or those behind it could take its place.
        if self.frozen or self.roster.evicted:
            return False
        if (probe := self.triage.probe) is not None:
            self._send_probe(probe)
            return False
        # Send no step while an isolated suspect's mask is being computed: that too gets the device to itself.
        if any(self.triage.is_isolated(ticket) for ticket, _ in self._deferred.values()) or not self._admit():
            return False
        ready, max_tokens = self.roster.grow(), self.max_step_tokens
        if isolated := self.triage.isolated_row(ready):
            ready, max_tokens = [isolated[0]], isolated[1]
        plan = self._batcher.plan_step(ready, max_tokens)
        if plan.rows:
            self._send_step(plan)
        return bool(plan.rows)

    def _admit(self) -> bool:
        """Admit the waiters that fit. Returns False if no step may be sent yet."""
        if self._num_compiles + len(self._deferred) > self._options.num_slots:
            # The device is still working on grammars for requests that have left. Admit nobody until it has
            # caught up, so that such work cannot pile up.
            return True
        return self.roster.admit(self._batcher.max_num_prefill_tokens)

    def _compile_grammar(self, admitted: Residency) -> None:
        if admitted.awaits_mask:
            self._opened[admitted.id] = admitted
            self._num_compiles += 1
            self._in_flight.notify(Compile(admitted.opening))

    def _send_step(self, plan: StepPlan) -> None:
        number = next(self._step_numbers)
        residencies, rows, openings = [], [], []
        drafts = self._drafts.allot(plan, self._batcher.work_budget)
        for residency, stop in plan.rows:
            if residency.id not in self._opened:
                self._opened[residency.id] = residency
                openings.append(residency.opening)
            residency.last_step = number
            residencies.append(residency)
            rows.append(residency.next_row(stop, *drafts.get(residency, ())))
        step = Step(tuple(rows), tuple(openings), expected_ms=ceil(1000 * self._costs.duration_s(plan.work)))
        leases = [residency.lease for residency in residencies]
        self._in_flight.send(Pending(step, leases, residencies=residencies, work=plan.work))

    def _send_probe(self, probe: Opening) -> None:
        lengths = [self.paging.num_blocks(probes.num_positions(probe))] * self.paging.num_tables
        if self.pool.num_available < sum(lengths):
            self.roster.spare(sum(lengths))
        elif self.is_idle:
            lease = Lease(self.pool, self.paging.num_tables)
            lease.extend(lengths)
            for step in probes.steps_of(probe, lease.blocks):
                self._in_flight.send(Pending(step, [lease]))
            lease.close()  # the steps have borrowed it, so its blocks go back after the last answer

    def _apply_step(self, pending: Pending, answer: StepResult) -> None:
        self._withdrawing &= self._in_flight.num_steps > 0
        if not pending.residencies:  # a probe's step
            if (probe := self.triage.probe) is not None and probes.has_passed(answer.rows):
                self._closed.append(probe.residency_id)
                self.triage.device_proved()
                for resident in self.roster.residents:  # any are from before the restart
                    self._compile_grammar(resident)
            return
        for result in answer.rows:
            residency = self._opened.get(result.residency_id)
            if residency is not None and residency.alive:
                self._advance(residency, result)
        deferred = set(answer.deferred)
        for residency, row in pending.rows:
            # If the row fell short, as a withdrawn or deferred one does, the device skips the residency's later
            # rows. So plan again from where it got to.
            if row.start <= residency.computed - residency.num_accepted < row.stop:
                residency.planned = residency.computed
            residency.draft_room -= row.draft_room
            if residency.id in deferred:
                self._deferred[residency.id] = residency.ticket, residency.extent_of(row)
                residency.awaits_mask = True
        if answer.rows:
            self._account(pending, answer)

    def _advance(self, residency: Residency, result: RowResult) -> None:
        residency.ended = result.finish_reason is not None or result.error is not None
        if result.error is None:
            size, before = self._options.block_size, residency.computed
            residency.computed = result.position
            residency.token_ids += result.token_ids
            if result.num_drafted:
                residency.planned += result.num_accepted
                residency.num_accepted += result.num_accepted
            self.triage.advanced(residency.ticket, result)
            self.roster.shares.charge(residency)
            self._publish(residency)
            if (residency.computed - 1) // size > (before - 1) // size:  # it has entered another block
                residency.lease.trim(self.paging.first_kept(residency.computed))
        if result.token_ids or result.prompt_logprobs or residency.ended:
            residency.deliver(result)

    def _publish(self, residency: Residency) -> None:
        """Offer the prefix cache each block that results have newly confirmed to be full."""
        if residency.keys is not None:
            while (index := residency.num_published) < residency.computed // self._options.block_size:
                for number, table in enumerate(residency.lease.tables):
                    if (block := table[index]) is not None:
                        self.pool.publish(block, residency.keys.in_table(number, index))
                residency.num_published += 1

    def _account(self, pending: Pending, answer: StepResult) -> None:
        budgets = {row.residency_id: row.stop - row.start for _, row in pending.rows}
        drafted = [result for result in answer.rows if result.num_drafted]
        num_tokens = sum([budgets[result.residency_id] + result.num_drafted for result in answer.rows])
        if len(answer.rows) == len(budgets):  # else the step did less work than was planned
            draft_work = sum(r.num_drafted * self._costs.token_work(r.position) for r in drafted)
            self._costs.observe(pending.work + draft_work, answer.duration_s)
        self.triage.limit.observe(num_tokens, answer.duration_s)
        drafts = tuple((result.num_drafted, result.num_accepted) for result in drafted)
        self._emit(Stepped(len(answer.rows), num_tokens, answer.duration_s, drafts, self._replica))
