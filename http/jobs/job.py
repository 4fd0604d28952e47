"""A job: what a client asked for, in no API's terms."""

from typing import Any

import attrs

import creche
from creche.engine.chats.plan import Effort, plan_chat, reasoning_fields
from creche.engine.chats.tools import ToolChoice
from creche.engine.formats.chat_format import ChatFormat
from creche.engine.formats.splitter import Reading


@attrs.frozen(kw_only=True)
class Job:
    prompts: list[Any]
    sampling: creche.Sampling
    reading: Reading = attrs.Factory(Reading)
    priority: int = 0
    timeout: float | None = None
    cache_salt: str | None = None
    adapter: str | None = None


def text_job(prompts: list[Any], fields: dict[str, Any], model: ChatFormat) -> Job:
    """Continuing plain text. `fields` are those of `Sampling`."""
    if fields.get("thinking_token_budget") is not None:
        fields = fields | reasoning_fields(model.reasoning_tags)
    return Job(prompts=prompts, sampling=creche.Sampling(**fields))


def chat_job(
    chat: creche.Chat,
    fields: dict[str, Any],
    model: ChatFormat,
    choice: ToolChoice,
    effort: Effort | None = None,
    shows_reasoning: bool = True,
) -> Job:
    """A chat's next turn, sampled so that its reasoning and calls can be read. `fields` are `Sampling`'s."""
    plan = plan_chat(chat, fields, model, choice, effort)
    reading = attrs.evolve(plan.reading, shows_reasoning=shows_reasoning)
    return Job(prompts=[plan.chat], sampling=plan.sampling, reading=reading)
