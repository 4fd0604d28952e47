"""How much work a prompt is to template and tokenize, in the unit of offload.py.

Capping a size at MAX_THREAD_SIZE keeps its job out of the sandbox.
"""

from collections.abc import Mapping, Sequence

import attrs

from creche.engine.door.offload import MAX_THREAD_SIZE
from creche.engine.errors import InvalidRequestError
from creche.engine.measuring import measure
from creche.engine.text.prompts import Chat, Pair, Side, Text, explicit, plain_messages
from creche.nursery import Sliced

MAX_CHAT_VALUES = 250_000
MAX_CHAT_DEPTHS = 8_000_000  # the sum of its values' nesting depths, since a template may indent each value
VALUE_SIZE = 16  # what each value in a chat counts for, on top of its characters


def size_of(given: object, max_characters: float) -> Sliced[int]:
    """A text counts for `max_characters` at most, since a longer one is cut or refused before tokenizing."""
    prompt = explicit(given)
    if isinstance(prompt, Chat):
        return (yield from _size_of_chat(prompt))
    if isinstance(prompt, Text | Pair | Side):
        texts = [text for text in attrs.astuple(prompt, recurse=False) if isinstance(text, str)]
        return VALUE_SIZE + sum(int(min(len(t), max_characters)) * (1 if t.isascii() else 3) for t in texts)
    return min(VALUE_SIZE + (len(prompt) if isinstance(prompt, Sequence) else 0) // 8, MAX_THREAD_SIZE)


def _size_of_chat(chat: Chat, *, is_parsed: bool = False) -> Sliced[int]:
    size = yield from measure((chat.messages, chat.tools, chat.template_kwargs), MAX_CHAT_VALUES)
    if size.num_values > MAX_CHAT_VALUES or size.total_depth > MAX_CHAT_DEPTHS:
        raise InvalidRequestError(
            f"messages, tools and chat_template_kwargs may hold at most {MAX_CHAT_VALUES} keys and values, "
            f"whose depths add up to at most {MAX_CHAT_DEPTHS}",
            "messages",
        )
    # The last term is quadratic because some templates look through all the messages for each message.
    total = size.num_characters + VALUE_SIZE * size.num_values + 4 * size.total_depth + len(chat.messages) ** 2
    calls = (isinstance(m, Mapping) and (m.get("tool_calls") or m.get("function_call")) for m in chat.messages)
    if total <= MAX_THREAD_SIZE and not is_parsed and any(calls):
        # Tool calls' arguments are JSON text here, but the template gets them parsed. Measure that form too.
        yield
        parsed = attrs.evolve(chat, messages=plain_messages(chat.messages))
        return (yield from _size_of_chat(parsed, is_parsed=True))
    # Only JSON's own types are sure to survive pickling, so a chat with any others stays in a thread.
    return total if size.is_plain else min(total, MAX_THREAD_SIZE)
