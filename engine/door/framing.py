"""A pooling model's prompts: each text or pair is cut to fit, and then framed in its special tokens."""

from collections.abc import Sequence

from creche.engine.device.protocol import Readout
from creche.engine.door.door import Door, check_unicode
from creche.engine.errors import InvalidRequestError
from creche.engine.requests.pooling import Pooling
from creche.engine.text.prompts import Pair, Side, Text
from creche.engine.text.tokenizer import Frame

PARAM = "input"


def read_for_pooling(given: object, pooling: Pooling, door: Door) -> tuple[Sequence[int], Readout]:
    assert door.pooler is not None
    prompt, frame = door.render(given)[0], Frame()
    if isinstance(prompt, Pair):
        frame = door.tokenizer.frame(2)
        parts = [
            _cut(_encode(prompt.query, pooling, door), pooling.max_tokens_per_query, pooling),
            _cut(_encode(prompt.document, pooling, door, is_second=True), pooling.max_tokens_per_doc, pooling),
        ]
    elif isinstance(prompt, Side):
        frame = door.tokenizer.frame(1)
        parts = [_cut(_encode(prompt.text, pooling, door), prompt.max_tokens, pooling), []]
    elif isinstance(prompt, Text):
        frame = door.tokenizer.frame(1) if prompt.add_special_tokens else frame
        parts = [_encode(prompt.text, pooling, door), []]
    elif isinstance(prompt, list | tuple | range):
        parts = [prompt, []]
    else:
        raise InvalidRequestError("input must be text, a list of token ids or a list of messages", PARAM)

    first, second = _fit(parts, frame, pooling, door)
    token_ids = [*frame.before, *first, *frame.between, *second, *frame.after]
    if not token_ids:
        raise InvalidRequestError("input must not be empty", PARAM)
    is_typed = isinstance(prompt, Pair) and door.pooler.has_token_types
    second_segment = len(frame.before) + len(first) + frame.num_between_in_first if is_typed else None
    return door.as_array(token_ids, PARAM), Readout(door.pooler.needs_whole_prompt, second_segment)


def _encode(text: object, pooling: Pooling, door: Door, *, is_second: bool = False) -> Sequence[int]:
    """The text's tokens. A very long text is tokenized only in part, from the end that truncation keeps."""
    assert door.pooler is not None
    if not isinstance(text, str):
        raise InvalidRequestError("a query and a document must be text", PARAM)
    check_unicode(text, PARAM)
    text = text if is_second else door.pooler.prefix + text
    # Characters give no bound on tokens, since these tokenizers drop any amount of white space.
    enough = _enough(door)
    size = 8 * enough
    while True:
        part = text[:size] if pooling.truncation_side == "right" else text[-size:]
        token_ids = door.tokenizer.encode(
            part.lower() if door.pooler.lowercase else part, add_special_tokens=False
        )
        if size >= len(text) or len(token_ids) >= enough:
            return token_ids
        size *= 4


def _enough(door: Door) -> int:
    """How many tokens of a long text to make. A word may be cut there, too far out to change those that fit."""
    return 2 * door.max_model_len + 128


def _fit(parts: Sequence[Sequence[int]], frame: Frame, pooling: Pooling, door: Door) -> Sequence[Sequence[int]]:
    """Cut the two texts as far as `truncate_prompt_tokens` allows. Raises if they still do not fit."""
    first, second = parts
    length = whole_length = frame.num_tokens + len(first) + len(second)
    if (asked := pooling.truncate_prompt_tokens) is not None:
        length = min(length, door.max_model_len if asked == -1 else asked)
    if length > door.max_model_len:
        count = length if length < _enough(door) else f"at least {_enough(door)}"
        raise door.too_long(f"the input has {count}", PARAM)
    if length == whole_length:
        return parts
    if (room := length - frame.num_tokens) < 1:
        problem = f"must be more than {frame.num_tokens}, the number of special tokens"
        raise pooling.refusal("truncate_prompt_tokens", problem)
    # As in the models' training, the longer text gives way first.
    shorter = min(len(first), len(second), room // 2)
    num_first = room - shorter if len(first) > len(second) else shorter
    return _cut(first, num_first, pooling), _cut(second, room - num_first, pooling)


def _cut(token_ids: Sequence[int], count: int | None, pooling: Pooling) -> Sequence[int]:
    if count is None or pooling.truncation_side == "right":
        return token_ids[:count]
    return token_ids[max(len(token_ids) - count, 0) :]
