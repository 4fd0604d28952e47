"""The reader's end of a chat."""

from collections.abc import Sequence
from typing import Any

import attrs
import trio

from creche.engine.chats.message import gather
from creche.engine.chats.plan import ChatPlan
from creche.engine.chats.results import ChatDelta, ChatResult
from creche.engine.formats.splitter import Splitter
from creche.engine.requests.results import Delta, Usage
from creche.engine.requests.stream import Stream
from creche.nursery import Pace, Sliced


class ChatStream:
    """A `Stream` whose deltas come with their content, reasoning and calls."""

    def __init__(self, stream: Stream, plans: Sequence[ChatPlan]) -> None:
        self._stream = stream
        self._readings = [plan.reading for plan in plans for _ in range(plan.sampling.n)]  # by choice
        self._splitters: dict[int, Splitter] = {}  # of the choices that are under way

    @property
    def id(self) -> str:
        return self._stream.id

    @property
    def prompts(self) -> list[tuple[int, ...]]:
        """The token ids of each choice's prompt, by the choice's index."""
        return self._stream.prompts

    @property
    def usage(self) -> Usage:
        """The token counts for what has been read so far."""
        return self._stream.usage

    @property
    def system_fingerprint(self) -> str | None:
        return self._stream.system_fingerprint

    def __aiter__(self) -> "ChatStream":
        return self

    async def __anext__(self) -> ChatDelta:
        delta = await anext(self._stream)
        # The delta has left the stream, so a cancellation here would lose it. Its size bounds the delay.
        with trio.CancelScope(shield=True):
            read = await Pace().run(self._read(delta))
        return read  # noqa: RET504 (mypy does not know that this scope is never cancelled)

    async def result(self) -> ChatResult:
        """Read to the end, and merge each choice's remaining deltas into one."""
        result, pace = await self._stream.result(), Pace()
        choices = tuple([await pace.run(self._read(choice)) for choice in result.choices])
        return ChatResult(**_fields(result, choices=choices))

    def _read(self, delta: Delta) -> Sliced[ChatDelta]:
        index, final = delta.index, delta.finish_reason is not None
        splitter = self._splitters.pop(index, None)
        splitter = splitter or Splitter(self._readings[index], self._stream.starts_thinking(index))
        if not final:
            self._splitters[index] = splitter
        message = yield from gather(splitter.feed_in_slices(delta.text, final=final))
        reason = splitter.finish_reason(delta.finish_reason)
        return ChatDelta(**_fields(delta, finish_reason=reason), **_fields(message))


def _fields(value: attrs.AttrsInstance, **changes: object) -> dict[str, Any]:
    """The keywords with which `value`'s class would make it again, with these changes."""
    return {field.alias: getattr(value, field.name) for field in attrs.fields(type(value))} | changes
