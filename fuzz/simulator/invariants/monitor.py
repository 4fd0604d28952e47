"""The invariants that hold at every step, checked by watching the step loop.

The monitor keeps its own record of what is in flight and who has left, and trusts none of the planner's.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from itertools import chain

from creche import events
from creche.engine.device.protocol import (
    Answer,
    Command,
    Compile,
    Copy,
    Fault,
    Fill,
    MaskReady,
    RowResult,
    Step,
    StepResult,
    Transfer,
    Withdraw,
)
from creche.engine.memory.lease import Lease
from creche.engine.options import Options
from creche.engine.scheduling.planner import Planner
from creche.engine.scheduling.probes import PROBES, REHEARSAL
from creche.engine.scheduling.residency import Residency, Ticket
from creche.engine.scheduling.watcher import Watcher
from creche.fuzz.simulator.invariants.fairness import Fairness
from creche.fuzz.simulator.invariants.order import QueueOrder
from creche.fuzz.simulator.invariants.shadow import ShadowCache
from creche.fuzz.simulator.invariants.withdrawals import Withdrawals
from creche.fuzz.simulator.journal import Journal

MAX_CRAMPED_STEPS = 200
MAX_IDLE_PREEMPTIONS = 200  # more than any scenario has slots


class Monitor(Watcher):
    """Watches one replica."""

    def __init__(
        self,
        options: Options,
        order: QueueOrder,
        cache: ShadowCache,
        withdrawals: Withdrawals,
        journal: Journal,
    ) -> None:
        self._order = order
        self._cache = cache
        self._withdrawals = withdrawals
        self._fairness = Fairness(options, journal)
        self._options = options
        self._journal = journal
        self._present: dict[int, Residency] = {}
        self._waiting: dict[int, Residency] = {}
        self._unseen: set[int] = set()  # residencies that no event has shown to be admitted
        self._in_flight: deque[tuple[Step | Transfer, list[Lease]]] = deque()
        self._num_withdrawn = 0  # steps in flight at the last withdrawal, and not yet answered
        self._num_cramped = 0  # consecutive steps that were limited to fewer tokens than there are residents
        self._num_idle_preemptions = 0  # since the device last computed a row
        self._may_lack_memory = False
        self._cancelled: set[int] = set()  # residents that were already cancelled when this plan began
        self._lengths: dict[int, list[int]] = {}  # of each residency's tables, when they were last looked at
        self._probe_blocks: list[int] = []
        self._tickets: set[Ticket] = set()
        self.fault = Fault("crash", "")  # the latest
        self._is_proven = True  # the device has computed a request's row since its last failure

    def started(self, planner: Planner) -> None:
        self._planner = planner

    def observe(self, event: events.Event) -> None:
        if isinstance(event, events.Admitted):
            (residency,) = [r for r in self._planner.roster.residents if r.id in self._unseen]
            self._unseen.remove(residency.id)
            self._order.admitted(event.request_id)
            self._fairness.admitted(residency)
            self._note_new_blocks()  # other residents may have evicted cached blocks just before
            cached, restored = event.num_cached_tokens, event.num_restored_tokens
            if problem := self._cache.check_admission(residency, cached, restored):
                self._journal.violate_at_end(problem, f"{event.request_id} found {cached} tokens")
            self._lengths[residency.id] = [cached // self._options.block_size] * len(residency.lease.tables)
            if any(residency.lease.firsts):
                source = "the swap space" if restored else "the cache"
                self._journal.reach(f"a window or a state was taken from {source}")
        elif isinstance(event, events.Preempted):
            self._note_preemption(event)
        elif isinstance(event, events.DeviceFailed):
            self._note_failure(event)

    def cache_was_reset(self) -> None:
        if self._planner.roster.residents:
            self._journal.reach("the cache was reset under running requests")
        self._cache.reset([ticket for ticket in self._tickets if ticket.swapped])

    def delivering(self, result: RowResult) -> None:
        residency = self._present.get(result.residency_id)
        if residency is None or _cancelled(residency):
            self._journal.violate("a result reached a closed lease", self._name(result.residency_id))

    def joined(self, residency: Residency) -> None:
        ticket = residency.ticket
        self._present[residency.id] = self._waiting[residency.id] = residency
        self._unseen.add(residency.id)
        self._tickets.add(ticket)
        self._order.joined(residency)
        if any(self._order.may_preempt(ticket, resident.ticket) for resident in self._planner.roster.residents):
            self._withdrawals.urgent_arrival(
                sent for sent, leases in self._in_flight if leases and isinstance(sent, Step)
            )

    def leaving(self, residency: Residency) -> None:
        del self._present[residency.id]
        self._unseen.discard(residency.id)
        self._lengths.pop(residency.id, None)
        self._cache.leave(residency)
        self._waiting.pop(residency.id, None)
        if any(residency.lease in leases for _, leases in self._in_flight):
            if residency.scope.cancel_called:
                self._journal.reach("preempted with a step in flight")
            elif residency.ticket.request_scope.cancel_called:
                self._journal.reach("cancelled with a step in flight")
        if residency.ticket.swapped and residency.ticket.request_scope.cancel_called:
            self._journal.reach("cancelled while swapped out")

    def planning(self) -> None:
        self._cancelled = {r.id for r in self._planner.roster.residents if _cancelled(r)}

    def planned(self, commands: Sequence[Command]) -> None:
        self._note_new_blocks()
        for command in commands:
            if isinstance(command, Step):
                self._check_step(command)
                self._check_recovery()
            elif isinstance(command, Transfer):
                self._in_flight.append((command, []))
            elif isinstance(command, Compile):
                rules = command.opening.recipe.steering
                if rules and len(command.opening.token_ids) > rules.num_prompt_tokens:
                    self._journal.reach("a grammar was resumed mid-answer")
            elif isinstance(command, Withdraw):
                self._num_withdrawn = sum(isinstance(sent, Step) for sent, _ in self._in_flight)
        self._check_admissions()  # a plan can admit without sending anything
        self._fairness.check(self._waiting.values())
        self._journal.note(commands, self._name)

    def applying(self, answer: Answer) -> None:
        self._check_blocks()
        self._check_spans()
        if not isinstance(answer, MaskReady):
            command, _ = self._in_flight.popleft()
            if isinstance(command, Step):
                self._withdrawals.answered(command)
        elif answer.residency_id not in self._present:
            self._journal.reach("left while its grammar compiled")
        if isinstance(answer, StepResult):
            self._journal.num_steps += 1
            if self._num_withdrawn:
                self._num_withdrawn -= 1
                self._journal.reach(
                    "a withdrawal crossed a running step" if answer.rows else "a step was withdrawn"
                )
            if any(
                row.residency_id not in self._present and row.residency_id not in PROBES for row in answer.rows
            ):
                self._journal.reach("a result came for a closed lease")
            if answer.deferred:
                self._journal.reach("a mask missed its step")
            for row in answer.rows:
                if row.num_drafted:
                    self._note_draft(row)
                if (residency := self._present.get(row.residency_id)) and residency.alive and row.error is None:
                    if self._cache.is_ahead(residency):
                        self._journal.violate("a block was published too early", residency.ticket.request_id)
                    self._cache.confirm(residency, row)
                    self._fairness.computed(residency.ticket, row.position)
                    self._is_proven, self._num_idle_preemptions = True, 0
        self._journal.note([answer], self._name)

    def failing(self, fault: Fault) -> None:
        self._check_blocks()
        if any(isinstance(command, Copy) for command, _ in self._in_flight):
            self._journal.reach("the worker died during a swap")
        if any(isinstance(command, Fill) for command, _ in self._in_flight):
            self._journal.reach("the worker died while an adapter was sent")
        self.fault = fault
        self._may_lack_memory |= fault.kind != "timeout"
        self.recalled()

    def recalled(self) -> None:
        self._in_flight.clear()
        self._withdrawals.device_failed()
        self._num_withdrawn = 0

    def weights_changed(self) -> None:
        if self._planner.pool.counts().cached:
            self._journal.reach("the weights changed with prefixes cached")
        self._cache.reset([])

    def _name(self, residency_id: int) -> str:
        residency = self._present.get(residency_id)
        return residency.ticket.request_id if residency else "probe" if residency_id in PROBES else "gone"

    def _note_draft(self, row: RowResult) -> None:
        if row.finish_reason and row.num_accepted < row.num_drafted:
            self._journal.reach("an answer ended inside a draft")
        elif row.num_accepted:
            is_whole = row.num_accepted == row.num_drafted
            self._journal.reach("a whole draft was accepted" if is_whole else "part of a draft was accepted")
        residency = self._present.get(row.residency_id)
        if residency and self._planner.paging.has_state and row.num_accepted < row.num_drafted:
            self._journal.reach("a recurrent state went back over a draft")
        if row.num_accepted and residency and residency.opening.recipe.steering:
            self._journal.reach("a steered row's draft was accepted")

    def _note_new_blocks(self) -> None:
        """Evict from the shadow cache each block that a lease has gained, other than as a cache hit."""
        for residency_id, lengths in self._lengths.items():
            for number, table in enumerate(self._present[residency_id].lease.tables):
                if len(table) > lengths[number]:
                    self._cache.reuse(table[lengths[number] :])
                    lengths[number] = len(table)

    def _note_preemption(self, event: events.Preempted) -> None:
        self._num_idle_preemptions += 1
        if self._num_idle_preemptions > MAX_IDLE_PREEMPTIONS:
            self._journal.violate("preemptions went round in a circle", event.request_id)
        if self._options.preemption_mode == "swap" and not event.swapped:
            own = [r for r in self._planner.roster.residents if r.ticket.request_id == event.request_id]
            if all(residency.computed for residency in own):
                self._journal.reach("the swap space was full")

    def _note_failure(self, event: events.DeviceFailed) -> None:
        if event.kept_kv:
            if any(resident.alive and resident.computed for resident in self._planner.roster.residents):
                self._journal.reach("a stream went on from kept KV")
        else:
            self._cache.reset([])
            if self.fault.kept_kv and event.diagnosing:
                self._journal.reach("kept KV was dropped after a repeat")
            elif self.fault.kept_kv and self._is_proven:
                self._journal.violate_at_end("sound KV was thrown away", event.detail)
        self._is_proven = False

    def _check_step(self, step: Step) -> None:
        leases = []
        for row in step.rows:
            residency = self._present.get(row.residency_id)
            if residency is not None:
                leases.append(residency.lease)
                if residency.opening.recipe.readout and row.stop < residency.prefill_stop:
                    self._journal.reach("a pooled prompt was computed in chunks")
                if residency.ticket.is_whole and len(leases) == 2:
                    self._journal.reach("whole prompts shared a step")
            newly_dead = (
                residency is not None
                and row.residency_id in self._waiting
                and residency.ticket.request_scope.cancel_called
            )
            if (
                (residency is None and row.residency_id not in PROBES)
                or row.residency_id in self._cancelled
                or newly_dead
            ):
                self._journal.violate("scheduled after its cancellation", self._name(row.residency_id))
        if len({r.ticket.adapter for row in step.rows if (r := self._present.get(row.residency_id))}) > 2:
            self._journal.reach("adapters shared a step")
        self._in_flight.append((step, leases))
        if step.openings and step.openings[0].residency_id in PROBES:
            self._probe_blocks = [block for block in step.rows[0].new_blocks if block is not None]
            self._cache.reuse(self._probe_blocks)
        too_large = (
            sum([row.stop - row.start + row.draft_room for row in step.rows])
            > self._options.max_num_batched_tokens
        )
        too_deep = sum([isinstance(sent, Step) for sent, _ in self._in_flight]) > self._options.depth
        if step.openings == (REHEARSAL,):
            self._journal.reach("a new worker had to rehearse")
        if too_large or (too_deep and leases) or len(step.rows) > self._options.max_num_seqs:
            self._journal.violate("a limit on steps was exceeded", repr(step))

    def _check_recovery(self) -> None:
        """The limit on a step's tokens must grow back after a failure, unless memory may have been short."""
        limit = self._planner.max_step_tokens
        self._num_cramped = self._num_cramped + 1 if limit < len(self._planner.roster.residents) else 0
        if self._num_cramped > MAX_CRAMPED_STEPS and not self._may_lack_memory:
            self._journal.violate("steps stayed small with nothing to fear", f"at most {limit} tokens")

    def _check_admissions(self) -> None:
        """Nobody is overtaken by a request of its own tenant, unless it waits for a prefix or an adapter."""
        admitted = [r for r in self._planner.roster.residents if r.id in self._waiting]
        if not admitted:
            return
        last: dict[str, float] = {}  # by tenant
        for residency in admitted:
            del self._waiting[residency.id]
            last[residency.ticket.tenant] = max(
                self._order.times[residency.ticket], last.get(residency.ticket.tenant, -math.inf)
            )
        size, latest = self._options.block_size, max(last.values())
        for waiter in self._waiting.values():
            time = self._order.times[waiter.ticket]
            if time >= latest or _cancelled(waiter):
                continue
            if time >= last.get(waiter.ticket.tenant, -math.inf):
                self._journal.reach("a tenant passed another in the queue")
            elif waiter.ticket.adapter:
                self._journal.reach("a request was passed while it waited for an adapter's slot")
            else:
                leaders = [r for r in self._planner.roster.residents if r.computed < r.prefill_stop]
                if any(leader.token_ids[:size] == waiter.token_ids[:size] for leader in leaders):
                    self._journal.reach("waited for a prefix being computed")
                else:
                    self._journal.violate(
                        "starvation: overtaken by one that was behind it", waiter.ticket.request_id
                    )

    def _check_spans(self) -> None:
        """However long a choice is, a window holds only its own width, two steps and three odd blocks."""
        size = self._options.block_size
        for number, span in enumerate(self._planner.paging.spans):
            for resident in self._planner.roster.residents if span != "all" else ():
                held = [block for block in resident.lease.tables[number] if block is not None]
                most = (
                    (span if isinstance(span, int) else 1) + 2 * self._options.max_num_batched_tokens + 3 * size
                )
                if len(held) * size > most:
                    self._journal.violate_at_end("a window kept its old blocks", resident.ticket.request_id)

    def _check_blocks(self) -> None:
        pool = self._planner.pool
        leases = dict.fromkeys([r.lease for r in self._present.values() if r.lease.length])
        unowned: list[int] = []  # blocks of a copy or a probe, whose leases the monitor cannot see
        for command, borrowed in self._in_flight:
            if isinstance(command, Copy):
                unowned += command.sources if command.to_host else command.targets
            elif isinstance(command, Step) and not borrowed:
                unowned += self._probe_blocks
            for lease in borrowed:
                leases[lease] = None
                if not lease.length:
                    self._journal.violate("a block of a step in flight is not held", repr(command))
        if not all(map(pool.references, unowned)):
            self._journal.violate("a block of a step in flight is not held", f"one of {unowned}")
        expected = Counter(chain.from_iterable([lease.blocks for lease in leases]))
        if unowned:
            wrong = any(pool.references(block) < count for block, count in expected.items())
        else:
            wrong = len(expected) != pool.counts().held or list(map(pool.references, expected)) != list(
                expected.values()
            )
        if wrong:
            self._journal.violate(
                "blocks are not conserved", f"{pool.counts()}, but leases hold {dict(expected)}"
            )


def _cancelled(residency: Residency) -> bool:
    return residency.scope.cancel_called or residency.ticket.request_scope.cancel_called
