"""The bodies of the pooling routes, as vLLM has them. Each translates itself into prompts and a `Pooling`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import attrs
import msgspec

import creche
from creche import InvalidRequestError
from creche.http.apis.fields import Refusals, refuse_fields
from creche.http.service import MAX_CHOICES

UNSUPPORTED: Refusals = {
    "chat_template": (),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "instruction": ("",),
    "padding": ("do_not_pad",),
    "rank_fields": ([], ["text"]),
}
LISTS = ("input", "queries", "text_1", "data_1", "documents", "items", "text_2", "data_2")
MAX_QUERY_CHARACTERS = 1 << 26  # counted once for each document, since each pair is tokenized by itself
Count = Annotated[int, msgspec.Meta(ge=0)]


def check_fields(fields: dict[str, Any]) -> None:
    refuse_fields(fields, UNSUPPORTED)
    # Before any work is done for each item. A list that starts with a number is one prompt's tokens.
    for name in LISTS:
        if (
            isinstance(items := fields.get(name), list)
            and len(items) > MAX_CHOICES
            and type(items[0]) is not int
        ):
            raise InvalidRequestError(
                f"the length of {name} is {len(items)}, and may be at most {MAX_CHOICES}", name
            )


@attrs.frozen(kw_only=True)
class PoolingBody:
    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str = "right"
    use_activation: bool = True
    normalize: bool = True  # these two are older names of `use_activation`
    activation: bool = True
    priority: int = 0
    timeout: float | None = None
    request_id: str | None = None
    cache_salt: str | None = None

    def prompts(self) -> tuple[Sequence[Any], str]:
        """With the name of the field that has them."""
        raise NotImplementedError

    def pooling(self) -> creche.Pooling:
        return creche.Pooling(
            use_activation=self.use_activation and self.normalize and self.activation,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
        )


@attrs.frozen(kw_only=True)
class InputBody(PoolingBody):
    input: str | list[int | str | list[int]] | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = attrs.Factory(dict)

    def prompts(self) -> tuple[Sequence[Any], str]:
        if (self.input is None) == (self.messages is None):
            raise InvalidRequestError("give either input or messages", "input")
        if self.messages is not None:
            chat = creche.Chat(
                self.messages,
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
                template_kwargs=self.chat_template_kwargs,
                add_special_tokens=bool(self.add_special_tokens),
            )
            return [chat], "messages"
        given, adds_special = self.input, self.add_special_tokens is not False
        many = given if isinstance(given, list) and not (given and isinstance(given[0], int)) else [given]
        return [creche.Text(one, adds_special) if isinstance(one, str) else one for one in many], "input"


@attrs.frozen(kw_only=True)
class EmbeddingBody(InputBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def pooling(self) -> creche.Pooling:
        return attrs.evolve(super().pooling(), dimensions=self.dimensions)


@attrs.frozen
class Document:
    text: str


Texts = str | list[str | Document]


@attrs.frozen(kw_only=True)
class PairsBody(PoolingBody):
    max_tokens_per_query: Count = 0  # 0 is no limit
    max_tokens_per_doc: Count = 0

    def pooling(self) -> creche.Pooling:
        return attrs.evolve(
            super().pooling(),
            max_tokens_per_query=self.max_tokens_per_query or None,
            max_tokens_per_doc=self.max_tokens_per_doc or None,
        )


@attrs.frozen(kw_only=True)
class ScoreBody(PairsBody):
    """vLLM has several names for each side."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None

    def prompts(self) -> tuple[Sequence[Any], str]:
        query, document = (
            self._one_of("queries", "text_1", "data_1"),
            self._one_of("documents", "items", "text_2", "data_2"),
        )
        return _pairs(_texts(getattr(self, query)), _texts(getattr(self, document))), document

    def _one_of(self, *names: str) -> str:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequestError(f"give exactly one of {', '.join(names)}", names[0])
        return given[0]


@attrs.frozen(kw_only=True)
class RerankBody(PairsBody):
    query: str
    documents: Texts
    top_n: Count = 0  # 0 is all of them
    return_documents: bool = True

    @property
    def texts(self) -> list[str]:
        return _texts(self.documents)

    def prompts(self) -> tuple[Sequence[Any], str]:
        return _pairs(self.query, self.texts), "documents"


def _pairs(query: str | list[str], documents: list[str]) -> list[creche.Pair]:
    pairs = creche.Pair.each(query, documents)
    if sum(len(pair.query) for pair in pairs) > MAX_QUERY_CHARACTERS:
        problem = f"the query's length times the number of documents may be at most {MAX_QUERY_CHARACTERS}"
        raise InvalidRequestError(f"{problem}: shorten the query", "query")
    return pairs


def _texts(given: Texts) -> list[str]:
    return [given] if isinstance(given, str) else [one if isinstance(one, str) else one.text for one in given]
