"""Reading a call's arguments in each model's own syntax, and passing them on as JSON while they stream.

Each reader starts just after the call's name, and says whether the arguments were closed. Each also takes a
JSON object, since that is what a grammar makes the model write.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from creche.engine.formats.reader import Parse, Reader, Sink

Schema = Mapping[str, Any]
ReadArguments = Callable[[Reader, Sink, Schema], Parse[bool]]
GEMMA_QUOTE = '<|"|>'
CONSTANTS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
MAX_WORD = 256
MAX_BRANCHES = 16  # of a parameter's `anyOf` that are looked at
HEX_DIGITS = {"x": 2, "u": 4, "U": 8}  # after each of Python's escapes
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": "", "\\": "\\", "'": "'", '"': '"'}


def mistral(reader: Reader, sink: Sink, schema: Schema) -> Parse[bool]:
    """[CALL_ID]id[ARGS]{...}, of which only the object is required."""
    if (yield from reader.accept("[CALL_ID]")):
        yield from reader.word("[{", MAX_WORD)
    yield from reader.accept("[ARGS]")
    yield from reader.skip()
    return (yield from reader.json_value(sink))


def python(reader: Reader, sink: Sink, schema: Schema) -> Parse[bool]:
    """(a=1, b='two')"""
    yield from reader.accept("(")
    if (yield from reader.accept("**")):
        return (yield from reader.json_value(sink)) and (yield from reader.accept(")"))
    return (yield from _literals(reader, sink))


def gemma(reader: Reader, sink: Sink, schema: Schema) -> Parse[bool]:
    """{a:1,b:<|"|>two<|"|>}"""
    yield from reader.accept("{")
    return (yield from _literals(reader, sink))


def xml(reader: Reader, sink: Sink, schema: Schema) -> Parse[bool]:
    """><parameter=a>1</parameter>, where only the schema can tell the number 1 from the string."""
    yield from reader.accept(">")
    yield from reader.skip()
    if (yield from reader.peek()) == "{":
        return (yield from reader.json_value(sink))
    sink("{")
    separator = ""
    while (yield from reader.accept("<parameter=")):
        name = (yield from reader.word(">", MAX_WORD)).strip()
        yield from reader.accept(">")
        sink(f"{separator}{_quoted(name)}: ")
        if not (yield from _xml_value(reader, sink, _types_of(schema, name))):
            return False
        separator = ", "
        yield from reader.skip()
    if is_closed := (yield from reader.accept("</function>")):
        reader.unread("</function>")
        sink("}")
    return is_closed


def _xml_value(reader: Reader, sink: Sink, types: set[str]) -> Parse[bool]:
    """A line break on either side of the value belongs to the tags."""
    endings = "\n</parameter>", "</parameter>"
    yield from reader.accept("\n")
    if types == {"string"}:
        return (yield from _raw_string(reader, sink, *endings))
    chars: list[str] = []
    if not (yield from reader.until_any(endings, chars.append)):
        return False
    text = "".join(chars)
    value = CONSTANTS.get(text.strip(), text.strip())
    with suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(value, type=msgspec.Raw)
        kinds = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null", '"': "quoted"}
        if "string" not in types or kinds.get(value[0], "number") in types:
            sink(value)
            return True
    sink(_quoted(text))
    return True


def _types_of(schema: Schema, name: str) -> set[str]:
    """The JSON types that a parameter may have, with `number` for integers too. Empty if they are not known."""

    def listed(value: object) -> list[Any]:
        return value[:MAX_BRANCHES] if isinstance(value, list) else [value]

    properties = schema.get("properties")
    if not isinstance(properties, dict) or not isinstance(own := properties.get(name), dict):
        return set()
    branches = [own, *listed(own.get("anyOf")), *listed(own.get("oneOf"))]
    types = (kind for branch in branches if isinstance(branch, dict) for kind in listed(branch.get("type")))
    return {"number" if kind == "integer" else kind for kind in types if isinstance(kind, str)}


def _literals(reader: Reader, sink: Sink) -> Parse[bool]:
    """Keys and values in Python's syntax or Gemma's, up to the bracket that closes the one just read."""
    sink("{")
    depth, comma = 1, ""  # a comma is held back, since JSON allows none before a closing bracket
    while depth:
        yield from reader.skip()
        if not (char := (yield from reader.next())):
            return False
        if char == ",":
            comma = ", "
        elif char in ":=":
            sink(": ")
        elif char in ")]}":
            depth, comma = depth - 1, ""
            sink("}" if char == "}" or not depth else "]")
        elif char in "([{":
            sink(comma + ("{" if char == "{" else "["))
            depth, comma = depth + 1, ""
        else:
            sink(comma)
            comma = ""
            reader.unread(char)
            yield from _scalar(reader, sink)
    return True


def _scalar(reader: Reader, sink: Sink) -> Parse[None]:
    if (yield from reader.accept(GEMMA_QUOTE)):
        yield from _raw_string(reader, sink, GEMMA_QUOTE)
        return
    for quote in ('"""', "'''", '"', "'"):
        if (yield from reader.accept(quote)):
            yield from _escaped_string(reader, sink, quote)
            return
    word = (yield from reader.word(",:=()[]{}", MAX_WORD)).strip()
    is_key = (yield from reader.peek()) in (":", "=")
    value = None if is_key else word if NUMBER.fullmatch(word) else CONSTANTS.get(word)
    sink(value or _quoted(word))


def _raw_string(reader: Reader, sink: Sink, *endings: str) -> Parse[bool]:
    sink('"')
    if is_closed := bool((yield from reader.until_any(endings, lambda char: sink(_quoted(char)[1:-1])))):
        sink('"')
    return is_closed


def _escaped_string(reader: Reader, sink: Sink, quote: str) -> Parse[None]:
    sink('"')
    while (found := (yield from reader.until_any((quote, "\\"), lambda c: sink(_quoted(c)[1:-1])))) == "\\":
        char = yield from reader.next()
        digits = yield from reader.word("\\" + quote, HEX_DIGITS.get(char, 0))
        if char in HEX_DIGITS and re.fullmatch("[0-9a-fA-F]+", digits) and int(digits, 16) < 0x110000:
            sink(json.dumps(chr(int(digits, 16)))[1:-1])  # in ASCII, since it may be half of a surrogate pair
        else:
            sink(_quoted(ESCAPES.get(char, "\\" + char) + digits)[1:-1])
    sink('"' if found else "")


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()
