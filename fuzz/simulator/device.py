"""The simulated device: the worker's own backlog over a real paged store, taking its time on trio's clock.

It writes through each row's block table at a random moment within the step.
"""

import random
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

import attrs
import trio
from msgspec.structs import replace

from creche.engine.device.protocol import (
    Answer,
    Command,
    Compile,
    Copied,
    Copy,
    Device,
    DeviceInfo,
    DeviceLostError,
    Fill,
    MaskReady,
    RowResult,
    Span,
    Speed,
    StepResult,
    Transfer,
)
from creche.engine.options import Options
from creche.engine.pooler import Pooler
from creche.engine.worker.backlog import Backlog, ReadyRow
from creche.engine.worker.drafting.checking import check_drafts
from creche.engine.worker.drafting.drafters import usual_drafters
from creche.engine.worker.drafting.speculator import Speculator
from creche.engine.worker.steering import Steerer
from creche.fuzz.simulator.faults import KilledError, SegfaultError
from creche.fuzz.simulator.hunches import Hunches
from creche.fuzz.simulator.model import byte_matchers
from creche.fuzz.simulator.store import PagedStore
from creche.fuzz.simulator.tunings import NUM_PIECES, tuning_of
from creche.nursery import Mailbox, open_plain_nursery

TICK_S = 1 / 1024  # times are whole ticks, so that events coincide; a power of two adds up exactly


@attrs.define
class SimulatedHardware:
    """Opens simulated devices. A step takes `step_ticks`, and one more for every `tokens_per_tick`."""

    num_blocks: int = 256  # for each of the `spans`
    num_host_blocks: int = 256
    step_ticks: int = 4
    tokens_per_tick: float = 1
    start_ticks: int = 0
    rng: random.Random = attrs.Factory(lambda: random.Random(0))
    overlaps: bool = False  # like a GPU, starts each step or copy before the last step's results are known
    late_masks: float = 0.0  # the share of a grammar's masks that miss their step
    on_step: Callable[[Sequence[ReadyRow]], None] = lambda rows: None  # called as each step begins
    max_draft_lines: int = 0  # with none it does not speculate, and each step gives a row one token
    hunches: float = 0.0  # with any, a drafter that knows the answer has this share of its tokens right
    keeps_kv: bool = True  # like a CPU, it keeps its KV through any restart but that after a memory fault
    pooler: Pooler | None = None  # with one, the toy model pools
    weights: int = 0  # those that the next device will have
    # A block table for each: "all" is full attention, a number a sliding window, and "state" a recurrent layer.
    spans: tuple[Span, ...] = ("all",)
    # The latest device's.
    backlog: Backlog = attrs.field(factory=Backlog, init=False)
    speculator: Speculator = attrs.field(factory=lambda: Speculator(()), init=False)
    # By replica, the KV that a device left behind.
    kept: dict[int, PagedStore] = attrs.field(factory=dict, init=False)

    def install(self, weights: int) -> None:
        self.weights = weights
        self.kept.clear()

    @asynccontextmanager
    async def open_device(self, options: Options, replica: int = 0) -> AsyncIterator[Device]:
        store, weights = self.kept.pop(replica, None), self.weights
        await trio.sleep(self.start_ticks * TICK_S)
        device = _Device(self, options, replica, store, weights)
        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(device.run, name="simulated worker")
                nursery.start_soon(device.compile_grammars, name="simulated compiler")
                try:
                    yield device
                finally:
                    nursery.cancel_scope.cancel()
        except DeviceLostError as error:
            if self.keeps_kv and not isinstance(error, SegfaultError):
                self.kept[replica] = device.store
            error.conclude(kept_kv=replica in self.kept, is_external=isinstance(error, KilledError))
            raise


class _Device:
    def __init__(
        self,
        hardware: SimulatedHardware,
        options: Options,
        replica: int,
        store: PagedStore | None,
        weights: int,
    ) -> None:
        num_blocks = (options.num_gpu_blocks_override or hardware.num_blocks) * len(hardware.spans)
        num_host_blocks = hardware.num_host_blocks if options.preemption_mode == "swap" else 0
        speed = Speed(step_s=hardware.step_ticks * TICK_S, token_s=TICK_S / hardware.tokens_per_tick)
        self.info = DeviceInfo(
            backend="simulated",
            pids=(0,) * options.tensor_parallel_size,
            num_blocks=num_blocks,
            num_host_blocks=num_host_blocks,
            speed=speed,
            max_draft_lines=hardware.max_draft_lines if options.speculation else 0,
            replica=replica,
            pools=hardware.pooler is not None,
            weights=str(weights),
            spans=hardware.spans,
        )
        self._weights = weights
        self._slots = [[b"?"] * NUM_PIECES for _ in range(options.num_adapter_slots)]
        self._hardware = hardware
        self.store = store or PagedStore(num_blocks, num_host_blocks, options.block_size, hardware.spans)
        hunches = [Hunches(hardware.hunches, hardware.rng)] if hardware.hunches else []
        self._speculator = hardware.speculator = Speculator([*usual_drafters(), *hunches])
        self._backlog = hardware.backlog = Backlog(on_end=self._speculator.retire)
        self._grammars: Mailbox[tuple[int, Callable[[], None]]] = Mailbox(4 * options.num_slots)
        self._work: Mailbox[None] = Mailbox(capacity=0)  # only ever woken
        self._answers: deque[Answer] = deque()
        self._reader = trio.lowlevel.ParkingLot()

    async def send(self, command: Command) -> None:
        if isinstance(command, Compile):
            steerer = self._backlog.open(command.opening)
            assert steerer is not None
            self._grammars.post((command.opening.residency_id, partial(steerer.compile, byte_matchers())))
        else:
            self._backlog.accept(command)
            self._work.wake()

    async def compile_grammars(self) -> None:
        while True:
            for residency_id, work in await self._grammars.collect():
                await trio.sleep(TICK_S * self._hardware.rng.choice([0, 0, 1, 8]))
                work()
                self._answer(MaskReady(residency_id))

    async def receive(self) -> Answer:
        if self._answers:
            await trio.lowlevel.checkpoint()
        else:
            await self._reader.park()
        return self._answers.popleft()

    async def run(self) -> None:
        command: Transfer | list[ReadyRow] | None = None
        while True:
            while command is None and not self._backlog:
                await self._work.collect()
            runs_alone = command is None and self._runs_alone(())
            command = self._backlog.take() if command is None else command
            if isinstance(command, Copy | Fill):
                self._answer(await self._transfer(command))
                command = None
                continue
            self._hardware.on_step(command)
            late = {row.residency_id: row.steerer for row in command if self._is_late(row)}
            rows = [row for row in command if row.residency_id not in late]
            for row in command if self._hardware.overlaps else ():
                if row.residency_id in late:  # a GPU launches the forward pass before it looks at the masks
                    self._forward(row)
            rows = self._with_drafts(rows) if runs_alone else rows
            answer = replace(await self._step(rows), deferred=tuple(late))
            command = self._conclude(rows, answer)
            self._answer(answer)
            for residency_id, steerer in late.items():
                assert steerer is not None
                self._grammars.post((residency_id, steerer.prepare_mask))

    def _answer(self, answer: Answer) -> None:
        self._answers.append(answer)
        self._reader.unpark()

    def _is_late(self, row: ReadyRow) -> bool:
        is_due = row.samples and row.steerer is not None and row.steerer.needs_mask
        return is_due and self._hardware.rng.random() < self._hardware.late_masks

    def _runs_alone(self, running: Sequence[ReadyRow]) -> bool:
        if not self._hardware.overlaps:
            return True
        return self._speculator.is_worth_waiting(self._backlog.peek_drafting(running))

    def _with_drafts(self, rows: list[ReadyRow]) -> list[ReadyRow]:
        for row in rows:
            if row.draft_room and row.steerer:
                row.steerer.prepare_mask()
        return self._speculator.with_drafts(rows)

    def _find_late(self, steerers: Sequence[Steerer]) -> list[Steerer]:
        return [s for s in steerers if s.needs_mask and self._hardware.rng.random() < self._hardware.late_masks]

    def _conclude(self, rows: list[ReadyRow], answer: StepResult) -> Transfer | list[ReadyRow] | None:
        """Record a step. If the device overlaps, returns the step or copy that it had already started."""
        waits = not self._backlog or any(row.draft for row in rows) or self._runs_alone(rows)
        early = None if waits else self._backlog.take(rows)
        self._backlog.record(answer.rows)
        if not isinstance(early, list):
            return early
        sampled = {row.residency_id: row.token_ids or (0,) for row in answer.rows}
        early = [attrs.evolve(row, token_ids=sampled[row.residency_id]) if row.fed else row for row in early]
        surviving = self._backlog.surviving(early)
        for row in early:
            if row not in surviving:  # too late to skip: it writes its KV, and has no result
                self._forward(row)
        return surviving

    def _forward(self, row: ReadyRow) -> list[int]:
        slot = row.opening.adapter_slot
        return self.store.forward(row, tuning_of(self._weights, () if slot is None else self._slots[slot]))

    async def _transfer(self, command: Transfer) -> Copied:
        await trio.sleep(TICK_S * self._hardware.rng.randrange(3))
        if isinstance(command, Copy):
            self.store.copy(command)
        else:
            self._slots[command.slot][command.index] = command.piece
        return Copied()

    async def _step(self, rows: list[ReadyRow]) -> StepResult:
        if not rows:
            return StepResult(rows=(), duration_s=0.0)
        hardware = self._hardware
        ticks = hardware.step_ticks + int(sum(len(row.token_ids) for row in rows) / hardware.tokens_per_tick)
        before = hardware.rng.randint(0, ticks)
        if before:
            await trio.sleep(before * TICK_S)
        results = self._compute(rows)
        if before < ticks:
            await trio.sleep((ticks - before) * TICK_S)
        return StepResult(tuple(results), ticks * TICK_S)

    def _compute(self, rows: list[ReadyRow]) -> list[RowResult]:
        entries = {row.residency_id: self._forward(row) for row in rows}
        if pooler := self._hardware.pooler:
            return [self.store.pool(row, entries[row.residency_id], pooler) for row in rows]

        def sample(parts: Sequence[ReadyRow]) -> list[RowResult]:
            return [self.store.sample(part, entries[part.residency_id][: part.stop]) for part in parts]

        return check_drafts(rows, sample, self._find_late) if any(row.draft for row in rows) else sample(rows)
