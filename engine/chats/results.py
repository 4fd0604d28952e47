"""What a caller of `chat` gets back."""

from typing import Any

import attrs

from creche.engine.chats.message import ToolCall
from creche.engine.requests.results import Delta, Result


@attrs.frozen(kw_only=True)
class ChatDelta(Delta):
    """A `Delta`, with its `text` read as content, reasoning and calls. It may finish with "tool_calls"."""

    content: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]

    @property
    def message(self) -> dict[str, Any]:
        """A whole answer as the assistant's turn, to append to the chat's messages."""
        calls = [call.to_dict() for call in self.tool_calls]
        others = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {k: v for k, v in others.items() if v}


@attrs.frozen(kw_only=True)
class ChatResult(Result):
    """Every choice of a chat, in order. The properties are those of the first."""

    choices: tuple[ChatDelta, ...]

    @property
    def content(self) -> str:
        return self.choices[0].content

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self.choices[0].message
