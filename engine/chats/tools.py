"""A chat's tools: which calls to look for in the answer, and the grammar that enforces them, if any."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from creche.engine.errors import InvalidRequestError
from creche.engine.formats.call_grammar import CallGrammar, label_tools
from creche.engine.formats.call_reader import MAX_NAME_LENGTH
from creche.engine.formats.chat_format import ChatFormat
from creche.engine.formats.splitter import Reading
from creche.engine.grammars.structured import Structured

ANY_OBJECT = {"type": "object"}
MAX_TOOLS = 512
BAD_CHOICE = "tool_choice must be none, auto, required or one of the tools"
Parameters = dict[str, dict[str, Any]]  # each tool's schema, by its name


@attrs.frozen
class ToolChoice:
    mode: str = "auto"  # or none, required or named
    names: tuple[str, ...] | None = None  # the tools that may be called, if not all
    parallel: bool = True


@attrs.frozen
class ToolPlan:
    reading: Reading = attrs.Factory(Reading)
    structured: Structured | None = None  # replaces the request's own


def names_of(tools: Iterable[object]) -> tuple[str, ...]:
    """The `name` of each of these objects. One that lacks it gets a name that no tool has."""
    names = (tool.get("name") if isinstance(tool, dict) else None for tool in tools)
    return tuple(name if isinstance(name, str) else "" for name in names)


def read_tool_choice(given: str | Mapping[str, Any] | None, parallel: bool) -> ToolChoice:
    """`given` is the `tool_choice` of OpenAI's chats."""
    match given:
        case None | "auto" | "none" | "required":
            return ToolChoice(str(given or "auto"), parallel=parallel)
        case {"function": {"name": str(name)}}:
            return ToolChoice("named", (name,), parallel)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            functions = (
                tool.get("function") if isinstance(tool, dict) else None for tool in tools[: MAX_TOOLS + 1]
            )
            return ToolChoice(mode, names_of(functions), parallel)
    raise InvalidRequestError(BAD_CHOICE, "tool_choice")


def plan_tools(
    tools: Sequence[Mapping[str, Any]], choice: ToolChoice, model: ChatFormat, shape: Structured | None
) -> ToolPlan:
    """`tools` are in OpenAI's form, as chat templates expect. `shape` is what any content must have."""
    parameters = _parameters_by_name(tools)
    if choice.mode == "none" or (choice.mode == "auto" and not tools):
        return ToolPlan()
    names = tuple(parameters) if choice.names is None else choice.names
    if not names or not all(name in parameters for name in names):
        raise InvalidRequestError(BAD_CHOICE, "tool_choice")
    parameters = {name: parameters[name] for name in names}
    reading = Reading(calls=model.calls, tools=parameters, parallel=choice.parallel)
    grammar = CallGrammar(parameters, model.token_ids, choice.parallel)
    if choice.mode == "auto":
        strict = {tool["function"]["name"] for tool in tools if tool["function"].get("strict") is True}
        # The grammar holds only strict tools to their schemas. The others may have any arguments.
        held = {name: schema if name in strict else ANY_OBJECT for name, schema in parameters.items()}
        return _plan_auto(reading, attrs.evolve(grammar, tools=held), model, shape, bool(strict & held.keys()))
    if model.calls and model.has_channels:
        # gpt-oss ends its reasoning only by starting a message in its own format, so it cannot use plain JSON.
        return ToolPlan(reading, grammar.in_format(model.calls, content=False))
    if choice.mode == "required":
        return ToolPlan(attrs.evolve(reading, calls="required"), grammar.required())
    schemas = label_tools(parameters)
    return ToolPlan(
        attrs.evolve(reading, calls="named"), Structured(grammar="start: @schema_0", schemas=schemas)
    )


def _plan_auto(
    reading: Reading, grammar: CallGrammar, model: ChatFormat, shape: Structured | None, is_strict: bool
) -> ToolPlan:
    if model.calls is None or not model.chooses_tools:
        why = "the chat template shows none that creche reads" if model.chooses_tools else "that is turned off"
        flag = "--tool-call-parser" if model.chooses_tools else "--enable-auto-tool-choice"
        raise InvalidRequestError(
            f'tool_choice "auto" needs a format for calls, and {why}: use "required" or a named tool, '
            f"or set {flag}",
            "tool_choice",
        )
    if shape is None:
        return ToolPlan(reading, grammar.in_format(model.calls, content=True) if is_strict else None)
    if shape.kind != "json_schema":  # a pattern or a grammar describes the whole answer, calls and all
        return ToolPlan(reading)
    return ToolPlan(attrs.evolve(reading, calls_or_content=True), grammar.in_format(model.calls, shape.source))


def _parameters_by_name(tools: Sequence[Mapping[str, Any]]) -> Parameters:
    found: Parameters = {}
    if len(tools) > MAX_TOOLS:
        raise InvalidRequestError(f"tools may hold at most {MAX_TOOLS} tools", "tools")
    for index, tool in enumerate(tools):
        is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
        function = tool.get("function") if is_function else None
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(function, dict) or not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise InvalidRequestError(f"tools[{index}] must be a function with a name", "tools")
        schema = function.get("parameters") or {"properties": {}}
        if not isinstance(schema, dict) or name in found:
            raise InvalidRequestError(
                f"tools[{index}] needs a name of its own, and a schema as parameters", "tools"
            )
        found[name] = ANY_OBJECT | schema
    return found
