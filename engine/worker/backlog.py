"""What a device remembers: its queue of steps and copies, and each residency's tokens and block table.

The engine sends steps ahead, before it knows their tokens. The backlog fills those in from each step's results.
There is no I/O and no torch here, so the worker and the simulated device run the same code.
"""

from collections import deque
from collections.abc import Callable, Sequence

import attrs

from creche.engine.device.protocol import (
    Close,
    Copy,
    Fill,
    Logprob,
    Opening,
    Row,
    RowResult,
    Step,
    Transfer,
    Withdraw,
)
from creche.engine.worker.steering import DeadEndError, Steerer


@attrs.frozen(eq=False, kw_only=True)
class ReadyRow:
    """A row, with everything that is needed to compute it."""

    opening: Opening
    start: int
    token_ids: Sequence[int]  # one for each position that it computes
    # As in `Row.new_blocks`. It is the same object in all of a residency's rows, and only grows.
    block_table: Sequence[int | None]
    samples: bool  # it reaches the last token that is known, so the next is sampled, or its vector is read
    steerer: Steerer | None = None
    fed: bool = False  # its one token is still being sampled by the step before, so `token_ids` is a dummy
    known: Sequence[int] = ()  # all the residency's tokens so far, in a list that only grows
    draft_room: int = 0
    draft_cost: float = 0.0
    draft: Sequence[int] = ()  # guesses at the next tokens, with which `token_ids` then ends

    @property
    def residency_id(self) -> int:
        return self.opening.residency_id

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def scored(self) -> range:
        """The row's positions whose logits score the prompt token after them."""
        first, stop = self.opening.unscored
        return range(max(self.start, first - 1), min(self.stop, stop - 1))

    def succeed(self, sampled: Logprob | None, prompt_logprobs: Sequence[Logprob]) -> RowResult:
        """The row's result. This also tells the steerer of the token, so call it once."""
        if sampled is None:
            return RowResult(self.residency_id, self.stop, prompt_logprobs=tuple(prompt_logprobs))
        recipe, token_id = self.opening.recipe, sampled.token_id
        completes = self.steerer is not None and self.steerer.accept(token_id)
        return RowResult(
            self.residency_id,
            self.stop,
            token_ids=(token_id,),
            finish_reason=recipe.finish_reason(token_id, self.stop + 1, completes_grammar=completes),
            logprobs=() if recipe.logprobs is None else (sampled,),
            prompt_logprobs=tuple(prompt_logprobs),
        )

    def pooled(self, vector: bytes) -> RowResult:
        """The result of a row that has a readout, and that `samples`."""
        return RowResult(self.residency_id, self.stop, finish_reason="stop", vector=vector)

    def fail(self, problem: str | DeadEndError) -> RowResult:
        is_dead_end = isinstance(problem, DeadEndError)
        return RowResult(self.residency_id, self.start, error=str(problem), dead_end=is_dead_end)


@attrs.define
class _Context:
    """What the device knows of one residency."""

    opening: Opening
    token_ids: list[int]
    steerer: Steerer | None
    block_table: list[int | None] = attrs.Factory(list)
    position: int = 0  # where its next row must start
    num_accepted: int = 0  # drafted tokens, which a `Row` does not count


class Backlog:
    def __init__(self, on_end: Callable[[Opening, Sequence[int]], None] = lambda opening, known: None) -> None:
        """`on_end` is given each residency that is forgotten, with all its tokens."""
        self._on_end = on_end
        self._queued: deque[Step | Transfer] = deque()
        self._contexts: dict[int, _Context] = {}

    def __bool__(self) -> bool:
        return bool(self._queued)

    @property
    def num_residencies(self) -> int:
        return len(self._contexts)

    def open(self, opening: Opening) -> Steerer | None:
        steerer = Steerer(opening) if opening.recipe.steering else None
        self._contexts[opening.residency_id] = _Context(opening, list(opening.token_ids), steerer)
        return steerer

    def accept(self, command: Step | Transfer | Close | Withdraw) -> None:
        match command:
            case Step():
                for opening in command.openings:
                    self.open(opening)
                self._extend_tables(command.rows)
                self._queued.append(command)
            case Copy() | Fill():
                self._queued.append(command)
            case Close():
                for residency_id in command.residency_ids:
                    if context := self._contexts.pop(residency_id, None):
                        self._on_end(context.opening, context.token_ids)
                        if context.steerer is not None:
                            context.steerer.abandoned = True
            case Withdraw():
                self._queued = deque(
                    Step() if isinstance(command, Step) else command for command in self._queued
                )

    def take(self, running: Sequence[ReadyRow] = ()) -> Transfer | list[ReadyRow]:
        """The next in the queue: a copy, or those rows of a step that can be computed.

        `running` is the rows of the step before, if a GPU is still working on that.
        """
        command = self._queued.popleft()
        return command if isinstance(command, Transfer) else self._ready_rows(command, running)

    def peek_drafting(self, running: Sequence[ReadyRow] = ()) -> list[ReadyRow]:
        """What `take` would return, if that is a step with room for a draft."""
        command = self._queued[0]
        if isinstance(command, Step) and any(row.draft_room for row in command.rows):
            return self._ready_rows(command, running)
        return []

    def surviving(self, rows: Sequence[ReadyRow]) -> list[ReadyRow]:
        """The rows that are still valid, of a step that was taken before the previous one's results were in."""
        return [
            row
            for row in rows
            if (context := self._contexts.get(row.residency_id)) and context.position == row.start
        ]

    def record(self, results: Sequence[RowResult]) -> None:
        """Keep the sampled tokens for the rows' next steps. A row that finished or failed has no next step."""
        for result in results:
            context = self._contexts.get(result.residency_id)
            if context is None:
                continue
            context.position = result.position
            context.token_ids += result.token_ids
            context.num_accepted += result.num_accepted
            if result.finish_reason is not None or result.error is not None:
                del self._contexts[result.residency_id]
                self._on_end(context.opening, context.token_ids)

    def _extend_tables(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if row.new_blocks and (context := self._contexts.get(row.residency_id)):
                if not context.block_table:  # its first row, which starts after any cached prefix
                    context.position = row.start
                context.block_table += row.new_blocks

    def _ready_rows(self, step: Step, running: Sequence[ReadyRow]) -> list[ReadyRow]:
        before = {row.residency_id: row for row in running}
        return [ready for row in step.rows if (ready := self._make_ready(row, before.get(row.residency_id)))]

    def _make_ready(self, row: Row, before: ReadyRow | None) -> ReadyRow | None:
        """None if the residency has ended, or if an earlier row did not get as far as this one's start."""
        if (context := self._contexts.get(row.residency_id)) is None:
            return None
        start, stop = row.start + context.num_accepted, row.stop + context.num_accepted
        if start != (before.stop if before else context.position):
            return None
        fed = before is not None and before.samples
        max_stop = context.opening.recipe.max_length - 1
        if fed and stop > max_stop:  # accepted drafts moved it past the answer's end, where it has no block
            return None
        return ReadyRow(
            opening=context.opening,
            start=start,
            token_ids=(0,) if fed else context.token_ids[start:stop],
            block_table=context.block_table,
            samples=stop >= len(context.token_ids),
            steerer=context.steerer,
            fed=fed,
            known=context.token_ids,
            draft_room=row.draft_room and min(row.draft_room, max_stop - stop),
            draft_cost=row.draft_cost,
        )
