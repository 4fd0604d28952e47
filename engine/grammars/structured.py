"""The shape that an answer must have."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs

from creche.engine import checks
from creche.engine.errors import InvalidRequestError
from creche.engine.grammars.compiler import Source
from creche.engine.measuring import measure
from creche.nursery import at_once


@attrs.frozen(init=False)
class Structured:
    """Give one of: a JSON schema, a regular expression, strings to choose from, or a Lark or GBNF grammar.

    A Lark grammar may hold JSON: it refers to the values of `schemas` by position, as `@schema_0`, `@schema_1`
    and so on. Each is treated as a `json_schema` is, and its key is the label that a refusal calls it by.
    """

    MAX_LENGTH: ClassVar = 256 << 10  # in characters, of a grammar and its schemas together

    kind: str
    source: str
    _schemas: tuple[tuple[str, str], ...]

    def __init__(
        self,
        *,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
        grammar: str | None = None,
        schemas: Mapping[str, Mapping[str, Any] | str] | None = None,
    ) -> None:
        given = {"json_schema": json_schema, "regex": regex, "choice": choice, "grammar": grammar}
        named = [(kind, value) for kind, value in given.items() if value is not None]
        if len(named) != 1:
            raise refusal("must name exactly one of json, regex, choice and grammar")
        ((kind, source),) = named
        schemas = {} if schemas is None else schemas
        if not isinstance(schemas, Mapping) or (schemas and kind != "grammar"):
            raise refusal("takes schemas only beside a grammar, as a mapping from labels to JSON schemas")
        together = ", with its schemas" if schemas else ""
        too_long = refusal(f"needs a {kind} of 1 to {self.MAX_LENGTH} characters{together}")
        # As JSON, a value and its separator take at least three characters.
        whole = [source, *schemas.values()] if schemas else source
        size = at_once(measure(whole, max_values=self.MAX_LENGTH // 3))
        if max(3 * size.num_values, size.num_characters) > self.MAX_LENGTH:
            raise too_long
        if kind == "choice" and not (
            isinstance(source, list | tuple) and source and all(isinstance(item, str) for item in source)
        ):
            raise refusal("needs a list of one or more strings to choose from")
        if kind == "choice" or (kind == "json_schema" and isinstance(source, Mapping)):
            source = _as_json(source)
        text = checks.text(self.MAX_LENGTH)
        if not text.accepts(source):
            raise too_long
        labelled = []
        for label, schema in schemas.items():
            if not text.accepts(label):
                raise refusal("needs text as the label of each schema")
            written = schema if isinstance(schema, str) else _as_json(schema, label)
            if len(written) <= self.MAX_LENGTH and not text.accepts(written):
                raise refusal(f"needs {label} to be {text.allowed}", label)
            labelled.append((label, written))
        self.__attrs_init__(kind, str(source), tuple(labelled))
        if source_of(self).num_characters > self.MAX_LENGTH:
            raise too_long


def _as_json(value: object, label: str | None = None) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        what = "a schema" if label is None else f"{label} to be"
        raise refusal(f"needs {what} made of JSON values: {error}", label) from None


def refusal(problem: str, schema: str | None = None) -> InvalidRequestError:
    return InvalidRequestError(f"the structured output {problem}", "structured", schema=schema)


def source_of(structured: Structured) -> Source:
    return Source(structured.kind, structured.source, structured._schemas)
