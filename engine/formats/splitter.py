"""Splitting one choice's text into reasoning, content and tool calls, as it streams."""

from collections.abc import Iterator, Mapping
from typing import Literal

import attrs

from creche.engine.formats.arguments import Schema
from creche.engine.formats.call_reader import CallReader
from creche.engine.formats.calls import CHANNELS, CallFormat
from creche.engine.formats.channels import CHANNEL_TAGS, read_channels
from creche.engine.formats.hiding import Hider
from creche.engine.formats.pieces import Piece, Pieces
from creche.engine.formats.reader import MAX_REREAD, Parse, Reader

CHARACTERS_IN_A_SLICE = 512


@attrs.frozen(kw_only=True)
class Reading:
    """What to look for in an answer. By default nothing, so that all of it is content."""

    calls: CallFormat | Literal["required", "named"] | None = None  # the two words are for our own grammars
    tools: Mapping[str, Schema] = attrs.Factory(dict)  # their parameters, by name
    calls_or_content: bool = False  # the answer is one or the other, so an opener inside the content is content
    parallel: bool = True  # if not, only the first call is passed on
    names_its_tool: bool = False  # `tool_choice` left the model no choice of what to call
    reasoning_tags: tuple[str, str] | None = None
    shows_reasoning: bool = True
    continues: bool = False  # the answer goes on from the prompt's own text, so a space at its start counts
    hidden: tuple[str, ...] = ()  # markers to take out of the content and the reasoning

    @property
    def is_plain_text(self) -> bool:
        return self.calls is None and self.reasoning_tags is None


class Splitter:
    def __init__(self, reading: Reading, starts_thinking: bool = False) -> None:
        self._reading = reading
        self._reader, self._out = Reader(), Pieces()
        self._hider = Hider(reading.hidden) if reading.hidden else None
        self._parser = self._answer(starts_thinking)
        self.num_calls = self._num_ended = 0
        self.has_reasoned = False

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and none of them was cut off."""
        return 0 < self.num_calls == self._num_ended

    def finish_reason(self, reason: str | None) -> str | None:
        """A chat's, given the engine's. As in OpenAI's API, it stays "stop" for a call to a named tool."""
        has_chosen_calls = self.has_whole_calls and not self._reading.names_its_tool
        return "tool_calls" if reason == "stop" and has_chosen_calls else reason

    def feed_in_slices(self, text: str, *, final: bool) -> Iterator[list[Piece]]:
        for first in range(0, len(text) or 1, CHARACTERS_IN_A_SLICE):
            stop = first + CHARACTERS_IN_A_SLICE
            yield self.feed(text[first:stop], final=final and stop >= len(text))

    def feed(self, text: str, *, final: bool) -> list[Piece]:
        self._reader.feed(text, final=final)
        next(self._parser, None)
        reading, pieces = self._reading, []
        for piece in self._out.take():
            self.has_reasoned |= piece.kind == "reasoning"
            if (reading.parallel or piece.call == 0) and (reading.shows_reasoning or piece.kind != "reasoning"):
                pieces.append(piece)
                self.num_calls += piece.kind == "name"
                self._num_ended += piece.kind == "end"
        return self._hider.filter(pieces, final=final) if self._hider else pieces

    def _answer(self, starts_thinking: bool) -> Parse[None]:
        reading, form = self._reading, self._reading.calls
        calls = CallReader(self._reader, self._out, reading.tools)
        if form is CHANNELS or reading.reasoning_tags == CHANNEL_TAGS:
            yield from read_channels(calls, starts_thinking)
        else:
            if reading.reasoning_tags is not None:
                yield from self._reasoning(*reading.reasoning_tags, starts_thinking)
            if isinstance(form, CallFormat):
                is_mixed = form.anywhere and not reading.calls_or_content
                yield from calls.among_text(form) if is_mixed else calls.at_start(form)
            elif form is not None:
                yield from calls.required() if form == "required" else calls.named(next(iter(reading.tools)))
        yield from self._reader.until(None, self._out.content)

    def _reasoning(self, opener: str, closer: str, has_begun: bool) -> Parse[None]:
        reader = self._reader
        space = yield from reader.skip()
        if (yield from reader.accept(opener)):
            yield from reader.skip()
        elif has_begun:
            self._out.reasoning(space if self._reading.continues else "")
        else:  # there is no reasoning, so the space belongs to what follows
            self._out.content(space[:-MAX_REREAD])
            return reader.unread(space[-MAX_REREAD:])
        yield from reader.until(closer, self._out.reasoning)
        yield from reader.skip()
        return None
