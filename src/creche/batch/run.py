"""Running every line that has no row yet.

Each line is a task, and writes its row when it ends. Rows in the input's order would have to wait for the
slowest line, and then either memory would grow or the engine would run dry.
"""

import tempfile
from collections.abc import Callable
from typing import IO

import msgspec
import trio

import creche
from creche.batch.answers import Answerer
from creche.batch.client import Client
from creche.batch.errors import BatchError, trying_to
from creche.batch.input import Input
from creche.batch.lines import Line
from creche.batch.origin import Origin
from creche.batch.output import Output
from creche.batch.rows import Row
from creche.http.service import Service
from creche.nursery import first_error, open_plain_nursery

LINES_IN_A_SLICE = 1024  # lines that already have rows never wait, so yield to trio after this many


class Room:
    """Bounds the lines under way, in number and in bytes."""

    def __init__(self, max_lines: int, max_bytes: int) -> None:
        self._lines_left, self._bytes_left = max_lines, max_bytes
        self._waiting = trio.lowlevel.ParkingLot()

    async def enter(self, line: Line) -> None:
        while self._lines_left <= 0 or self._bytes_left <= 0:
            await self._waiting.park()
        self._lines_left -= 1
        self._bytes_left -= len(line.data)

    def leave(self, line: Line) -> None:
        self._lines_left += 1
        self._bytes_left += len(line.data)
        self._waiting.unpark_all()


async def run_lines(
    service: Service,
    engine: creche.Engine,
    source: Input,
    output: Output,
    origin: Origin,
    on_row: Callable[[], object] = lambda: None,
) -> None:
    """Raises `BatchError` if the engine fails for good, or a file does. The lines under way then get no row."""
    options = engine.options
    answerer = Answerer(Client(service), origin, options.seed or 0)
    # Twice the slots, so that for each line that runs, another is tokenized and ready to take its slot.
    room = Room(min(2 * options.num_slots_in_all, options.max_num_queued_reqs), service.budget.total_bytes // 8)

    async def run(line: Line, doubtful: IO[bytes]) -> None:
        row = await answerer.row_for(line)
        # A 5xx may be the first sign that the device is failing for good. So hold its row back until all the
        # lines are done: if the run stops before that, the next one tries the line again.
        if row.response and row.response.status_code >= 500:
            doubtful.write(row.encode())
        else:
            output.write(row)
        room.leave(line)
        on_row()

    async def stop_on_failure() -> None:
        cause = await engine.wait_for_failure()
        raise BatchError(f"the engine cannot go on: {cause}") from cause

    with (
        service.attach(engine),
        trying_to("keep a temporary file"),
        tempfile.SpooledTemporaryFile(1 << 20) as doubtful,
        first_error(),
    ):
        async with open_plain_nursery() as watching:
            watching.start_soon(stop_on_failure)
            async with open_plain_nursery() as running:
                for line in source.lines():
                    if line.index % LINES_IN_A_SLICE == 0:
                        await trio.lowlevel.checkpoint()
                    if not output.has(line.number):
                        await room.enter(line)
                        running.start_soon(run, line, doubtful, name=f"line {line.number}")
            watching.cancel_scope.cancel()
        doubtful.seek(0)
        for data in doubtful:
            output.write(msgspec.json.decode(data, type=Row))
        output.sync()
