"""Bytes in, text out: holds back partial characters and whatever may still become a stop string.

The text is the same however the bytes are split.
"""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = (), *, include_stop: bool = False) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.stopped = False

    def push(self, data: bytes, *, final: bool = False, may_stop: bool = True) -> str:
        """The text that is now certain. With `final`, or at a stop string, nothing is kept."""
        text = self._held + self._decoder.decode(data, final)
        if not self._stops:
            return text
        # The stop that is completed first wins, as it would if the text came a character at a time.
        starts = [(stop, text.find(stop, max(len(self._held) - len(stop) + 1, 0))) for stop in self._stops]
        matches = [(start + len(stop), start) for stop, start in starts if start >= 0]
        if matches and may_stop:
            self.stopped = True
            end, start = min(matches)
            return text[: end if self._include_stop else start]
        certain = len(text) if final else min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
