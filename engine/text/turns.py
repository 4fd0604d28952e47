"""Rewritings of a chat's messages, each for templates that lack one feature. See template.py."""

import json
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import groupby
from string import Template
from typing import Any

from creche.engine.errors import InvalidRequestError

Message = dict[str, Any]
SYSTEM_ROLES = "system", "developer"
TOOLS_TOLD = Template("""\
You have access to the following tools:
<tools>$tools</tools>

To call a tool, reply in exactly this format, with no other text:
$example""")
# A model that was not taught tools copies any tag around a result, and calls again unless it is told to answer.
RESULT = "The tool returned:\n```\n{}\n```"
AFTER_RESULTS = "If that is enough, answer in plain sentences."


def with_system_first(messages: list[Message]) -> list[Message]:
    """Join all the system messages into one, at the start."""
    systems = [message for message in messages if message["role"] in SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    return [_joined(systems), *others] if systems else others


def with_system_from_user(messages: list[Message]) -> list[Message]:
    return _as_user(messages, dict.fromkeys(SYSTEM_ROLES, "{}"))


def with_results_from_user(messages: list[Message]) -> list[Message]:
    """Each run of tool results becomes a turn of the user's, which ends by asking for the answer."""
    prompted: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        prompted += run
        if role == "tool":
            prompted.append({"role": "user", "content": AFTER_RESULTS})
    return _as_user(prompted, {"tool": RESULT})


def with_tools_told(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], spelling: str
) -> list[Message]:
    """Describe the tools in the system message, with a sample call that is spelled as `Chat.call_spelling`."""
    example = Template(spelling).safe_substitute(name="tool_name", arguments='{"argument": "value"}')
    told = {"role": "system", "content": TOOLS_TOLD.substitute(tools=_json(tools), example=example)}
    if messages[0]["role"] in SYSTEM_ROLES:
        return [_joined([messages[0], told]), *messages[1:]]
    return [told, *messages]


def with_calls_as_text(messages: list[Message], spelling: str) -> list[Message]:
    def written(message: Message) -> Message:
        rest = dict(message)
        calls = [
            Template(spelling).safe_substitute(
                name=function.get("name", ""), arguments=_json(function["arguments"])
            )
            for function in (call["function"] for call in rest.pop("tool_calls"))
        ]
        return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    return [written(message) if "tool_calls" in message else message for message in messages]


def with_one_call_each(messages: list[Message]) -> list[Message]:
    """A turn of several calls becomes a turn for each, followed by its result."""
    split: list[Message] = []
    for index, message in enumerate(messages):
        if len(calls := message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        stop = next(
            (i for i in range(index + 1, len(messages)) if messages[i]["role"] != "tool"), len(messages)
        )
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        results = sorted(messages[index + 1 : stop], key=lambda r: places.get(str(r.get("tool_call_id")), 0))
        for place, call in enumerate(calls):
            split.append(
                (message if place == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
            )
            split += results[place : place + 1]
    # The loop met each of those results again after its turn. Keep only the copy that follows its call.
    return list({id(message): message for message in split}.values())


def with_no_empty_turn(messages: list[Message]) -> list[Message]:
    return [m if m["content"] or "tool_calls" in m else m | {"content": " "} for m in messages]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse any id but nine letters or digits."""

    def short(given: object) -> str:
        text = str(given)
        return text if len(text) == 9 and text.isalnum() else sha256(ascii(text).encode()).hexdigest()[:9]

    def shortened(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {
                "tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]
            }
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id"))}
        return message

    return list(map(shortened, messages))


def _as_user(messages: list[Message], formats: Mapping[str, str]) -> list[Message]:
    """Make the turns of some roles the user's. `formats` has a format string for the content of each such role.

    They are joined to any turns of the user's own beside them, since many templates need roles to alternate.
    """
    rewritten: list[Message] = []
    for _, run in groupby(messages, lambda message: message["role"] == "user" or message["role"] in formats):
        neighbours = list(run)
        if any(message["role"] in formats for message in neighbours):
            texts = (formats.get(message["role"], "{}").format(message["content"]) for message in neighbours)
            neighbours = [{"role": "user", "content": _paragraphs(texts)}]
        rewritten += neighbours
    return rewritten


def _joined(messages: Sequence[Message]) -> Message:
    return messages[0] | {"content": _paragraphs(message["content"] for message in messages)}


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(
            f"tools and their calls must be made of JSON values: {error}", "tools"
        ) from None
