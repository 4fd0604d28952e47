"""How a body asks for structured output: OpenAI's `response_format`, or vLLM's `structured_outputs`."""

from typing import Any

import attrs

import creche
from creche import InvalidRequestError
from creche.engine.chats.tools import ANY_OBJECT

Schema = dict[str, Any] | str


@attrs.frozen
class NamedSchema:
    schema: dict[str, Any] | None = None


@attrs.frozen
class ResponseFormat:
    type: str
    json_schema: NamedSchema | None = None

    def structured(self) -> creche.Structured | None:
        if self.type in ("text", "json_object"):
            return creche.Structured(json_schema=ANY_OBJECT) if self.type == "json_object" else None
        if self.type != "json_schema" or self.json_schema is None or self.json_schema.schema is None:
            raise InvalidRequestError("its type must be text, json_object, or json_schema with a schema")
        return creche.Structured(json_schema=self.json_schema.schema)


@attrs.frozen
class StructuredOutputs:
    json: Schema | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None

    def structured(self) -> creche.Structured | None:
        if self.structural_tag is not None or self.whitespace_pattern is not None:
            raise InvalidRequestError("structural_tag and whitespace_pattern are not supported")
        schema = ANY_OBJECT if self.json_object and self.json is None else self.json
        if (schema, self.regex, self.choice, self.grammar) == (None,) * 4:
            return None
        return creche.Structured(json_schema=schema, regex=self.regex, choice=self.choice, grammar=self.grammar)
