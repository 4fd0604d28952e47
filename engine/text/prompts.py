"""The forms that a prompt may take."""

from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from itertools import cycle
from typing import Any, Self

import attrs
import msgspec
import numpy as np

from creche.engine.errors import InvalidRequestError

ChatMessage = Mapping[str, Any]
MAX_MESSAGES = 10_000
# Decodes tool calls' arguments. Python parses the floats, since msgspec takes 26 µs over one such as 1e308.
ARGUMENTS = msgspec.json.Decoder(float_hook=float)
# For each type of part that a message's content may have, the key that holds its text.
TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


@attrs.frozen
class Text:
    """Text, with an option for how it is tokenized. A plain string takes the default."""

    text: str
    add_special_tokens: bool = True


@attrs.frozen
class Chat:
    """Messages, with options for how the template renders them. A plain list takes the defaults."""

    messages: Sequence[ChatMessage]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = attrs.Factory(dict)
    tools: Sequence[Mapping[str, Any]] | None = None  # in OpenAI's form
    add_special_tokens: bool = False  # most templates write their own
    # How the model is to write a call, where the template does not show it. It has $name and $arguments.
    call_spelling: str = '<tool_call>[{"name": "$name", "arguments": $arguments}]</tool_call>'


@attrs.frozen
class Pair:
    """Two texts for a pooling model to score against each other."""

    query: str
    document: str

    @classmethod
    def each(cls, query: str | Sequence[str], documents: str | Sequence[str]) -> list[Self]:
        """One query with each document, or each query with the document at its own index."""
        queries, documents = ([x] if isinstance(x, str) else listed(x) for x in (query, documents))
        if not (isinstance(queries, list | tuple) and isinstance(documents, list | tuple)):
            raise InvalidRequestError(
                "the query and the documents must each be a text or a list of texts", "documents"
            )
        if len(queries) not in (1, len(documents)):
            problem = f"there are {len(queries)} queries for {len(documents)} documents"
            raise InvalidRequestError(f"{problem}: give one, or one for each", "queries")
        return list(map(cls, cycle(queries), documents))


@attrs.frozen
class Side:
    """The query or the document of a `Pair`. An embedding model embeds each by itself, to compare them."""

    text: str
    max_tokens: int | None


OnePrompt = str | Text | Chat | Sequence[int] | Sequence[ChatMessage]
Prompt = OnePrompt | Sequence[OnePrompt]


def listed(given: Any) -> Any:
    """An array, a generator or the like as a list. Anything else is returned unchanged."""
    if isinstance(given, str | bytes | list | tuple | range | Mapping | Set) or not isinstance(given, Iterable):
        return given
    return given.tolist() if isinstance(given, np.ndarray) else list(given)


def is_many(prompt: object) -> bool:
    """Whether it is a list of prompts, as opposed to one prompt's tokens or messages."""
    if not isinstance(prompt, list | tuple) or not prompt or isinstance(prompt[0], int | Mapping):
        return False
    return any(isinstance(item, str | Text | Chat | Pair | list | tuple) for item in prompt)


def split_prompts(prompt: Prompt | Sequence[Pair]) -> Sequence[Any]:
    """Return a list of prompts unchanged, and wrap a single prompt in a list."""
    given = listed(prompt)
    return given if is_many(given) else [given]


def explicit(prompt: object) -> object:
    """Wrap a string in a `Text` and a list of messages in a `Chat`. Anything else is returned unchanged."""
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        return Chat(prompt)
    return Text(prompt) if isinstance(prompt, str) else prompt


def plain_messages(messages: Sequence[ChatMessage]) -> list[dict[str, Any]]:
    """The messages as templates expect them, each with a role and its content as one string."""
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise InvalidRequestError(f"messages must hold from 1 to {MAX_MESSAGES} messages", "messages")
    return [_plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def text_of(content: object) -> str | None:
    """A message's content as one string, or None if it is not all text."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    texts = [part.get(_text_key(part)) if isinstance(part, Mapping) else part for part in content]
    return "\n".join(texts) if all(isinstance(text, str) for text in texts) else None  # type: ignore[arg-type]


def _text_key(part: Mapping[str, Any]) -> str | None:
    return TEXT_KEYS.get(kind) if isinstance(kind := part.get("type", "text"), str) else None


def _plain_message(message: ChatMessage, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise InvalidRequestError(f"{where} must be an object with a role", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    # A turn of the user's with no `content` key at all is more likely a typo than meant to be empty.
    may_be_empty = "content" in message or role not in ("user", "system", "developer")
    plain["content"] = text_of(plain.get("content", plain.get("refusal", "") if may_be_empty else None))
    if plain["content"] is None:
        raise InvalidRequestError(
            f"{where}.content must be a string or a list of text parts: creche takes no images, audio or video",
            "messages",
        )
    # `function` and `function_call` are OpenAI's older spellings.
    if role == "function":
        plain["role"] = "tool"
    older = [{"function": plain.pop("function_call")}] if "function_call" in plain else None
    if calls := plain.pop("tool_calls", None) or older:
        plain["tool_calls"] = _with_parsed_arguments(calls, where)
    if isinstance(reasoning := plain.get("reasoning") or plain.get("reasoning_content"), str):
        plain |= {"reasoning": reasoning, "reasoning_content": reasoning}  # templates read one or the other
        if not plain["content"]:
            plain.setdefault("thinking", reasoning)  # gpt-oss's name, which its template refuses beside content
    return plain


def _with_parsed_arguments(calls: Any, where: str) -> list[dict[str, Any]]:
    try:
        return [
            {"type": "function", **call}
            | {"function": {**call["function"], "arguments": _parsed(call["function"].get("arguments"))}}
            for call in calls
        ]
    except (TypeError, KeyError, AttributeError, RecursionError):
        problem = "must be a list of calls, each with a function"
        raise InvalidRequestError(f"{where}.tool_calls {problem}", "messages") from None


def _parsed(arguments: object) -> Mapping[str, Any]:
    """Clients send arguments as JSON text, and templates expect objects.

    A model wrote the text, and may have been cut off or wrong. Refusing it would end the conversation for good,
    so it stands for no arguments.
    """
    with suppress(ValueError, msgspec.DecodeError):
        arguments = ARGUMENTS.decode(arguments) if isinstance(arguments, str) else arguments
    return arguments if isinstance(arguments, Mapping) else {}
