"""The input file. It is read once to count and identify its lines, and again to run them."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from io import TextIOWrapper
from itertools import count
from pathlib import Path

from creche.batch.errors import BatchError, trying_to
from creche.batch.lines import BadLineError, Line

PIECE_CHARACTERS = 1 << 20
PADDING = " \t\n\ufeff"  # files that were joined have a byte order mark where each one began


@contextmanager
def open_input(path: Path, max_line_bytes: int) -> Iterator["Input"]:
    with ExitStack() as exits:
        with trying_to(f"read {path}"):
            if path.exists() and not path.is_file():
                raise BatchError(f"the input is read twice, so it must be a file, and {path} is not one")
            file = exits.enter_context(path.open("rb"))
            # Bytes that are not UTF-8 are kept, so that they spoil only their own line.
            text = TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")
        yield Input(path, text, max_line_bytes)


class Input:
    def __init__(self, path: Path, file: TextIOWrapper, max_line_bytes: int) -> None:
        self.path = path
        self._file = file
        self._max_line_bytes = max_line_bytes
        self._stamp = self._current_stamp()
        self.digest = self._digest()
        self.num_requests = self.last_number = 0
        for line in self.lines():
            self.num_requests, self.last_number = self.num_requests + 1, line.number
        self._check_format()

    def lines(self) -> Iterator[Line]:
        """The lines that are not empty. Of one that is too long, only the start is held in memory."""
        most, indices = self._max_line_bytes, count()
        with trying_to(f"read {self.path}"):
            self._file.seek(0)
            for number, text in enumerate(iter(partial(self._file.readline, most + 1), ""), start=1):
                is_cut = len(text) > most and not text.endswith("\n")
                while is_cut and (rest := self._file.readline(PIECE_CHARACTERS)) and not rest.endswith("\n"):
                    pass  # skip the rest of the line
                self._check_unchanged()
                if (data := _encode(text.strip(PADDING))) or is_cut:
                    yield Line(number, next(indices), data, is_too_long=is_cut or len(data) > most)
            self._check_unchanged()

    def _digest(self) -> str:
        """A hash of the text, not of the bytes, so it is the same in any encoding and with any line ends."""
        digest = hashlib.sha256()
        with trying_to(f"read {self.path}"):
            while text := self._file.read(PIECE_CHARACTERS):
                digest.update(_encode(text))
        return digest.hexdigest()

    def _check_format(self) -> None:
        """Refuse a file of another kind, such as a CSV or an archive, instead of failing each of its lines."""
        first_problem = None
        for line in self.lines():
            try:
                line.fields()
            except BadLineError as error:
                first_problem = first_problem or f"On line {line.number}, {error}"
            else:
                return
        if first_problem:
            raise BatchError(
                f"{self.path} must be plain text with a JSON object on each line, and has none. {first_problem}"
            )

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise BatchError(f"{self.path} changed while it was being read: put the original back to go on")

    def _current_stamp(self) -> tuple[int, int]:
        stat = os.fstat(self._file.fileno())
        return stat.st_size, stat.st_mtime_ns


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
