"""The harness can fail: each of these replaces one method with a wrong one, and must be caught."""

import math
import shlex

import attrs
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from creche.cli import main
from creche.engine.control.entrance import Entrance
from creche.engine.device.protocol import Recipe
from creche.engine.memory.lease import Lease
from creche.engine.memory.paging import Paging
from creche.engine.memory.pool import BlockPool
from creche.engine.memory.prefix import PrefixKeys
from creche.engine.requests.life import Life
from creche.engine.requests.register import Register
from creche.engine.requests.transcript import Transcript
from creche.engine.scheduling.adapters import AdapterSlots
from creche.engine.scheduling.in_flight import InFlight
from creche.engine.scheduling.input import Input
from creche.engine.scheduling.planner import Planner
from creche.engine.scheduling.replicas import Replicas
from creche.engine.scheduling.residency import Residency
from creche.engine.scheduling.roster import Roster
from creche.engine.scheduling.shares import Shares
from creche.engine.scheduling.swap import SwapSpace
from creche.engine.scheduling.triage import StepLimit, Triage
from creche.engine.worker.backlog import Backlog
from creche.engine.worker.drafting.checking import _Check
from creche.engine.worker.drafting.speculator import Speculator
from creche.engine.worker.steering import Steerer
from creche.engine.worker.thinking import Thinking
from creche.fuzz.simulator.campaign import Case, run_case
from creche.fuzz.simulator.world import run_scenario
from creche.http.metrics.prometheus import Metrics
from creche.http.transport.budget import ByteLease
from creche.nursery import Mailbox

pytestmark = pytest.mark.slow

BUGS = {}
NEEDS = {}
LIKELY = {}


def has_event(kind):
    return lambda scenario: any(event.kind == kind for event in scenario.events)


def loses_its_swap_space(scenario):
    return scenario.options["preemption_mode"] == "swap" and not scenario.hardware["keeps_kv"]


def has_rivals(scenario):
    return len({c.tenant for c in scenario.clients}) > 1 and not any(c.priority for c in scenario.clients)


def has_window(scenario):
    return any(isinstance(span, int) for span in scenario.hardware.get("spans", ()))


def has_state(scenario):
    return "state" in scenario.hardware.get("spans", ())


def bug(owner, method, *rules, needs=lambda scenario: True, likely=0):
    """The function takes the real method and then its arguments. It must break one of the rules.

    To save time, only the scenarios that have what it `needs` are run, and the `likely` seed goes first.
    """

    def register(wrong):
        BUGS[wrong.__name__] = owner, method, wrong, rules
        NEEDS[wrong.__name__] = needs
        LIKELY[wrong.__name__] = likely
        return wrong

    return register


def plant(monkeypatch, name):
    owner, method, wrong, rules = BUGS[name]
    real = getattr(owner, method)
    if isinstance(real, property):
        monkeypatch.setattr(owner, method, property(lambda self: wrong(real.fget, self)))
    else:
        monkeypatch.setattr(owner, method, lambda *args, **keywords: wrong(real, *args, **keywords))
    return rules


@bug(Lease, "close", "in flight is not held")
def a_block_freed_under_a_running_step(real, self):
    for block in self.blocks:
        self._pool.release(block)
    self.tables, self.length, self.closed = [], 0, True


@bug(Planner, "leave", "not conserved", "leaked")
def a_missed_release_on_preemption(real, self, residency):
    if residency.scope.cancel_called:
        residency.lease.borrow()
    real(self, residency)


@bug(Lease, "close", "not conserved")
def a_double_release_of_a_shared_block(real, self):
    if self.blocks and self._pool.references(self.blocks[0]) > 1:
        self._pool.release(self.blocks[0])
    real(self)


@bug(Planner, "_plan_step", "solo answer")
def a_block_published_before_its_step_succeeds(real, self):
    planned, size = real(self), self._options.block_size
    for r in self.roster.residents:
        for index in range(min(r.planned, r.prefill_stop) // size if r.keys else 0):
            self.pool.publish(r.lease.tables[0][index], r.keys.in_table(0, index))
    return planned


@bug(Transcript, "token_ids", "solo answer")
def a_token_repeated_after_preemption(real, self):
    return real(self)[:-1] if self.output else real(self)


@bug(Planner, "leave", "closed lease")
def a_result_applied_to_a_closed_lease(real, self, residency):
    opened, blocks = residency.id in self._opened, residency.lease.blocks
    real(self, residency)
    if opened and residency.lease.blocks == blocks and not residency.ticket.request_scope.cancel_called:
        self._opened[residency.id], residency.ended, residency.keys = residency, False, None


@bug(BlockPool, "forget", "solo answer", likely=3)
def a_cache_kept_across_a_restart(real, self):
    pass


@bug(SwapSpace, "forget", "solo answer", needs=loses_its_swap_space)
def a_swap_space_kept_across_a_restart(real, self):
    for ticket in self._tickets:
        ticket.swapped.complete = True


@bug(Residency, "rewind", "solo answer")
def kept_positions_that_were_never_confirmed(real, self):
    self.computed = max(self.computed, min(self.planned, self.prefill_stop - 1))
    real(self)


@bug(Paging, "first_kept", "solo answer", needs=has_window, likely=185)
def a_window_given_back_a_block_too_soon(real, self, computed):
    return self.first_needed(computed + 1)


@bug(Lease, "trim", "kept its old blocks", needs=has_window, likely=43)
def a_window_that_gives_nothing_back(real, self, firsts):
    pass


@bug(PrefixKeys, "in_table", "solo answer", needs=has_state, likely=32)
def tables_that_share_their_keys(real, self, table, index):
    return self[index]


@bug(Planner, "_keep_confirmed", "solo answer", needs=has_state, likely=21)
def a_state_kept_across_a_restart(real, self):
    paging, self.paging = self.paging, attrs.evolve(self.paging, spans=("all",))
    real(self)
    self.paging = paging


@bug(Triage, "device_failed", "thrown away")
def sound_kv_that_is_not_kept(real, self, fault, rows):
    return real(self, replace(fault, kept_kv=False), rows)


@bug(InFlight, "unrestored_leases", "solo answer", needs=has_event("failed copy"), likely=94)
def a_swap_in_that_is_trusted_unanswered(real, self):
    return []


@bug(Replicas, "_release", "waited for a replica", needs=has_event("slow return"), likely=162)
def streams_that_never_leave_a_dead_replica(real, self, replica):
    pass


@bug(Shares, "charge", "more than its share", needs=has_rivals, likely=124)
def a_tenant_that_is_never_charged(real, self, residency):
    if residency.ticket.tenant != "default":
        real(self, residency)


@bug(Replicas, "queue_order", "starvation", likely=7)
def starvation_by_a_priority_that_never_ages(real, self, arrival, priority):
    return arrival + priority * 1e6, real(self, arrival, priority)[1]


@bug(Residency, "alive", "after its cancellation", "closed lease", likely=5)
def a_cancelled_request_alive_until_its_task_runs(real, self):
    return not (self.ended or self.scope.cancel_called)


@bug(Planner, "apply", "solo answer", "not everything finished", likely=14)
def rows_not_rewound_after_a_withdrawal(real, self, answer):
    planned = {r: r.planned for r in self.roster.residents}
    real(self, answer)
    for residency, position in planned.items():
        residency.planned = position


@bug(Backlog, "record", "solo answer", likely=3)
def a_sampled_token_not_fed_forward(real, self, results):
    blank = [replace(result, token_ids=(0,) * len(result.token_ids)) for result in results]
    real(self, blank if len(results) == 5 else results)


@bug(Mailbox, "wake", "not everything finished", "leaked")
def a_lost_wake_up(real, self):
    if self._messages or not self._capacity:
        real(self)


@bug(SwapSpace, "drop", "leaked", likely=33)
def host_blocks_kept_after_a_hang_up(real, self, ticket):
    if not ticket.request_scope.cancel_called:
        real(self, ticket)


@bug(Triage, "device_proved", "blamed without")
def blame_at_the_first_failure(real, self):
    for suspicion in self._suspects.values():
        suspicion.num_failures_alone = math.inf
    real(self)


@bug(Register, "abort", "not its own")
def an_abort_that_ends_everybody(real, self, request_ids, serial=None):
    return real(self, None)


@bug(Life, "_end", "exactly once")
def a_request_that_ends_twice(real, self):
    real(self)
    if self.scope.cancel_called:
        self.outbox._ended = False
        real(self)


@bug(Metrics, "observe", "metrics disagree")
def a_counter_that_misses_last_tokens(real, self, event):
    if not getattr(event, "finish_reason", None):
        real(self, event)


@bug(SwapSpace, "save", "no fault explains", likely=3)
def a_swap_out_that_omits_the_last_partial_block(real, self, residency):
    computed = residency.computed
    residency.computed -= computed % self._paging.block_size
    if saved := real(self, residency):
        residency.ticket.swapped.num_tokens = computed
    residency.computed = computed
    return saved


@bug(PrefixKeys, "__init__", "across salts")
def a_prefix_key_that_ignores_the_salt(real, self, token_ids, block_size, root):
    real(self, token_ids, block_size, b"")


@bug(Planner, "plan", "the worker kept")
def a_worker_that_is_never_sent_close(real, self):
    self._closed.clear()
    return real(self)


@bug(Planner, "plan", "urgent request waited")
def an_urgent_arrival_that_withdraws_nothing(real, self):
    self._urgent_arrival = False
    return real(self)


@bug(BlockPool, "find", "computed again")
def a_prefix_cache_that_never_hits(real, self, keys):
    return []


@bug(Roster, "reset_prefix_cache", "or a reset", likely=4)
def running_requests_that_publish_after_a_reset(real, self):
    self._pool.forget()


@bug(Planner, "apply", "not everything finished", "no fault explains", likely=21)
def rows_not_rewound_after_a_late_mask(real, self, answer):
    planned = {r: r.planned for r in self.roster.residents if r.id in getattr(answer, "deferred", ())}
    real(self, answer)
    for residency, position in planned.items():
        residency.planned = position


@bug(Input, "digest", "not its own", likely=8)
def a_verdict_that_crosses_salts(real, self, as_array):
    return real(Input(self.token_ids), as_array)


@bug(Residency, "next_row", "solo answer")
def a_block_that_is_sent_to_the_device_twice(real, self, *row):
    self.num_sent_blocks -= self.num_sent_blocks == 2 < self.lease.length
    return real(self, *row)


@bug(_Check, "take", "solo answer")
def a_draft_that_is_always_accepted(real, self, results):
    own = [next(results) for _ in self.due]
    guessed = [part.token_ids for part in list(self.parts)[1:]] + [own[-1].token_ids]
    real(self, (replace(result, token_ids=token_ids) for result, token_ids in zip(own, guessed, strict=False)))


@bug(Planner, "_advance", "published too early")
def a_rejected_position_that_is_published(real, self, residency, result):
    real(self, residency, result)
    if result.num_drafted > result.num_accepted:
        residency.computed += 1
        self._publish(residency)
        residency.computed -= 1


@bug(Roster, "stretch", "no fault explains", "an internal error")
def a_draft_with_no_blocks_for_it(real, self, resident, num_positions):
    return num_positions


@bug(Speculator, "retire", "the worker kept")
def a_speculator_that_forgets_nobody(real, self, opening, known):
    pass


# The oracle has a stop rule and steering of its own, so it sees bugs in those that every path would share.
@bug(Recipe, "finish_reason", "solo answer")
def a_grammar_that_completes_with_the_wrong_reason(real, self, token_id, length, *, completes_grammar):
    return "length" if completes_grammar else real(self, token_id, length, completes_grammar=False)


@bug(Steerer, "adjustments", "solo answer", likely=3)
def penalties_that_are_never_applied(real, self, vocab_size):
    adjustments = real(self, vocab_size)
    return attrs.evolve(adjustments, penalties=0 * adjustments.penalties)


@bug(Thinking, "accept", "solo answer")
def reasoning_that_is_counted_twice(real, self, token_id):
    self._num_reasoned += self.is_on
    return real(self, token_id)


@bug(ByteLease, "give_back", "bytes were not given back")
def bytes_that_are_not_given_back(real, self, num_bytes):
    real(self, num_bytes // 2)


@bug(Recipe, "is_whole", "solo answer", needs=lambda scenario: "pooler" in scenario.hardware)
def an_encoders_prompt_cut_into_chunks(real, self):
    return False


def is_fine_tuned(scenario):
    return "enable_lora" in scenario.options


@bug(Input, "namespace", "solo answer", "shared across", needs=is_fine_tuned)
def a_cache_key_without_the_adapter(real, self):
    return real(attrs.evolve(self, adapter=None))


@bug(Input, "namespace", "solo answer", needs=has_event("update weights"), likely=47)
def a_cache_key_without_the_weights(real, self):
    return real(attrs.evolve(self, weights=None))


@bug(AdapterSlots, "forget_device", "solo answer", needs=is_fine_tuned)
def adapters_that_a_new_worker_is_not_sent(real, self):
    pass


@bug(Entrance, "_wait_for_begun", "solo answer", needs=has_event("update weights"))
async def weights_that_change_under_an_answer(real, self):
    pass


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_within_200_seeds(monkeypatch, name):
    rules = plant(monkeypatch, name)
    seeds = sorted(range(200), key=lambda seed: seed != LIKELY[name])
    failures = (run_case(Case(seed)).failure for seed in seeds if NEEDS[name](Case(seed).scenario()))
    # On some seeds an assertion in the engine gets there first. That does not count: the invariant must fire.
    assert any(rule in violation.rule for _, violation in filter(None, failures) for rule in rules)


def test_a_failure_is_shrunk_and_its_command_replays_it(monkeypatch):
    with monkeypatch.context() as planted:
        plant(planted, "a_token_repeated_after_preemption")
        found = CliRunner().invoke(main, ["fuzz", "--jobs", "1"])
        command = shlex.split(found.stdout.splitlines()[-1])
        replayed = CliRunner().invoke(main, command[1:])
    assert (found.exit_code, replayed.exit_code) == (1, 1)
    assert len(command[command.index("--only") + 1].split(",")) <= 5
    assert "-> step" in replayed.stdout and "VIOLATION: a stream is not its solo answer" in replayed.stdout
    assert CliRunner().invoke(main, command[1:]).exit_code == 0


def test_cancelling_at_every_checkpoint_catches_a_race(monkeypatch):
    plant(monkeypatch, "a_cancelled_request_alive_until_its_task_runs")
    failures = (run_case(Case(seed, small=True)).failure for seed in range(10))
    case, _ = next(filter(None, failures))
    assert case.cancel is not None
    assert CliRunner().invoke(main, shlex.split(case.command())[1:]).exit_code == 1


def test_freezes_that_slow_every_later_step_are_caught(monkeypatch):
    assert not any(run_case(Case(seed, "freezes")).failure for seed in range(2))
    shrink = StepLimit.shrink
    monkeypatch.setattr(StepLimit, "shrink", lambda self, size, **_: shrink(self, size, lacked_memory=True))
    assert "steps stayed small" in run_scenario(Case(0, "freezes").scenario()).violation.rule
