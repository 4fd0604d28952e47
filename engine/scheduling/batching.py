"""Which residents are in the next step, and how far each may advance.

There are no prefill and decode phases: each row catches up with its tokens, under a budget of tokens and
one of time. Time is counted as *work*, the cost model's unit. A row that another resident may preempt is in the
*background*, and the rest are *protected*. Background rows take turns on an allowance of work.
"""

from collections.abc import Sequence
from itertools import count, groupby, takewhile

import attrs

from creche.engine.memory.paging import Paging
from creche.engine.options import Options
from creche.engine.scheduling.costs import CostModel
from creche.engine.scheduling.residency import Residency

TARGET_STEP_S = 0.25  # about the longest that a hang-up or an urgent arrival waits for the device
MIN_CHUNK_TOKENS = 16  # a smaller chunk would cost nearly as much


@attrs.define
class StepPlan:
    """A step being filled."""

    max_tokens: int
    num_tokens: int = 0
    work: float = 0.0
    rows: list[tuple[Residency, int]] = attrs.Factory(list)  # each with the position that it stops at

    @property
    def num_tokens_left(self) -> int:
        return max(self.max_tokens - self.num_tokens, 0)


def _in_turn(prompts: Sequence[Residency]) -> list[Residency]:
    """Among equally urgent prompts, those of the tenant that has waited longest for a chunk go first."""
    runs = groupby(prompts, key=lambda r: r.ticket.priority)
    return [residency for _, run in runs for residency in sorted(run, key=lambda r: r.account.last_chunk)]


class Batcher:
    def __init__(self, options: Options, costs: CostModel, paging: Paging) -> None:
        self._paging = paging
        self._options = options
        self._costs = costs
        self._target_s = min(TARGET_STEP_S, options.step_timeout / 4)
        self._allowance = 0.0  # work that background rows may do; negative while they are in debt
        self._chunk_numbers = count(1)
        self.prefill_next = True  # with chunked prefill off, whether prompts or decoding get the next step

    @property
    def work_budget(self) -> float:
        """The work that fits in a step of the target duration."""
        # The floor is for a model whose fixed cost nears the target, so that its steps are still mostly work.
        return max(self._target_s / self._costs.token_s - self._costs.step_work, 3 * self._costs.step_work)

    @property
    def max_num_prefill_tokens(self) -> float:
        return min(self.work_budget, self._options.max_num_batched_tokens)

    def plan_step(self, ready: Sequence[Residency], max_tokens: int) -> StepPlan:
        """Fill a step from `ready`, which is in queue order. Each of them has a block for its next position."""
        if len(ready) > max_tokens:  # triage has shrunk the steps, so the longest idle go first
            due = set(sorted(ready, key=lambda r: r.last_step or 0)[:max_tokens])
            ready = [residency for residency in ready if residency in due]
        protected, background = self._split(ready)
        if self._options.enable_chunked_prefill:
            return self._fill(protected, background, max_tokens)
        for prefill in (self.prefill_next, not self.prefill_next):
            plan = self._fill(
                [r for r in protected if r.in_prefill == prefill],
                list(takewhile(lambda r: r.in_prefill == prefill, background)),  # noqa: B023
                max_tokens,
            )
            if plan.rows:
                self.prefill_next = not prefill
                break
        return plan

    def _split(self, ready: Sequence[Residency]) -> tuple[Sequence[Residency], list[Residency]]:
        """The protected rows in queue order, and the background rows with the longest idle first."""
        if not ready or self._options.priority_share == 0:
            return ready, []
        protected, background = [], []
        most_urgent = ready[0].ticket.priority
        for residency in ready:
            if residency.ticket.priority <= most_urgent:
                most_urgent = residency.ticket.priority
                protected.append(residency)
            else:
                background.append(residency)
        if not background:
            self._allowance = 0.0
        background.sort(key=lambda r: r.last_step or 0)
        return protected, background

    def _fill(
        self, protected: Sequence[Residency], background: Sequence[Residency], max_tokens: int
    ) -> StepPlan:
        plan = StepPlan(max_tokens)
        prompts = []
        for residency in protected:
            if residency.planned < residency.prefill_stop:
                prompts.append(residency)
            else:
                self._add_token(plan, residency)
        # Decoding is never cut short. Prompts get at least a quarter of the budget, so it cannot starve them.
        limit = max(self.work_budget, plan.work + self.work_budget / 4)
        for residency in _in_turn(prompts):
            if plan.work >= limit or not plan.num_tokens_left:
                break
            residency.account.last_chunk = next(self._chunk_numbers)
            self._add_chunk(plan, residency, limit - plan.work)
        if background:
            self._share(plan, background)
        return plan

    def _share(self, plan: StepPlan, background: Sequence[Residency]) -> None:
        """Spend the allowance on background rows, then refill it in proportion to the protected rows' work."""
        protected_work = plan.work + self._costs.step_work if plan.rows else 0.0
        for residency in background:
            if self._allowance <= 0 or not plan.num_tokens_left:
                break
            # In a step with no protected rows, the first background row also pays the step's fixed cost.
            before = plan.work if plan.rows else -self._costs.step_work
            if residency.in_prefill:
                self._add_chunk(plan, residency, self._allowance)
            else:
                self._add_token(plan, residency)
            self._allowance -= plan.work - before
        if protected_work:
            earned = protected_work * (1 / self._options.priority_share - 1)
            self._allowance = min(self._allowance, 0.0) + min(earned, self.work_budget)

    def _add_token(self, plan: StepPlan, residency: Residency) -> None:
        start = residency.planned
        plan.rows.append((residency, start + 1))
        plan.num_tokens += 1
        plan.work += self._costs.token_work(start)

    def _add_chunk(self, plan: StepPlan, residency: Residency, work: float) -> None:
        start = residency.planned
        size = self._furthest(residency) - start
        if not residency.ticket.is_whole:
            affordable = self._costs.num_tokens_within(work, start, scored=residency.scores_prompt)
            size = min(size, max(affordable, MIN_CHUNK_TOKENS), plan.num_tokens_left)
        elif plan.num_tokens + size > self._options.max_num_batched_tokens:
            # A whole prompt may overrun the step's budgets, but not the worker's buffers.
            plan.max_tokens = plan.num_tokens
            return
        plan.rows.append((residency, start + size))
        plan.num_tokens += size
        plan.work += self._costs.work(start, start + size, residency.num_sampled(start, start + size))

    def _furthest(self, residency: Residency) -> int:
        """Where its next chunk must stop, whatever the budgets."""
        stop = residency.prefill_stop
        # A GPU computes a row again if its mask was late, and a recurrent state cannot go back over a long one.
        samples_apart = (
            self._paging.has_state and residency.opening.has_grammar and residency.planned < stop - 1
        )
        if residency.awaits_mask or samples_apart:
            stop -= 1
        return min(stop, residency.lease.length * self._paging.block_size)
