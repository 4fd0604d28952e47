"""What an answer is made of, whichever model wrote it and whichever API it is for."""

from typing import Literal

import attrs

Kind = Literal["reasoning", "content", "name", "arguments", "end"]


@attrs.define
class Piece:
    kind: Kind  # a call is its name, any number of pieces of its arguments, and an end unless it was cut off
    text: str
    call: int = 0  # for the pieces of a call, its index


class Pieces:
    """Collects what a parser finds, joining neighbours of one kind."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self.num_calls = 0

    def reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def content(self, text: str) -> None:
        self._add("content", text)

    def begin_call(self, name: str) -> None:
        self.num_calls += 1
        self._add("name", name, self.num_calls - 1)

    def arguments(self, text: str) -> None:
        self._add("arguments", text, self.num_calls - 1)

    def end_call(self) -> None:
        self._pieces.append(Piece("end", "", self.num_calls - 1))

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def _add(self, kind: Kind, text: str, call: int = 0) -> None:
        if self._pieces and (self._pieces[-1].kind, self._pieces[-1].call) == (kind, call):
            self._pieces[-1].text += text
        elif text:
            self._pieces.append(Piece(kind, text, call))
