"""How the served model writes an answer."""

from collections.abc import Mapping
from typing import Protocol

import attrs

from creche.engine.formats.calls import CHANNELS, FORMATS, CallFormat, detect_format
from creche.engine.formats.channels import CHANNEL_TAGS
from creche.engine.text.prompts import Chat

_THINK = "<think>", "</think>"
REASONING_TAGS = {  # by vLLM's names, in the order in which they are looked for in a chat template
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "nemotron_v3", "olmo3"), _THINK),
    "mistral": ("[THINK]", "[/THINK]"),
    "gemma4": ("<|channel>thought", "<channel|>"),
    "openai_gptoss": CHANNEL_TAGS,
}


class Model(Protocol):
    """The part of `Engine` from which a format is detected."""

    @property
    def chat_template(self) -> str: ...

    @property
    def template_shows_tools(self) -> bool: ...

    def find_token(self, text: str) -> int | None: ...

    def is_special_token(self, token_id: int) -> bool: ...


@attrs.frozen
class ChatFormat:
    calls: CallFormat | None = None  # None if the model is not known to call tools
    reasoning_tags: tuple[str, str] | None = None  # None if it does not reason
    chooses_tools: bool = True  # the operator allows `tool_choice: auto`
    token_ids: Mapping[str, int] = attrs.Factory(dict)  # of the markers that are single tokens
    special: tuple[str, ...] = ()  # those of them that are special tokens

    @classmethod
    def of(
        cls, engine: Model, call_parser: str | None, reasoning_parser: str | None, chooses_tools: bool
    ) -> "ChatFormat":
        """Detect the format from the chat template. --tool-call-parser and --reasoning-parser override that."""
        template = engine.chat_template
        calls = FORMATS.get(call_parser or (engine.template_shows_tools and detect_format(template)) or "")
        if calls is None and not engine.template_shows_tools:
            calls = FORMATS["hermes"]  # which the engine then asks the model for
        shown = (tags for tags in REASONING_TAGS.values() if tags[0] in template)
        tags = REASONING_TAGS.get(reasoning_parser) if reasoning_parser else next(shown, None)
        if calls is CHANNELS or tags == CHANNEL_TAGS:  # one parser reads both
            calls, tags = CHANNELS, CHANNEL_TAGS
        markers = [calls.opener, calls.closer, *calls.markers] if calls else []
        markers += [tags[0].removesuffix("thought"), tags[1]] if tags else []
        token_ids = {text: found for text in markers if (found := engine.find_token(text)) is not None}
        special = tuple(text for text, token_id in token_ids.items() if engine.is_special_token(token_id))
        return cls(calls, tags, chooses_tools, token_ids, special)

    @property
    def has_channels(self) -> bool:
        return self.calls is CHANNELS

    def prepare(self, chat: Chat, effort: str | None) -> Chat:
        """The chat as this model is to see it. `effort` is OpenAI's `reasoning_effort`."""
        if effort is not None:
            variables = {
                "enable_thinking": effort != "none",
                **chat.template_kwargs,
                "reasoning_effort": effort,
            }
            chat = attrs.evolve(chat, template_kwargs=variables)
        return attrs.evolve(chat, call_spelling=self.calls.example) if self.calls else chat
