"""The planner against the worker's backlog, with hypothesis choosing every interleaving of the two."""

from collections import defaultdict, deque

import attrs
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from creche.engine.device.protocol import Copied, Copy, DeviceInfo, Opening, Recipe, Speed, Step, StepResult
from creche.engine.options import Options
from creche.engine.scheduling.costs import CostModel
from creche.engine.scheduling.input import Input
from creche.engine.scheduling.planner import Planner
from creche.engine.scheduling.residency import Ticket
from creche.engine.worker.backlog import Backlog
from creche.fuzz import solo_tokens
from creche.fuzz.simulator.store import PagedStore

SPEED = Speed(step_s=0.01, token_s=0.002, context_cost=1 / 3000, sample_cost=0.25)
NUM_BLOCKS, BLOCK_SIZE = 10, 2


class Scope:
    cancel_called = False

    def cancel(self):
        self.cancel_called = True


@attrs.define(eq=False)
class Choice:
    ticket: Ticket
    recipe: Recipe
    tokens: list
    expected: list
    residency: object = None
    inbox: list = attrs.Factory(list)


@attrs.frozen
class WholeRow:
    blocks: tuple  # all that a row reads or writes, and not only those that it adds


def halved(row):
    """A device may use less than a row's budget."""
    count = len(row.token_ids) // 2
    return attrs.evolve(row, token_ids=row.token_ids[:count], samples=False) if count else row


class PlannerMachine(RuleBasedStateMachine):
    @initialize(
        depth=st.sampled_from([1, 2, 8]),
        slots=st.integers(1, 4),
        budget=st.integers(1, 12),
        chunked=st.booleans(),
        caching=st.booleans(),
        num_host_blocks=st.sampled_from([0, 3, 20]),
    )
    def start(self, depth, slots, budget, chunked, caching, num_host_blocks):
        self.options = Options(
            block_size=BLOCK_SIZE,
            num_scheduler_steps=depth,
            max_num_seqs=slots,
            max_num_batched_tokens=budget,
            enable_chunked_prefill=chunked,
            enable_prefix_caching=caching,
        )
        self.info = DeviceInfo("test", (0,), NUM_BLOCKS, num_host_blocks, SPEED)
        self.planner = Planner(self.options, self.info, lambda event: None)
        self.choices, self.number = [], 0
        self.new_device()

    def new_device(self):
        self.backlog, self.store = Backlog(), PagedStore(NUM_BLOCKS, self.info.num_host_blocks, BLOCK_SIZE)
        self.outbound, self.answers, self.in_flight = deque(), deque(), deque()
        self.tables = defaultdict(tuple)

    def join(self, choice):
        self.number += 1
        choice.inbox = []
        opening = Opening(self.number, tuple(choice.tokens), choice.recipe)
        choice.residency = self.planner.join(choice.ticket, opening, Scope(), choice.inbox.append)

    @rule(
        shared=st.integers(0, 7),
        own=st.lists(st.integers(0, 1), min_size=1, max_size=4),
        count=st.integers(1, 9),
        priority=st.integers(-1, 1),
    )
    def arrive(self, shared, own, count, priority):
        prompt = [7] * shared + own
        recipe = Recipe(stop_token_ids=(ord("a"),), max_length=len(prompt) + count)
        queue_order = (self.number + 5.0 * priority, self.number)
        ticket = Ticket(
            request_id="",
            request_scope=Scope(),
            input=Input(tuple(prompt)),
            priority=priority,
            queue_order=queue_order,
            cache_group=0 if self.options.enable_prefix_caching else None,
        )
        self.choices.append(Choice(ticket, recipe, prompt, prompt + solo_tokens(prompt, recipe)))
        self.join(self.choices[-1])

    @precondition(lambda self: self.choices)
    @rule(index=st.integers(0, 99))
    def hang_up(self, index):
        self.choices[index % len(self.choices)].ticket.request_scope.cancel()

    @precondition(lambda self: self.choices)
    @rule(index=st.integers(0, 99))
    def run_task(self, index):
        choice = self.choices[index % len(self.choices)]
        if not choice.residency.scope.cancel_called:
            choice.tokens += [token_id for result in choice.inbox for token_id in result.token_ids]
            choice.inbox.clear()
        assert choice.tokens == choice.expected[: len(choice.tokens)]
        if choice.tokens == choice.expected or choice.ticket.request_scope.cancel_called:
            self.planner.leave(choice.residency)
            self.planner.retire(choice.ticket)
            self.choices.remove(choice)
        elif choice.residency.scope.cancel_called:
            self.planner.leave(choice.residency)
            self.join(choice)

    @rule()
    def run_loop(self):
        while self.answers:
            self.planner.apply(self.answers.popleft())
            self.in_flight.popleft()
        for command in self.planner.plan():
            self.outbound.append(command)
            if isinstance(command, Copy):
                self.in_flight.append(command)
            if isinstance(command, Step):
                for row in command.rows:
                    self.tables[row.residency_id] += row.new_blocks
                self.in_flight.append(Step([WholeRow(self.tables[row.residency_id]) for row in command.rows]))
                alive = {choice.residency.id for choice in self.choices if choice.residency.alive}
                assert {row.residency_id for row in command.rows} <= alive
                assert (
                    0 < sum(row.stop - row.start for row in command.rows) <= self.options.max_num_batched_tokens
                )

    @rule(hears=st.booleans(), falls_short=st.booleans())
    def run_device(self, hears=True, falls_short=False):
        while self.outbound and (hears or not self.backlog):
            self.backlog.accept(self.outbound.popleft())
        if self.backlog:
            job = self.backlog.take()
            if isinstance(job, Copy):
                self.store.copy(job)
                self.answers.append(Copied())
            else:
                rows = [halved(row) if falls_short else row for row in job]
                results = [self.store.sample(row, self.store.forward(row)) for row in rows]
                self.backlog.record(results)
                self.answers.append(StepResult(tuple(results), 0.02))

    @rule(rounds=st.integers(1, 6))
    def run_everything(self, rounds):
        for _ in range(rounds):
            self.run_loop()
            self.run_device()
            for index in reversed(range(len(self.choices))):
                self.run_task(index)

    @precondition(lambda self: self.number % 4 == 3)
    @rule()
    def lose_the_device(self):
        self.planner.forget_device()
        self.new_device()

    @invariant()
    def blocks_in_flight_are_held_and_limits_hold(self):
        steps = [command for command in self.in_flight if isinstance(command, Step)]
        assert all(self.planner.pool.references(b) for step in steps for row in step.rows for b in row.blocks)
        assert len(steps) <= self.options.depth
        assert len(self.planner.roster.residents) <= self.options.max_num_seqs

    def teardown(self):
        if hasattr(self, "planner"):
            for _ in range(100 * (len(self.choices) + 1)):
                if self.choices or self.in_flight:
                    self.run_everything(1)
            assert not self.choices, "some request cannot finish"
            assert self.planner.pool.counts().held == self.planner.swap.pool.counts().held == 0


TestPlanner = pytest.mark.slow(PlannerMachine.TestCase)
TestPlanner.settings = settings(max_examples=300, stateful_step_count=60)


def test_chunks_shrink_as_the_context_grows():
    costs = CostModel(SPEED)
    sizes = [costs.num_tokens_within(120, start, scored=False) for start in (0, 3000, 9000)]
    assert sizes == [117, 59, 29]
    assert costs.work(3000, 3059, 0) <= 120 < costs.work(3000, 3060, 0)


def test_the_cost_model_learns_both_terms_from_a_wrong_start():
    costs = CostModel(SPEED)
    for work in [1, 200, 3, 40] * 100:
        costs.observe(work, 0.05 + 0.0005 * work)
    assert abs(costs.step_s / 0.05 - 1) < 0.05
    assert abs(costs.token_s / 0.0005 - 1) < 0.05
