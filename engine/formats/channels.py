"""gpt-oss's answers: a series of messages, whose headers say which is reasoning, content or a call."""

import re

from creche.engine.formats.call_reader import CallReader
from creche.engine.formats.reader import MAX_REREAD, Parse, Sink

END, CHANNEL = "<|end|>", "<|channel|>"
NEXT_MESSAGE = "<|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CHANNEL_TAGS = "<|channel|>analysis<|message|>", END


def read_channels(calls: CallReader, starts_thinking: bool) -> Parse[None]:
    reader, out = calls.reader, calls.out

    def body(sink: Sink) -> Parse[None]:
        if (yield from reader.until_any((END, CHANNEL), sink)) == CHANNEL:
            reader.unread(CHANNEL)

    if starts_thinking:
        yield from body(out.reasoning)
    while (header := (yield from _header(calls))) is not None:
        recipient = re.search(r"to=functions\.([^\s<]+)", header)
        if recipient and recipient[1] in calls.tools:
            yield from calls.named(recipient[1])
            yield from body(lambda char: None)
        else:
            yield from body(out.reasoning if f"{CHANNEL}analysis" in header else out.content)


def _header(calls: CallReader) -> Parse[str | None]:
    """The text before a message's body, or None if no message follows."""
    reader = calls.reader
    for start in ("<|start|>", CHANNEL, " to="):
        if (yield from reader.accept(start)):
            chars = [start]
            found = yield from reader.until("<|message|>", chars.append)
            return "".join(chars[:MAX_REREAD]) if found else None
    return None
