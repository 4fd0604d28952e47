"""What the bodies of all the APIs that generate have in common: vLLM's additions, and creche's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs

import creche
from creche import InvalidRequestError
from creche.engine.formats.call_grammar import CONTENT_LABEL
from creche.http.apis.structured_outputs import ResponseFormat, Schema, StructuredOutputs
from creche.http.jobs.job import Job


@attrs.frozen(kw_only=True)
class Body:
    """A field that `Sampling` has too is passed on under its name."""

    model: str | None = None
    stream: bool = False
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = attrs.Factory(dict)
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = attrs.Factory(list)
    stop: str | list[str] = attrs.Factory(list)
    stop_token_ids: list[int] = attrs.Factory(list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: str = "left"
    thinking_token_budget: int | None = None  # -1 is none
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    priority: int = 0
    timeout: float | None = None
    request_id: str | None = None
    cache_salt: str | None = None

    @contextmanager
    def naming_fields(self) -> Iterator[None]:
        """Make a refusal raised in the block name the field that the client sent, not the engine's param."""
        try:
            yield
        except InvalidRequestError as error:
            if (name := self._own_names().get(error.param or "")) is None:
                raise
            if name == "tools" and error.schema in (None, CONTENT_LABEL):  # no one tool is at fault
                name = [name, *self._shapes()][-1]
            raise InvalidRequestError(f"{name}: {error}", name, error.code, error.schema) from None

    def _own_names(self) -> dict[str, str]:
        """Maps the engine's name for a param to this body's, where they differ."""
        return {"structured": [*shapes][-1]} if (shapes := self._shapes()) else {}

    def _shapes(self) -> dict[str, ResponseFormat | StructuredOutputs]:
        """The fields with which this body asks for structured output, by name."""
        shapes = {"response_format": self.response_format, "structured_outputs": self.structured_outputs}
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                shapes[f"guided_{kind}"] = StructuredOutputs(**{kind: value})
        return {name: shape for name, shape in shapes.items() if shape is not None}

    def _sampling_fields(self, **own: Any) -> dict[str, Any]:
        """`own` has the fields of `Sampling` that this API spells in its own way."""
        structured = None
        for name, shape in self._shapes().items():
            try:
                found = shape.structured()
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{name}: {error}", name) from None
            if found and structured:
                raise InvalidRequestError(f"{name} is a second kind of structured output: give one", name)
            structured = found or structured
        shared = attrs.fields_dict(Body).keys() & attrs.fields_dict(creche.Sampling).keys()
        fields: dict[str, Any] = {name: getattr(self, name) for name in shared}
        if self.thinking_token_budget == -1:
            fields["thinking_token_budget"] = None
        return fields | own | {"structured": structured}

    def _with_terms(self, job: Job) -> Job:
        return attrs.evolve(job, priority=self.priority, timeout=self.timeout, cache_salt=self.cache_salt)
