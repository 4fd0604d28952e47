"""The parser of tool calls, for any `CallFormat`."""

from collections.abc import Mapping
from contextlib import suppress

import attrs
import msgspec

from creche.engine.formats.arguments import Schema
from creche.engine.formats.calls import CallFormat, Tagged
from creche.engine.formats.pieces import Pieces
from creche.engine.formats.reader import Parse, Reader, Sink

MAX_NAME_LENGTH = 256
BETWEEN_CALLS = " \t\r\n,;"


@attrs.frozen
class CallReader:
    """Reads calls into `out`. Text that looks like a call but names none of the request's tools is content.

    Each public method returns once no further call can come.
    """

    reader: Reader
    out: Pieces
    tools: Mapping[str, Schema]  # their parameters, by name

    def among_text(self, form: CallFormat) -> Parse[None]:
        while (yield from self.reader.until(form.opener, self.out.content)):
            yield from self._group(form, form.opener)

    def at_start(self, form: CallFormat) -> Parse[None]:
        while (yield from self.reader.accept(form.opener)) or not form.anywhere:
            if not (yield from self._group(form, form.opener if form.anywhere else "")):
                break

    def required(self) -> Parse[None]:
        """[{...}, {...}], which our grammar forces when some call is required."""
        yield from self.reader.accept("[")
        while (yield from self._object()):
            yield from self.reader.skip(BETWEEN_CALLS)
        yield from self.reader.until(None, lambda char: None)  # drops a call that was cut off before its name

    def named(self, name: str) -> Parse[None]:
        """Bare arguments, which our grammar forces when the request names the tool."""
        yield from self.reader.skip()
        if (yield from self.reader.peek()):
            self.out.begin_call(name)
            if (yield from self.reader.json_value(self.out.arguments)):
                self.out.end_call()

    def _group(self, form: CallFormat, opener: str) -> Parse[bool]:
        """Read the calls after an opener, and their closer. Say whether there were any."""
        reader, is_list = self.reader, False

        def first() -> Parse[None]:
            nonlocal is_list
            yield from reader.skip()
            if is_list := (yield from reader.accept("[")):
                yield from reader.skip()
            if is_list or form.has_objects or not form.in_list:
                yield from self._call(form)

        if not (yield from self._attempt(first(), opener)):
            return False
        while is_list:
            yield from reader.skip(BETWEEN_CALLS)
            if (yield from reader.accept("]")) or not (yield from self._attempt(self._call(form))):
                break
        yield from reader.skip()
        yield from reader.accept(form.closer)
        yield from reader.skip(" \t\r\n" if form.anywhere else BETWEEN_CALLS)
        return True

    def _attempt(self, parse: Parse[object], marker: str = "") -> Parse[bool]:
        """Run `parse`, and say whether it began a call.

        If not, the `marker` that came before is passed on as content, and the reader goes back over what
        `parse` read, since a real call may start inside that.
        """
        before, self.reader.taken = self.out.num_calls, []
        yield from parse
        taken, self.reader.taken = self.reader.taken, None
        if self.out.num_calls == before:
            self.out.content(marker + self.reader.go_back("".join(taken)))
        return self.out.num_calls > before

    def _call(self, form: CallFormat) -> Parse[None]:
        if form.has_objects and (yield from self.reader.peek()) == "{":
            yield from self._object()
        elif form.tagged is not None:
            yield from self._tagged(form.tagged)

    def _tagged(self, form: Tagged) -> Parse[None]:
        reader = self.reader
        if not (yield from reader.accept(form.before)):
            return
        name = (yield from reader.word(form.name_ends, MAX_NAME_LENGTH)).strip()
        if name in self.tools and (yield from reader.peek()):  # at the end, it may be part of a longer name
            self.out.begin_call(name)
            if (yield from form.read_arguments(reader, self.out.arguments, self.tools[name])):
                self.out.end_call()
                yield from reader.skip()
                yield from reader.accept(form.after)

    def _object(self) -> Parse[bool]:
        """Read `{"name": ..., "arguments": ...}`, in either order. Arguments stream once the name is known."""
        reader, named, has_arguments = self.reader, False, False
        early: list[str] = []  # arguments that came before the name
        if not (yield from reader.accept("{")):
            return False
        while True:
            yield from reader.skip(" \t\r\n,")
            if (is_closed := (yield from reader.accept("}"))) or (key := (yield from self._string())) is None:
                break
            yield from reader.skip(" \t\r\n:")
            if key == "name" and not named:
                if (name := (yield from self._string())) is None or name not in self.tools:
                    return False
                named = True
                self.out.begin_call(name)
                self.out.arguments("".join(early))
            elif key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                yield from self._arguments(self.out.arguments if named else early.append)
            else:
                yield from reader.json_value(lambda char: None)
        if named and is_closed:
            self.out.arguments("" if has_arguments else "{}")
            self.out.end_call()
        return named

    def _arguments(self, sink: Sink) -> Parse[None]:
        if (yield from self.reader.peek()) == '"':  # some models write them as OpenAI's API does, in a string
            sink((yield from self._string()) or "")
        else:
            yield from self.reader.json_value(sink)

    def _string(self) -> Parse[str | None]:
        if (yield from self.reader.peek()) != '"':
            return None
        chars: list[str] = []
        yield from self.reader.json_value(chars.append)
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode("".join(chars), type=str)
        return None
