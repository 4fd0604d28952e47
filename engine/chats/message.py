"""What the pieces of an answer add up to: content, reasoning and calls."""

import secrets
import string
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import attrs

from creche.engine.formats.pieces import Piece
from creche.nursery import Sliced


@attrs.frozen
class ToolCall:
    """A call, or in a stream the next part of one. Only a call's first part has its id and name."""

    index: int  # among the calls of its choice
    id: str
    name: str
    arguments: str  # JSON, unless the model was cut off or no grammar held it to that

    def to_dict(self) -> dict[str, Any]:
        """In OpenAI's form."""
        if not self.id:
            return {"function": {"arguments": self.arguments}}
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@attrs.frozen
class Message:
    content: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]


def gather(slices: Iterable[list[Piece]]) -> Sliced[Message]:
    """Join the pieces that a `Splitter` found. A call gets its id in the message that has its name."""
    texts: defaultdict[tuple[str, int], list[str]] = defaultdict(list)  # by kind and call
    numbers: dict[int, None] = {}  # the calls' numbers, as an ordered set
    for pieces in slices:
        for piece in pieces:
            texts[piece.kind, piece.call].append(piece.text)
            if piece.kind in ("name", "arguments"):
                numbers[piece.call] = None
        yield
    calls = []
    for number in numbers:
        name, arguments = "".join(texts["name", number]), "".join(texts["arguments", number])
        calls.append(ToolCall(number, new_call_id() if name else "", name, arguments))
        yield
    return Message("".join(texts["content", 0]), "".join(texts["reasoning", 0]), tuple(calls))


def new_call_id() -> str:
    """Nine letters or digits, which is what Mistral's models write and expect."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
