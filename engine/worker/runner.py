"""The runner: owns the KV and the step's buffers, and turns rows into results."""

import os
import time
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import chain, islice

import attrs
import torch
from torch import Tensor

from creche.engine.device.protocol import (
    Copy,
    DeviceInfo,
    Fill,
    Logprob,
    Opening,
    Recipe,
    RowResult,
    Speed,
    Steering,
    Transfer,
)
from creche.engine.models.native.decoder import AnyDecoder
from creche.engine.models.native.layers import Activations
from creche.engine.pooler import Pooler
from creche.engine.worker.adapters import AdapterStore
from creche.engine.worker.backlog import ReadyRow
from creche.engine.worker.drafting.checking import FindLate, check_drafts, parts_of
from creche.engine.worker.driver import Fence
from creche.engine.worker.messages import Forward, Instruction, Project
from creche.engine.worker.model import LoadedModel
from creche.engine.worker.sampler import Line, Reading, lines_of
from creche.engine.worker.steering import Steerer
from creche.engine.worker.tables import PADDING_START, BlockTables
from creche.kernels.low_rank import NO_SLOT
from creche.kernels.ops import Batch

MAX_DRAFT_LINES = 64


@attrs.frozen
class Launched:
    """A step that the device may still be working on."""

    rows: Sequence[ReadyRow]
    fence: Fence
    _collect: Callable[[], list[RowResult]]

    def results(self) -> list[RowResult]:
        self.fence.synchronize()
        return self._collect()


class Runner:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self.matchers = model.matchers
        self._decoder = decoder = model.decoder
        ops, config, options = decoder.ops, decoder.config, model.options
        ops.start_threads()
        self._driver = driver = model.make_driver(decoder, options)
        self.overlaps = driver.overlaps
        self._reports_logits = options.reports_logits

        self.store = model.store or model.make_store(ops.empty, driver.swap_space)
        # Ranks must agree on this, and `decoder.max_length` depends on the memory that each one found.
        table_length = -(-(options.max_model_len or config.context_length) // options.block_size)
        groups = model.cache_groups
        self._tables = BlockTables(options.num_slots, table_length, len(groups.spans))
        planes = self._tables.planes

        max_tokens = options.max_num_batched_tokens
        self._batch = Batch(
            token_ids=ops.empty((max_tokens,), torch.int32),
            positions=ops.empty((max_tokens,), torch.int32),
            table_starts=ops.empty((max_tokens,), torch.int32),
            tables=ops.empty((self._tables.buffer_length,), torch.int32),
            places=ops.empty((max_tokens,), torch.int32) if config.encoding else None,
            block_size=options.block_size,
            planes=[planes[table] for table in groups.tables] if len(planes) > 1 else (),
        )
        self._padding_table = [self.store.padding_block] * len(planes)
        driver.scatter(self._batch.tables, [plane + PADDING_START for plane in planes], self._padding_table)
        self._activations = Activations.empty(config, ops, max_tokens)
        self._picked = Activations.empty(config, ops, driver.max_lines)  # of the tokens that need logits
        self._logits = ops.empty((driver.max_lines, config.head_size), torch.float32)

        self._adapters = AdapterStore(decoder, model.adapter_spec, options) if model.adapter_spec else None
        self._adapter_slots: Sequence[int] = ()  # of the last forward pass

        # Recordings by size and decoder. Unbounded on a GPU, where evicting one would discard its graph.
        self._forward = lru_cache(maxsize=None if driver.warm_sizes else 128)(self._record_forward)
        self._head = cache(self._record_head)
        self._offsets: dict[int, int] = {}  # by residency: its tokens' indices less their positions
        self._last_lines: dict[int, int] = {}  # by residency: the line of logits that it last sampled from
        # Sends an instruction to the other ranks. It does nothing except on rank 0 of a group.
        self._tell: Callable[[Instruction], None] = lambda instruction: None

    def run(self, rows: Sequence[ReadyRow], find_late: FindLate = lambda steerers: ()) -> list[RowResult]:
        self.forward(rows)
        if not any(row.draft for row in rows):
            return self.sample(rows).results()
        # The head's weights are read once, for every line that may be needed.
        indices = [line.index for row in rows for part in parts_of(row) for line in self._lines(part)]
        logits, places = self.logits(indices), {index: place for place, index in enumerate(indices)}

        def pick(wanted: list[int]) -> Tensor:
            return logits if wanted == indices else logits[[places[index] for index in wanted]]

        return check_drafts(rows, lambda parts: self.sample(parts, pick).results(), find_late)

    def forward(self, rows: Sequence[ReadyRow]) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        tables = self._tables.place(rows)
        self._offsets = {}
        for row, table_start in zip(rows, tables.starts, strict=True):
            self._offsets[row.residency_id] = len(token_ids) - row.start
            token_ids += row.token_ids
            positions += range(row.start, row.stop)
            table_starts += [table_start] * len(row.token_ids)
        num_padding = self._driver.padded(len(token_ids)) - len(token_ids)
        fed = {self._first_index(row): self._last_lines[row.residency_id] for row in rows if row.fed}
        self._launch(
            Forward(
                token_ids=token_ids + [0] * num_padding,
                positions=positions + [0] * num_padding,
                table_starts=table_starts + [PADDING_START] * num_padding,
                table_indices=tables.indices,
                table_blocks=tables.blocks,
                feed=[fed.get(index, -1) for index in range(max(fed, default=-1) + 1)],
                places=self._places(rows),
                adapter_slots=_adapter_slots(rows, num_padding),
            )
        )

    def sample(
        self, rows: Sequence[ReadyRow], logits_of: Callable[[list[int]], Tensor] | None = None
    ) -> Launched:
        """Start sampling and scoring `rows`, which are those of the last forward pass that are still wanted."""
        if pooler := self._decoder.config.pooler:
            return self._read_out(rows, pooler)
        lines: list[Line] = []
        counts, readers = [], []
        self._last_lines = {}
        for row in rows:
            own = self._lines(row)
            lines += own
            counts.append(len(own))
            self._last_lines[row.residency_id] = len(lines) - 1
        for first in range(0, len(lines), self._driver.max_lines):
            some = lines[first : first + self._driver.max_lines]
            logits = (logits_of or self.logits)([line.index for line in some])
            readers.append(self._driver.read(logits, some, first))
        return Launched(rows, self._driver.fence(), partial(_sampled, rows, counts, readers))

    def logits(self, indices: list[int]) -> Tensor:
        """The logits of up to `max_lines` tokens of the last forward pass. The next call overwrites them."""
        self._tell(Project(indices))
        size = self._driver.padded(len(indices))
        padded = indices + [0] * (size - len(indices))
        # The last feed-forward has yet to run on these lines, so they still need their adapters.
        decoder = self._decoder_for(self._adapter_slots and [self._adapter_slots[index] for index in padded])
        replay, hidden, logits = self._head(size, decoder)
        self._driver.pick(hidden, self._activations.hidden, padded)
        replay()
        return logits if size == len(indices) else logits[: len(indices)]

    def transfer(self, transfer: Transfer) -> Fence:
        self._tell(transfer)
        if isinstance(transfer, Copy):
            return self._driver.copy(self.store.pairs(transfer), to_host=transfer.to_host)
        assert self._adapters is not None
        self._adapters.fill(transfer)
        return self._driver.fence()

    def warm_up(self) -> DeviceInfo:
        """Compile and capture all that will run, then time a few steps to give the planner a first `Speed`."""
        for size in self._driver.warm_sizes:
            self._warm(size)
            if self._adapters:
                self._warm(size, adapter_slots=[NO_SLOT] * size)
        config, options = self._decoder.config, self._model.options
        per_token = config.num_layer_weights
        sample_cost = config.head_size * config.hidden_size / per_token
        context_cost = 2 * config.num_layers * config.num_heads * config.head_dim / per_token

        size = min(16, options.block_size, options.max_num_batched_tokens, self._decoder.max_length)
        one_s, many_s = (min(self._time_step(n) for _ in range(2)) for n in (1, size))
        token_s = max((many_s - one_s) / size, many_s / size / 8)
        step_s = max(one_s - token_s, one_s / 8)
        speed = Speed(step_s=step_s, token_s=token_s, context_cost=context_cost, sample_cost=sample_cost)
        model = self._model
        return DeviceInfo(
            backend=self._decoder.ops.name,
            pids=(os.getpid(),),
            num_blocks=model.num_blocks,
            num_host_blocks=model.num_host_blocks,
            speed=speed,
            max_draft_lines=min(MAX_DRAFT_LINES, self._driver.max_lines) if model.speculates else 0,
            pools=config.pooler is not None,
            spans=model.cache_groups.spans,
        )

    def lead_or_follow(self) -> None:
        """Called after warm-up. Rank 0 returns, to instruct the others. They follow it here, for good."""
        group = self._model.group
        if group is None:
            return
        if group.rank == 0:
            self._tell = group.tell
            return
        last = self._driver.fence()
        for instruction in group.instructions():
            match instruction:
                case Forward():
                    self._launch(instruction)
                case Project():
                    self.logits(instruction.indices)
                case Copy() | Fill():
                    # Rank 0 reports the copy as done for all ranks, so no later step may overtake it here.
                    self.transfer(instruction).synchronize()
            last.synchronize()
            last = self._driver.fence()

    def _places(self, rows: Sequence[ReadyRow]) -> list[int]:
        places: list[int] = []
        if encoding := self._decoder.config.encoding:
            for row in rows:
                readout = row.opening.recipe.readout
                places += encoding.places(row.token_ids, readout.second_segment if readout else None)
        return places

    def _read_out(self, rows: Sequence[ReadyRow], pooler: Pooler) -> Launched:
        """A pooling model's head gives vectors where another's gives logits."""
        indices = [
            self._first_index(row) + (len(row.token_ids) - 1 if pooler.method == "last" else 0)
            for row in rows
            if row.samples
        ]
        driver, size = self._driver, self._driver.max_lines
        parts = [driver.fetch(self.logits(indices[at : at + size])) for at in range(0, len(indices), size)]
        return Launched(rows, driver.fence(), partial(_pooled, rows, parts, pooler.width))

    def _first_index(self, row: ReadyRow) -> int:
        return self._offsets[row.residency_id] + row.start

    def _lines(self, row: ReadyRow) -> list[Line]:
        return lines_of(row, self._first_index(row), reports_logits=self._reports_logits)

    def _launch(self, forward: Forward) -> None:
        self._tell(forward)
        driver, batch = self._driver, self._batch
        driver.upload(batch.token_ids, forward.token_ids)
        driver.upload(batch.positions, forward.positions)
        driver.upload(batch.table_starts, forward.table_starts)
        if batch.places is not None:
            num_padding = len(forward.token_ids) - len(forward.places)
            driver.upload(batch.places, [*forward.places, *[0] * num_padding])
        if forward.table_indices:
            driver.scatter(batch.tables, forward.table_indices, forward.table_blocks)
        if forward.feed:
            group, token_ids = self._model.group, batch.token_ids[: len(forward.feed)]
            if group is None or group.rank == 0:
                driver.feed(token_ids, forward.feed)
            if group is not None:
                group.share(token_ids)
        self._adapter_slots = forward.adapter_slots
        self._forward(len(forward.token_ids), self._decoder_for(forward.adapter_slots))()

    def _decoder_for(self, adapter_slots: Sequence[int]) -> AnyDecoder:
        """Sets the slots of the lines that come next. A step with no adapter pays nothing for them."""
        if not adapter_slots:
            return self._decoder
        assert self._adapters is not None
        self._driver.upload(self._adapters.slots, adapter_slots)
        return self._adapters.decoder

    def _time_step(self, num_tokens: int) -> float:
        token_ids, table = (0,) * num_tokens, list(self._padding_table)  # the pool may already hold KV
        opening = Opening(residency_id=0, token_ids=token_ids, recipe=Recipe(max_length=num_tokens + 1))
        began = time.perf_counter()
        self.run([ReadyRow(opening=opening, start=0, token_ids=token_ids, block_table=table, samples=True)])
        return time.perf_counter() - began

    def _warm(self, size: int, adapter_slots: Sequence[int] = ()) -> None:
        """Run a step of nothing but padding, with all that sampling may need."""
        zeros, starts = [0] * size, [PADDING_START] * size
        self._launch(Forward(zeros, positions=zeros, table_starts=starts, adapter_slots=adapter_slots))
        steerer = Steerer(Opening(0, (0,), Recipe(max_length=2, steering=Steering(repetition_penalty=2))))
        lines = [Line(index=0, num_top=1, steerer=steerer)] * min(size, self._driver.max_lines)
        self._driver.read(self.logits([0] * len(lines)), lines, first=0)
        self._driver.fence().synchronize()

    def _record_forward(self, size: int, decoder: AnyDecoder) -> Callable[[], None]:
        batch, activations = self._batch.first(size), self._activations.first(size)
        return self._driver.record(lambda: decoder.forward(batch, self.store.layers, activations), size)

    def _record_head(self, size: int, decoder: AnyDecoder) -> tuple[Callable[[], None], Tensor, Tensor]:
        """Returns the recording, the hidden states that it reads, and the logits that it writes."""
        picked, logits = self._picked.first(size), self._logits[:size]

        def calls() -> None:
            decoder.final_hidden(picked)
            decoder.head(logits, picked)

        return self._driver.record(calls, size), picked.hidden, logits


def _adapter_slots(rows: Sequence[ReadyRow], num_padding: int) -> list[int]:
    slots: list[int] = []
    if any(row.opening.adapter_slot is not None for row in rows):
        for row in rows:
            slot = row.opening.adapter_slot
            slots += [NO_SLOT if slot is None else slot] * len(row.token_ids)
        slots += [NO_SLOT] * num_padding
    return slots


def _pooled(rows: Sequence[ReadyRow], parts: Sequence[Tensor], width: int) -> list[RowResult]:
    vectors = (vector[:width].tobytes() for part in parts for vector in part.numpy())
    return [row.pooled(next(vectors)) if row.samples else row.succeed(None, ()) for row in rows]


def _sampled(
    rows: Sequence[ReadyRow], counts: Sequence[int], readers: Sequence[Callable[[], list[Reading]]]
) -> list[RowResult]:
    """`counts` has how many lines of logits each row has."""
    readings = chain.from_iterable(read() for read in readers)
    return [_result(row, list(islice(readings, n))) for row, n in zip(rows, counts, strict=True)]


def _result(row: ReadyRow, readings: Sequence[Reading]) -> RowResult:
    logprobs = []
    for reading in readings:
        if not isinstance(reading, Logprob):
            return row.fail(reading)
        logprobs.append(reading)
    sampled = logprobs.pop() if row.samples else None
    return row.succeed(sampled, prompt_logprobs=logprobs)
