"""The rows of the output. They are all that a run stores, so every later release must read them.

A row's id is `batch_req_v1_INPUT_MODEL_SETTINGS_LINE`: the format's version, its `Origin`, and its line.
"""

import re

import attrs
import msgspec

from creche.batch.origin import Origin

VERSION = 1
ID = re.compile(r"batch_req_v(?P<version>\d+)_(?P<input>[^_]+)_(?P<model>[^_]+)_(?P<settings>[^_]+)_\d+")


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Error(msgspec.Struct):
    code: str
    message: str


class Row(msgspec.Struct):
    id: str
    custom_id: msgspec.Raw
    line: int
    response: Response | None  # None if the line was not a request
    error: Error | None

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


def id_prefix(origin: Origin) -> str:
    return f"batch_req_v{VERSION}_{'_'.join(attrs.astuple(origin))}_"


def could_begin_row(data: bytes, origin: Origin) -> bool:
    """Whether `data` may be a row of this origin that was cut off while it was written."""
    start = b'{"id":"%s' % id_prefix(origin).encode()
    return data.startswith(start) or start.startswith(data)


def who_wrote(row_id: str, origin: Origin) -> str | None:
    """None if a run of this origin wrote the row. Otherwise, words that can follow "the output of"."""
    if row_id.startswith(id_prefix(origin)):
        return None
    if (parts := ID.fullmatch(row_id)) is None or int(parts["version"]) != VERSION:
        return "another program, or of a later release"
    if parts["input"] != origin.input:
        return "another input"
    if parts["model"] != origin.model:
        return "another model"
    return "other settings, such as --seed, --dtype or the model's name"
