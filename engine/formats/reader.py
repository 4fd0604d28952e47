"""Parsers written as generators, which read one character at a time and yield when they need more text.

A parser never sees how the text was split into tokens, so no split can change what it finds.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Value = TypeVar("Value")
Parse = Generator[None, None, Value]
Sink = Callable[[str], object]
MAX_REREAD = 1024


class Reader:
    def __init__(self) -> None:
        self._pending: deque[str] = deque()
        self._ended = False
        self._position = self._reread_to = 0
        self.taken: list[str] | None = None  # while it is a list, what is read is kept there

    def feed(self, text: str, *, final: bool) -> None:
        self._pending.extend(text)
        self._ended = final

    def next(self) -> Parse[str]:
        """The next character, or an empty string at the end of the text."""
        while not (self._pending or self._ended):
            yield
        char = self._pending.popleft() if self._pending else ""
        self._position += len(char)
        if self.taken is not None and char:
            self.taken.append(char)
        return char

    def peek(self) -> Parse[str]:
        self.unread(char := (yield from self.next()))
        return char

    def unread(self, text: str) -> None:
        self._pending.extendleft(reversed(text))
        self._position -= len(text)
        if self.taken is not None and text:
            del self.taken[-len(text) :]

    def go_back(self, text: str) -> str:
        """Unread the end of `text`, which was just read, and return the part that stays read.

        It goes back at most `MAX_REREAD` characters, and over no character twice, so an answer full of false
        starts costs no more for each token than any other.
        """
        count = max(min(len(text), MAX_REREAD, self._position - self._reread_to), 0)
        self._reread_to = max(self._reread_to, self._position)
        self.unread(text[len(text) - count :])
        return text[: len(text) - count]

    def accept(self, literal: str) -> Parse[bool]:
        """Read `literal` if it comes next, and otherwise nothing."""
        for index, expected in enumerate(literal):
            if (char := (yield from self.next())) != expected:
                self.unread(literal[:index] + char)
                return False
        return True

    def skip(self, chars: str = " \t\r\n") -> Parse[str]:
        skipped = ""
        while (char := (yield from self.next())) and char in chars:
            skipped += char
        self.unread(char)
        return skipped

    def until(self, marker: str | None, sink: Sink) -> Parse[bool]:
        """Give `sink` the text before `marker`, or all the text if that is None. Say whether it was found."""
        while marker is None or not (yield from self.accept(marker)):
            if not (char := (yield from self.next())):
                return False
            sink(char)
        return True

    def until_any(self, markers: Sequence[str], sink: Sink) -> Parse[str]:
        """Give `sink` the text before the first of these, and return that marker. It is empty at the end."""
        while char := (yield from self.next()):
            for marker in markers:
                if char == marker[0] and (yield from self.accept(marker[1:])):
                    return marker
            sink(char)
        return ""

    def word(self, endings: str, limit: int) -> Parse[str]:
        """Up to `limit` characters, stopping before any of `endings`."""
        word = ""
        while len(word) < limit:
            if (char := (yield from self.next())) in endings:  # which is true of the empty string too
                self.unread(char)
                break
            word += char
        return word

    def json_value(self, sink: Sink) -> Parse[bool]:
        """Give `sink` one JSON value, and say whether it ended. That is found by brackets and quotes alone."""
        depth, quoted, escaped = 0, False, False
        while char := (yield from self.next()):
            if not quoted and depth == 0 and char in ",]}":
                self.unread(char)
                return True
            sink(char)
            if quoted:
                quoted, escaped = escaped or char != '"', char == "\\" and not escaped
            else:
                quoted, depth = char == '"', depth + (char in "[{") - (char in "]}")
            if not quoted and depth == 0 and char in '"]}':
                return True
        return False
