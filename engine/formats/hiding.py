"""Keeping markers out of the text. Those that are special tokens reach the parser, and must get no further."""

import re
from collections.abc import Sequence

from creche.engine.formats.pieces import Piece


class Hider:
    def __init__(self, markers: Sequence[str]) -> None:
        self._pattern = re.compile("|".join(map(re.escape, markers)))
        self._starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._longest = max(map(len, markers))
        self._held = Piece("content", "")  # text that may still become a marker

    def filter(self, pieces: list[Piece], *, final: bool) -> list[Piece]:
        shown: list[Piece] = []
        for piece in pieces:
            held, self._held = self._held, Piece("content", "")
            if piece.kind == held.kind:
                piece = Piece(piece.kind, held.text + piece.text)
            else:
                shown.append(held)
            if piece.kind not in ("content", "reasoning"):
                shown.append(piece)
                continue
            *before, last = self._pattern.split(piece.text)
            nearby = range(max(len(last) - self._longest, 0), len(last))
            cut = next((start for start in nearby if last[start:] in self._starts), len(last))
            shown.append(Piece(piece.kind, "".join(before) + last[:cut]))
            self._held = Piece(piece.kind, last[cut:])
        return [piece for piece in (*shown, *[self._held] * final) if piece.text or piece.kind == "end"]
