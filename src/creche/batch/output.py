"""The output file, which is also the only record of how far a run has got.

Rows are only ever appended, so a kill can spoil nothing but the last, and that one has no newline.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path

import msgspec

from creche.batch.errors import BatchError, trying_to
from creche.batch.input import Input
from creche.batch.origin import Origin
from creche.batch.rows import Row, could_begin_row, who_wrote

REMEDY = "choose another output, or remove this one to start again"


@contextmanager
def open_output(path: Path, source: Input) -> Iterator["Output"]:
    """Create and lock it. Nothing in it changes before `Output.resume`."""
    with ExitStack() as exits:
        with trying_to(f"write {path}"):
            if path.exists() and not path.is_file():
                raise BatchError(f"the output is read to go on, so it must be a file, and {path} is not one")
            if path.exists() and path.samefile(source.path):
                raise BatchError(f"{path} is the input: choose another output")
            file = exits.enter_context(FileIO(path, "a+"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # released however the process ends
            except BlockingIOError:
                raise BatchError(f"another run is writing {path}: wait for it, or stop it") from None
        yield Output(path, file, source.last_number)


class Output:
    def __init__(self, path: Path, file: FileIO, last_number: int) -> None:
        self.path = path
        self._file = file
        self._last_number = last_number
        self._done = bytearray(last_number // 8 + 1)  # a bit for each line of the input
        self._failure: BatchError | None = None
        self.num_rows = self.num_failed = 0
        self.first_error: tuple[int, str] | None = None  # the earliest line that failed, and its message

    def has(self, number: int) -> bool:
        return bool(self._done[number // 8] >> number % 8 & 1)

    def resume(self, origin: Origin) -> None:
        """Learn which lines have rows, and drop a half-written one. Refuses a file with anything else in it."""
        with trying_to(f"go on with {self.path}"), open(self._file.fileno(), "rb", closefd=False) as rows:
            rows.seek(0)
            for place, data in enumerate(rows, start=1):
                if data.endswith(b"\n"):
                    if not data.isspace():
                        self._count(self._own_row(data, place, origin))
                elif could_begin_row(data.rstrip(b"\0"), origin) and (self.num_rows or data.strip(b"\0")):
                    # After a power cut, the end of a file may read as zeros.
                    self._file.truncate(rows.tell() - len(data))
                else:
                    self._count(self._own_row(data, place, origin))
                    self._file.write(b"\n")  # the row is whole, and an editor has dropped its newline

    def write(self, row: Row) -> None:
        if self._failure:  # a row after a half-written one would make the file unreadable
            raise self._failure
        try:
            with trying_to(f"write {self.path}"):
                data = memoryview(row.encode())
                while data:
                    data = data[self._file.write(data) :]
        except BatchError as error:
            self._failure = error
            raise
        self._count(row)

    def sync(self) -> None:
        with trying_to(f"write {self.path}"):
            os.fsync(self._file)

    def _own_row(self, data: bytes, place: int, origin: Origin) -> Row:
        try:
            row = msgspec.json.decode(data, type=Row)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise BatchError(f"line {place} of {self.path} is not a row that creche wrote: {REMEDY}") from None
        if writer := who_wrote(row.id, origin):
            raise BatchError(f"{self.path} holds the output of {writer}: {REMEDY}")
        if not 1 <= row.line <= self._last_number or self.has(row.line):
            raise BatchError(f"line {place} of {self.path} is a copy, or has been edited: remove that line")
        return row

    def _count(self, row: Row) -> None:
        self._done[row.line // 8] |= 1 << row.line % 8
        self.num_rows += 1
        if row.error:
            self.num_failed += 1
            error = row.line, row.error.message
            self.first_error = min(self.first_error or error, error)
