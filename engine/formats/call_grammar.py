"""Lark grammars that hold a model's calls to its tools' schemas."""

import json
import re
from collections.abc import Mapping

import attrs

from creche.engine.formats.arguments import Schema
from creche.engine.formats.calls import CHANNELS, OBJECT, CallFormat
from creche.engine.formats.channels import FINAL, NEXT_MESSAGE
from creche.engine.grammars.structured import Structured

MAX_FORCED_CALLS = 16
ANY_TEXT = "/(?s:.*)/"
CONTENT_LABEL = "the schema of the content"


def label_tools(tools: Mapping[str, Schema]) -> dict[str, Schema]:
    """The tools' schemas, by what a refusal calls them."""
    return {f"the parameters of the tool {name!r}": schema for name, schema in tools.items()}


@attrs.frozen
class CallGrammar:
    """`call` is a call to any of the tools, and `calls` all that follows the format's opener."""

    tools: Mapping[str, Schema]
    token_ids: Mapping[str, int]  # of markers, since a grammar's text does not match added tokens
    parallel: bool

    def required(self) -> Structured:
        """A JSON list of calls, whatever the model's own format."""
        return self._grammar([f'start: "[" call {self._more(json.dumps(", ") + " call")} "]"'], [OBJECT])

    def in_format(self, form: CallFormat, content: Schema | str | bool) -> Structured:
        """Calls in the model's format, or content: JSON of a schema, any text if True, and none if False."""
        opener, closer = self._literal(form.opener), self._literal(form.closer)
        other = "TEXT?" if content is True else f"@schema_{len(self.tools)}"
        listed = f'"[" call {self._more(json.dumps(", ") + " call")} "]"'
        shapes = listed if form.in_list and not form.has_objects else f"call | {listed}"
        rules = [f"calls: SPACE? ({shapes}) {closer and f'SPACE? {closer}'}", r"SPACE: /[ \n]{1,2}/"]
        text = "/(?s:.+)/"
        if form is CHANNELS:
            final = f"| {self._literal(FINAL)} {other}" if content is not False else ""
            start = f"({self._literal(NEXT_MESSAGE)})? (call {final})"
        elif not form.anywhere:
            start, text = f"({opener})? calls | {other}", rf"{text} & ~/\s*[\[{{](?s:.*)/"
        elif content is not True:
            start = f"{opener} calls {self._more(f'SPACE? {opener} calls')} | {other}"
        elif (
            form.opener in self.token_ids
        ):  # it must not be spelled out instead, which the parser would take too
            start = f"(TEXT? {opener} calls)* TEXT?"
            text += f" & ~({ANY_TEXT} {json.dumps(form.opener)} {ANY_TEXT})"
        else:
            start = "(opened calls)* TEXT?"
            rules.append(f"opened[lazy]: {ANY_TEXT} {opener}")
        schema = {} if isinstance(content, bool) else {CONTENT_LABEL: content}
        return self._grammar([f"start: {start}", f"TEXT: {text}", *rules], form.spellings, schema)

    def _more(self, repeated: str) -> str:
        return f"({repeated}){{0,{MAX_FORCED_CALLS - 1}}}" if self.parallel else ""

    def _grammar(
        self,
        rules: list[str],
        spellings: list[str] | tuple[str, ...],
        more_schemas: Mapping[str, Schema | str] | None = None,
    ) -> Structured:
        calls = [self._call(way, name, index) for index, name in enumerate(self.tools) for way in spellings]
        grammar = "\n".join(["%llguidance {}", *rules, "call: " + " | ".join(calls)])
        return Structured(grammar=grammar, schemas={**label_tools(self.tools), **(more_schemas or {})})

    def _call(self, spelling: str, name: str, index: int) -> str:
        holes = {"$arguments": f"@schema_{index}", "$id": "/[a-zA-Z0-9]{9}/"}
        parts = re.split(r"(\$arguments|\$id)", spelling)
        return " ".join(holes.get(part) or self._literal(part, name) for part in parts if part)

    def _literal(self, text: str, name: str = "") -> str:
        markers = "|".join(map(re.escape, self.token_ids)) or "$^"
        return " ".join(
            f"<[{self.token_ids[part]}]>" if part in self.token_ids else _quoted(part, name)
            for part in re.split(f"({markers})", text)
            if part
        )


def _quoted(text: str, name: str) -> str:
    """Lark strings, with the tool's name filled in.

    JSON is cut where a schema's lexer cuts it. That takes the longest match and never goes back, so one
    long string would swallow the start of any content that begins as a call does.
    """
    parts = re.findall(r'"[^"]*"|[:,] |.', text) if '"$name"' in text else [text]
    named = (json.dumps(name) if part == '"$name"' else part.replace("$name", name) for part in parts)
    return " ".join(json.dumps(part, ensure_ascii=False) for part in named)
