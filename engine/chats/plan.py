"""How to prompt for a chat's next turn, sample it and read it."""

from typing import Any, Literal

import attrs

from creche.engine.chats.tools import ToolChoice, plan_tools
from creche.engine.formats.channels import FINAL
from creche.engine.formats.chat_format import ChatFormat
from creche.engine.formats.splitter import Reading
from creche.engine.requests.sampling import Sampling
from creche.engine.text.prompts import Chat

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@attrs.frozen
class ChatPlan:
    chat: Chat
    sampling: Sampling
    reading: Reading


def plan_chat(
    chat: Chat, fields: dict[str, Any], model: ChatFormat, choice: ToolChoice, effort: Effort | None
) -> ChatPlan:
    """`fields` are those of `Sampling`, which may not be valid until the model's reasoning has been added."""
    tools = plan_tools(chat.tools or (), choice, model, fields.get("structured"))
    tags, adjusted = model.reasoning_tags, dict[str, Any]()
    if tools.structured:
        adjusted["structured"] = tools.structured
    elif tags and model.has_channels and fields.get("structured"):
        # gpt-oss writes a header before its answer. Count that as reasoning, so the grammar starts after it.
        tags = tags[0], FINAL
    if effort == "none":
        adjusted["thinking_token_budget"] = 0  # in case the template ignores `enable_thinking`
    adjusted |= reasoning_fields(tags)

    reading = attrs.evolve(
        tools.reading,
        reasoning_tags=model.reasoning_tags,
        continues=chat.continue_final_message,
        names_its_tool=choice.mode == "named",
    )
    if not reading.is_plain_text and fields.get("skip_special_tokens", True):
        # Special tokens may mark calls and reasoning. Keep those for the splitter, which then hides them.
        wanted = fields.get("kept_special_tokens", ())
        hidden = tuple(marker for marker in model.special if marker not in wanted)
        adjusted["kept_special_tokens"] = (*wanted, *hidden)
        reading = attrs.evolve(reading, hidden=hidden)
    return ChatPlan(model.prepare(chat, effort), Sampling(**fields | adjusted), reading)


def reasoning_fields(tags: tuple[str, str] | None) -> dict[str, Any]:
    """The fields of `Sampling` for a model with these tags. One that does not reason ignores any budget."""
    return {"reasoning": True, "reasoning_tags": tags} if tags else {"thinking_token_budget": None}
