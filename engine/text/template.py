"""Fitting a chat to a template, so that nothing in it is dropped or refused for want of a feature.

Templates differ in what they can show, and drop the rest without a word. Each is tried once on small chats,
and what it cannot show is then rewritten into turns that it can.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from creche.engine.errors import InvalidRequestError, StartupError
from creche.engine.text import turns
from creche.engine.text.prompts import Chat, plain_messages
from creche.engine.text.tokenizer import Tokenizer


@attrs.frozen(kw_only=True)
class Template:
    """What a template can show. The defaults are those of one that needs no help."""

    variables: Mapping[str, Any] = attrs.Factory(dict)  # the operator's defaults for `Chat.template_kwargs`
    knows_developer: bool = True
    shows_system: bool = True
    shows_later_system: bool = True  # one that is not the first message
    shows_tools: bool = True
    shows_calls: bool = True
    shows_second_call: bool = True  # in the same turn
    shows_results: bool = True
    takes_any_id: bool = True
    takes_empty_turn: bool = True  # of the assistant's, such as one that was all reasoning
    needs_descriptions: bool = False  # it fails on a tool that has none

    def fit(self, chat: Chat) -> Chat:
        messages, tools = plain_messages(chat.messages), chat.tools
        if not self.knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if not self.shows_later_system:
            messages = turns.with_system_first(messages)
        if tools and not self.shows_tools:
            messages, tools = turns.with_tools_told(messages, tools, chat.call_spelling), None
        if tools and self.needs_descriptions:
            tools = [_described(tool) for tool in tools]
        if not (self.shows_tools and self.shows_calls):
            messages = turns.with_calls_as_text(messages, chat.call_spelling)
        elif not self.shows_second_call:
            messages = turns.with_one_call_each(messages)
        if not (self.shows_tools and self.shows_results):
            messages = turns.with_results_from_user(messages)
        if not self.takes_any_id:
            messages = turns.with_short_ids(messages)
        if not self.takes_empty_turn:
            messages = turns.with_no_empty_turn(messages)
        if not self.shows_system:
            messages = turns.with_system_from_user(messages)
        variables = {**self.variables, **chat.template_kwargs}
        return attrs.evolve(chat, messages=messages, tools=tools, template_kwargs=variables)


def _described(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
        return tool
    return {**tool, "function": {**function, "description": function.get("description") or ""}}


def try_template(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> Template:
    """Render small chats that each use one feature, and look for a marker from that feature in the result."""

    def shows(text: str, *messages: dict[str, Any], offered: Mapping[str, Any] | None = None) -> bool:
        tools = [offered or tool] if offered or needs_tools else None
        chat = Chat(messages, tools=tools, template_kwargs=variables)
        try:
            return text in tokenizer.render(chat)
        except InvalidRequestError as error:
            if error.param == "chat_template_kwargs":
                raise StartupError(f"in --default-chat-template-kwargs: {error}") from None
            return False

    def shows_after_calls(text: str, *ids: str) -> bool:
        calls = [{"id": i, "function": {"name": "f", "arguments": {"a": f"argument-{i}"}}} for i in ids]
        results = [{"role": "tool", "name": "f", "tool_call_id": i, "content": f"result-{i}"} for i in ids]
        return shows(text, user, {"role": "assistant", "tool_calls": calls}, *results, offered=tool)

    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": []}
    tool = {"type": "function", "function": {"name": "f", "description": "a-tool", "parameters": parameters}}
    bare = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    user, assistant, system = ({"role": r, "content": f"turn-{r}"} for r in ("user", "assistant", "system"))
    needs_tools = False
    if not shows("turn-user", user):
        needs_tools = True  # some templates fail on any chat that has no tools, so give every trial one
    if not shows("turn-user", user):  # there is no template, or one so unusual that nothing can be learned
        return Template(variables=variables)
    return Template(
        variables=variables,
        # Many templates print any role that they are given, so trying it is not enough.
        knows_developer=any(f"{q}developer{q}" in tokenizer.chat_template for q in "'\"")
        and shows("turn-system", system | {"role": "developer"}, user),
        shows_system=shows("turn-system", system, user),
        shows_later_system=shows("turn-system", user, assistant, system, user),
        shows_tools=shows("a-tool", user, offered=tool),
        shows_calls=shows_after_calls("argument-111111111", "111111111"),
        shows_second_call=shows_after_calls("argument-222222222", "111111111", "222222222"),
        shows_results=shows_after_calls("result-111111111", "111111111"),
        takes_any_id=shows_after_calls("result-call_1", "call_1"),
        takes_empty_turn=shows("turn-user", user, assistant | {"content": ""}, user),
        needs_descriptions=not shows("turn-user", user, offered=bare),
    )
