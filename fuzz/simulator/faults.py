"""Faults, injected by wrapping a device. The engine has no test hooks, and cannot tell these from real ones."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Literal

import attrs
import trio
from msgspec.structs import replace

from creche.engine.device.protocol import (
    Answer,
    Close,
    Command,
    Compile,
    Device,
    DeviceLostError,
    MaskReady,
    Opening,
    Recipe,
    Row,
    RowResult,
    Step,
    StepResult,
    Transfer,
)

Effect = Literal["crash", "hang", "out of memory", "nan", "segfault"]
Fate = Effect | Literal["kill"]


class KilledError(DeviceLostError):
    """The worker was killed from outside."""


class SegfaultError(DeviceLostError):
    """The worker died of a bad access, and may have written anywhere before that."""


@attrs.frozen
class _Poison:
    prompt: tuple[int, ...]
    position: int
    effect: Effect
    is_text: bool

    def within(self, token_ids: tuple[int, ...]) -> "_Poison | None":
        """This poison, at its position in a request that has it."""
        size = len(self.prompt)
        for start in range(len(token_ids) if self.is_text else 1):
            if token_ids[start : start + size] == self.prompt:
                return attrs.evolve(self, position=start + self.position)
        return None


class Faults:
    """Pass one as `wrap` to `open_simulated_engine`, and call its methods at any moment.

    What is set for the next step or start falls on whichever replica takes one first.
    """

    def __init__(self) -> None:
        self._devices: dict[int, _FaultyDevice | None] = {}  # each replica's latest; None if it failed to start
        self.poisons: list[_Poison] = []
        self._prompts: defaultdict[Recipe, list[tuple[int, ...]]] = defaultdict(list)
        self.next_effects: deque[Effect] = deque()
        self.next_delays_s: deque[float] = deque()
        self.num_failing_starts = 0
        self.num_failing_copies = 0  # the worker is killed as each of the next so many is sent to it
        self.max_step_tokens: int | None = None  # a larger step runs out of memory

    def __call__(self, device: Device) -> Device:
        self._devices[device.info.replica] = None
        if self.num_failing_starts:
            self.num_failing_starts -= 1
            raise DeviceLostError("the worker died while starting")
        self._devices[device.info.replica] = faulty = _FaultyDevice(device, self)
        return faulty

    def explains(self, kind: str, replica: int = 0) -> bool:
        """Whether the latest device was made to fail in this way. If not, its failure is a bug."""
        return kind in device.injected if (device := self._devices.get(replica)) else replica in self._devices

    def kill_worker(self, replica: int = 0) -> None:
        self._strike(replica, "kill")

    def corrupt_worker(self, replica: int = 0) -> None:
        """Make the worker die of a memory fault, which ruins its KV."""
        self._strike(replica, "segfault")

    def freeze_worker(self, replica: int = 0) -> None:
        """Make the device stop answering, until the watchdog replaces it."""
        self._strike(replica, "hang")

    def fail_next_step(self, effect: Literal["crash", "hang", "out of memory"] = "crash") -> None:
        self.next_effects.append(effect)

    def slow_next_step(self, delay_s: float) -> None:
        self.next_delays_s.append(delay_s)

    def fail_next_start(self) -> None:
        self.num_failing_starts += 1

    def poison(
        self, prompt: str | Sequence[int], effect: Effect = "crash", position: int | None = None
    ) -> None:
        """Give this effect to a prompt or chat that holds the text `prompt`, or begins with those token ids.

        It strikes at `position`, counted from where they start: by default, their last token.
        """
        token_ids = tuple(prompt.encode() if isinstance(prompt, str) else prompt)
        position = len(token_ids) - 1 if position is None else position
        self.poisons.append(_Poison(token_ids, position, effect, is_text=isinstance(prompt, str)))

    def poison_in(self, opening: Opening) -> _Poison | None:
        """The latest poison that it has. Text counts only in its prompt, and not in its answer so far."""
        prompt = self._prompt_of(opening) if any(poison.is_text for poison in self.poisons) else ()
        found = (
            poison.within(prompt if poison.is_text else opening.token_ids) for poison in self.poisons[::-1]
        )
        return next(filter(None, found), None)

    def _prompt_of(self, opening: Opening) -> tuple[int, ...]:
        """A choice is opened first with its prompt alone, and after a preemption with its answer too."""
        earlier, token_ids = self._prompts[opening.recipe], opening.token_ids
        if (prompt := next((known for known in earlier if token_ids[: len(known)] == known), None)) is None:
            earlier.append(prompt := token_ids)
        return prompt

    def _strike(self, replica: int, fate: Fate) -> None:
        if device := self._devices.get(replica):
            device.strike(fate)


class _FaultyDevice:
    def __init__(self, device: Device, faults: Faults) -> None:
        self.info = device.info
        self._device = device
        self._faults = faults
        self._unanswered: deque[Step | Transfer] = deque()
        self._poisoned: dict[int, _Poison] = {}
        self._failed: set[int] = set()  # residencies that were given a NaN, whose later results are dropped
        self._fate: Fate | None = None
        self._scope = trio.CancelScope()
        self.injected: set[str] = set()  # the kinds of `Fault` that the engine has been given cause to report

    def strike(self, fate: Fate) -> None:
        kind = {"hang": "timeout", "out of memory": "out of memory"}.get(fate, "crash")
        if self._fate is None or kind == "crash":
            self._fate = fate
            self.injected.add(kind)
            self._scope.cancel()

    async def send(self, command: Command) -> None:
        if isinstance(command, Step | Transfer):
            self._unanswered.append(command)
        if isinstance(command, Transfer) and self._faults.num_failing_copies and self._fate is None:
            self._faults.num_failing_copies -= 1
            self.strike("kill")
        if self._fate == "kill":
            return
        openings = command.openings if isinstance(command, Step) else ()
        for opening in (command.opening,) if isinstance(command, Compile) else openings:
            if poison := self._faults.poison_in(opening):
                self._poisoned[opening.residency_id] = poison
        await self._device.send(command)

    async def receive(self) -> Answer:
        while self._fate in (None, "hang"):
            with trio.CancelScope() as self._scope:
                if self._fate == "hang":
                    await trio.sleep_forever()
                answer = await self._tamper(await self._device.receive())
                if self._fate is None:
                    return answer
        error = {"kill": KilledError, "segfault": SegfaultError}.get(str(self._fate), DeviceLostError)
        raise error("injected", "out of memory" if self._fate == "out of memory" else "crash")

    async def _tamper(self, answer: Answer) -> Answer:
        if isinstance(answer, MaskReady):
            return answer
        step, faults = self._unanswered.popleft(), self._faults
        if not (isinstance(step, Step) and isinstance(answer, StepResult) and answer.rows):
            return answer
        if faults.next_delays_s:
            self.injected.add("timeout")
            await trio.sleep(delay_s := faults.next_delays_s.popleft())
            answer = replace(answer, duration_s=answer.duration_s + delay_s)
        if faults.next_effects:
            self.strike(faults.next_effects.popleft())
        if not (self._poisoned or faults.max_step_tokens):
            return answer

        rows = {row.residency_id: row for row in step.rows}
        results = [result for result in answer.rows if result.residency_id not in self._failed]
        num_tokens = sum(len(_computed(rows[result.residency_id], result)) for result in results)
        if faults.max_step_tokens and num_tokens > faults.max_step_tokens:
            self.strike("out of memory")
        return replace(answer, rows=tuple([await self._infect(rows[r.residency_id], r) for r in results]))

    async def _infect(self, row: Row, result: RowResult) -> RowResult:
        poison = self._poisoned.get(row.residency_id)
        if poison is None or poison.position not in (computed := _computed(row, result)):
            return result
        if poison.effect != "nan":
            self.strike(poison.effect)
            return result
        if result.error is None and poison.position >= result.position:  # a rejected draft is never read
            return result
        self._failed.add(row.residency_id)
        await self._device.send(Close((row.residency_id,)))
        return RowResult(row.residency_id, computed.start, error="the model's logits were not finite")


def _computed(row: Row, result: RowResult) -> range:
    """The positions that the device worked on, with those of a rejected draft."""
    size = row.stop - row.start
    start = result.position - (0 if result.error else size + result.num_accepted)
    return range(start, start + size + result.num_drafted)
