"""Taking steps and copies from the backlog to the runner, and answering each in order."""

import time
from collections.abc import Callable, Sequence

from creche.engine.device.protocol import Answer, Copied, RowResult, StepResult, Transfer
from creche.engine.worker.backlog import Backlog, ReadyRow
from creche.engine.worker.drafting.speculator import Speculator
from creche.engine.worker.driver import Fence
from creche.engine.worker.masking import Masker
from creche.engine.worker.runner import Launched, Runner
from creche.engine.worker.steering import Steerer

POLL_S = 0.0001


class Pipeline:
    """On a CPU, each step or copy is answered before the next is taken. On a GPU, steps overlap.

    There the next forward pass is launched first, and takes the newly sampled tokens straight from the GPU's
    memory. It runs while the host reads the previous step's results and builds the masks. If those results end
    a residency, its row in the new step was computed for nothing, and is left out of the answer. That is safe,
    since the step borrows the blocks that the row wrote to.

    A draft needs the token before it, and decides where the next row starts. So a step with drafts runs alone.
    """

    def __init__(
        self,
        runner: Runner,
        backlog: Backlog,
        masker: Masker,
        speculator: Speculator,
        send: Callable[[Answer], None],
    ) -> None:
        self._runner, self._backlog, self._masker, self._send = runner, backlog, masker, send
        self._speculator = speculator
        self._deferred: dict[int, Steerer] = {}  # by residency, from the step that is answered next
        self._running: Launched | Fence | None = None  # a step or a copy
        self._began = 0.0

    @property
    def is_idle(self) -> bool:
        return self._running is None and not self._backlog

    def advance(self) -> None:
        """Start a step or copy, or answer one. If neither is due, wait a moment: a command may come first."""
        running = self._running
        if self._backlog:
            self._start()
        elif running is not None and (running.fence if isinstance(running, Launched) else running).query():
            self._answer()
        elif running is not None:
            time.sleep(POLL_S)

    @property
    def _running_rows(self) -> Sequence[ReadyRow]:
        return self._running.rows if isinstance(self._running, Launched) else ()

    def _start(self) -> None:
        runner, backlog, speculator = self._runner, self._backlog, self._speculator
        runs_alone = not runner.overlaps or speculator.is_worth_waiting(
            backlog.peek_drafting(self._running_rows)
        )
        if runs_alone:
            self._answer()
        command = backlog.take(self._running_rows)
        if self._running is None:
            self._began = time.perf_counter()
        if isinstance(command, Transfer):
            self._answer()
            self._running = runner.transfer(command)
            if not runner.overlaps:
                self._answer()
        elif runs_alone or not command:
            self._answer()
            ready = speculator.with_drafts(self._with_masks(command))
            self._report(runner.run(ready, self._masker.prepare_more) if ready else [])
        else:
            try:
                runner.forward(command)
            finally:
                self._answer()  # even on a fault, or the step before would be blamed for it
            self._running = runner.sample(self._with_masks(backlog.surviving(command)))

    def _with_masks(self, rows: list[ReadyRow]) -> list[ReadyRow]:
        """The rows that need no mask or have theirs in time. The others are deferred."""
        masked = {r.residency_id: r.steerer for r in rows if r.samples and r.steerer and r.steerer.compiled}
        if not masked:
            return rows
        late = self._masker.prepare(list(masked.values()))
        self._deferred = {residency_id: steerer for residency_id, steerer in masked.items() if steerer in late}
        return [row for row in rows if row.residency_id not in self._deferred]

    def _answer(self) -> None:
        running, self._running = self._running, None
        if isinstance(running, Launched):
            self._report(running.results())
        elif running is not None:
            running.synchronize()
            self._send(Copied())

    def _report(self, results: list[RowResult]) -> None:
        self._backlog.record(results)
        began, self._began = self._began, time.perf_counter()
        deferred, self._deferred = self._deferred, {}
        self._send(StepResult(tuple(results), self._began - began, tuple(deferred)))
        # Only after the result is sent, so that no `MaskReady` overtakes it.
        for residency_id, steerer in deferred.items():
            self._masker.finish(residency_id, steerer)
