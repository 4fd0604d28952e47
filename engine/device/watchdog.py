"""Noticing a device that has frozen, while it starts or while it works."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from creche.engine.device.protocol import (
    Answer,
    Command,
    Compile,
    DeviceLostError,
    MaskReady,
    Step,
    StepResult,
    Transfer,
)
from creche.engine.options import Options

START_MARGIN = 4  # a new device may take this many times as long to start as the first did
STEP_MARGIN = 20  # a step may take this many times as long as expected, or as the slowest of late
FORGETTING = 0.9  # what is left of a slow step's weight after each later one
NUM_STRETCHES = 4
COMPILE_ALLOWANCE_S = 60.0  # far more than the sandbox has already allowed the same grammar


class StartStage:
    """The time limit on one stage of starting a device.

    The first start has until `--load-timeout`. Later ones are limited by how long the first took, so that a
    freeze is noticed sooner.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._slack_s = options.step_timeout + (options.placement_timeout if options.uses_ray else 0)
        self._usual_s = self._allowed_s = math.inf

    @contextmanager
    def limit(self, load_deadline: float) -> Iterator[Callable[[], None]]:
        """Raise `DeviceLostError` if the function that this yields is not called in time."""

        def stop_timing() -> None:
            scope.deadline = math.inf
            if self._usual_s == math.inf:
                self._usual_s = trio.current_time() - began
            self._allowed_s = self._slack_s + START_MARGIN * self._usual_s

        began = trio.current_time()
        with trio.move_on_at(min(began + self._allowed_s, load_deadline)) as scope:
            yield stop_timing
        if scope.cancelled_caught:
            if scope.deadline == load_deadline:
                raise DeviceLostError(f"loading took over {self._options.load_timeout:g} s (--load-timeout)")
            # Give the next attempt twice as long, in case this one was slow and not frozen.
            allowed_s, self._allowed_s = self._allowed_s, 2 * self._allowed_s
            raise DeviceLostError(f"the new worker did not start within {allowed_s:.3g} s", "timeout")


class Watchdog:
    """Times the device's answers. Its `run` raises `DeviceLostError` when one is overdue.

    The time of a step or a copy runs from when it is sent or when the one before it is answered,
    whichever is later, so queueing does not count. Compiles and deferred masks have a deadline of their own.

    A step has `timeout_s` at most, and less if it is expected to be quick. That shorter allowance is waited
    out in stretches, one after another, so a stop of the whole machine uses up only one of them.
    """

    def __init__(self, timeout_s: float, min_allowance_s: Callable[[], float]) -> None:
        self._timeout_s, self._min_allowance_s = timeout_s, min_allowance_s
        self._expected_ms: deque[int | None] = deque()  # for each command that has not been answered
        self._slowest_s = 0.0
        self._allowance_s = math.inf  # of the oldest command
        self._num_stretches_left = self._num_compiles = 0
        self._command_due = self._stretch_due = self._compile_due = math.inf
        self._scope = trio.CancelScope()

    def expect(self, command: Command) -> None:
        if isinstance(command, Step | Transfer):
            self._expected_ms.append(command.expected_ms if isinstance(command, Step) else None)
            if len(self._expected_ms) == 1:
                self._time_oldest()
        elif isinstance(command, Compile):
            self._expect_compiles(1)
        self._scope.deadline = self._deadline

    def note(self, answer: Answer) -> None:
        if isinstance(answer, MaskReady):
            self._num_compiles -= 1
            self._compile_due = trio.current_time() + COMPILE_ALLOWANCE_S if self._num_compiles else math.inf
        else:
            if isinstance(answer, StepResult):
                self._slowest_s = max(answer.duration_s, FORGETTING * self._slowest_s)
                if answer.deferred:
                    self._expect_compiles(len(answer.deferred))
            self._expected_ms.popleft()
            self._time_oldest()
        self._scope.deadline = self._deadline

    async def run(self) -> None:
        while True:
            with trio.CancelScope(deadline=self._deadline) as self._scope:
                await trio.sleep_forever()
            if problem := self._find_overdue():
                raise DeviceLostError(problem, "timeout")

    @property
    def _deadline(self) -> float:
        return min(self._command_due, self._stretch_due, self._compile_due)

    def _time_oldest(self) -> None:
        self._command_due = self._stretch_due = math.inf
        if not self._expected_ms:
            return
        now = trio.current_time()
        self._command_due = now + self._timeout_s
        if (expected_ms := self._expected_ms[0]) is not None:
            self._allowance_s = max(
                STEP_MARGIN * max(expected_ms / 1000, self._slowest_s), self._min_allowance_s()
            )
            if self._allowance_s < self._timeout_s:
                self._num_stretches_left = NUM_STRETCHES
                self._stretch_due = now + self._allowance_s / NUM_STRETCHES

    def _find_overdue(self) -> str | None:
        now = trio.current_time()
        if now >= self._command_due:
            return f"a step took over {self._timeout_s:g} s (--step-timeout)"
        if now >= self._compile_due:
            return f"a grammar took over {COMPILE_ALLOWANCE_S:g} s to compile, or for one mask"
        if now >= self._stretch_due:
            self._num_stretches_left -= 1
            self._stretch_due = now + self._allowance_s / NUM_STRETCHES
            if not self._num_stretches_left:
                return f"a step that should take {self._expected_ms[0]} ms took over {self._allowance_s:.3g} s"
        return None

    def _expect_compiles(self, count: int) -> None:
        self._num_compiles += count
        self._compile_due = min(self._compile_due, trio.current_time() + COMPILE_ALLOWANCE_S)
