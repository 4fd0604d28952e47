"""One line of the input, and the request that it makes."""

import hashlib
import reprlib
from collections.abc import Mapping

import attrs
import msgspec

Fields = dict[str, msgspec.Raw]  # a JSON object whose values are passed on as they were written

KEYS = ("custom_id", "method", "url", "body")
NULL = msgspec.Raw(b"null")


class BadLineError(Exception):
    """A line that is not a request at all. It gets a row with this error, and reaches no route."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@attrs.frozen
class Line:
    number: int  # from 1, as an editor counts
    index: int  # from 0, among those that are not empty
    data: bytes  # in UTF-8, if the file's encoding was valid, and without the space around it
    is_too_long: bool = False  # then `data` is only its start

    def fields(self) -> Fields:
        if self.is_too_long:
            raise BadLineError("too_large", "the line is longer than --max-body-bytes")
        try:
            return msgspec.json.decode(self.data.decode(), type=Fields)
        except UnicodeError as error:
            raise BadLineError("invalid_json_line", f"the line is not UTF-8: {error}") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadLineError("invalid_json_line", f"the line must be one JSON object: {error}") from None

    def seed(self, run_seed: int, custom_id: msgspec.Raw) -> int:
        """The seed for a body that has none, which is the same in every run.

        The index tells copies of a line apart, and `custom_id` the lines at one index in different files.
        """
        digest = hashlib.sha256(f"{run_seed} {self.index} {_text(custom_id)}".encode()).digest()
        return int.from_bytes(digest[:8]) >> 1


@attrs.frozen
class Request:
    path: str
    body: bytes


def request_of(fields: Fields, takes_seed: Mapping[str, bool], seed: int) -> Request:
    """`takes_seed` has each route that a line may name. `seed` goes to a body that brings none."""
    if unknown := [key for key in fields if key not in KEYS]:
        message = f"a line has the keys {', '.join(KEYS)}, and not {reprlib.repr(unknown[0])}"
        raise BadLineError("invalid_request", message)
    if "method" in fields and _text(fields["method"]).upper() != "POST":
        raise BadLineError("invalid_method", "method must be POST")
    path = _path(_text(fields.get("url", NULL)), takes_seed)
    try:
        body = msgspec.json.decode(fields.get("body", NULL), type=Fields)
    except (msgspec.DecodeError, RecursionError):
        raise BadLineError("invalid_request", "body must be a JSON object") from None
    if bytes(body.get("stream", NULL)) == b"true":
        raise BadLineError("invalid_request", "a batch cannot be streamed: leave stream out")
    if takes_seed[path] and body.get("seed", NULL) == NULL:
        body["seed"] = msgspec.Raw(b"%d" % seed)
    return Request(path, msgspec.json.encode(body))


def _path(url: str, paths: Mapping[str, bool]) -> str:
    for path in (url, f"/v1{url}"):  # Azure's batch files leave the version out
        if path in paths:
            return path
    raise BadLineError("invalid_url", f"url is {reprlib.repr(url)}, and must be one of {', '.join(paths)}")


def _text(value: msgspec.Raw) -> str:
    """A string's text, or the JSON of any other value."""
    try:
        return msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:
        return bytes(value).decode()
