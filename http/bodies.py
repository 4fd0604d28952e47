"""Request bodies. A null is an absent field, and an unknown field is ignored."""

import codecs
import re
from typing import Any, TypeVar

import attrs
import msgspec

import creche

MAX_PROMPTS = 2048
MAX_BRACKETS = 500_000  # decoding holds up the event loop, and lists and objects are its slow part

# Fields that clients know and that would change the answer, each with the values that would not.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "documents": ([],),
    "chat_template": (),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "prompt_embeds": (),
    "audio": (),
    "modalities": (["text"],),
}


@attrs.frozen
class StreamOptions:
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


@attrs.frozen(kw_only=True)
class Body:
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | list[str] = attrs.Factory(list)
    stop_token_ids: list[int] = attrs.Factory(list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    priority: int = 0
    timeout: float | None = None
    request_id: str | None = None
    cache_salt: str | None = None

    def _sampling(self, **own: Any) -> creche.Sampling:
        shared = attrs.fields_dict(Body).keys() & attrs.fields_dict(creche.Sampling).keys()
        return creche.Sampling(**{name: getattr(self, name) for name in shared} | own)


@attrs.frozen(kw_only=True)
class CompletionBody(Body):
    prompt: str | list[int | str | list[int]]
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = self.prompt if many else [self.prompt]
        if len(prompts) > MAX_PROMPTS:
            raise creche.InvalidRequestError(f"prompt may hold at most {MAX_PROMPTS} prompts", "prompt")
        return [creche.Text(p, self.add_special_tokens) if isinstance(p, str) else p for p in prompts]

    def sampling(self) -> creche.Sampling:
        return self._sampling(logprobs=self.logprobs, prompt_logprobs=self.logprobs if self.echo else None)


@attrs.frozen(kw_only=True)
class ChatBody(Body):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = attrs.Factory(dict)

    def prompts(self) -> list[Any]:
        for name in ("echo", "add_special_tokens"):
            if getattr(self, name):
                raise creche.InvalidRequestError(f"{name} is supported on /v1/completions only", name)
        opens_turn = self.add_generation_prompt
        opens_turn = not self.continue_final_message if opens_turn is None else opens_turn
        return [creche.Chat(self.messages, opens_turn, self.continue_final_message, self.chat_template_kwargs)]

    def sampling(self) -> creche.Sampling:
        if self.top_logprobs and not self.logprobs:
            raise creche.InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        try:
            return self._sampling(max_tokens=max_tokens, logprobs=self.top_logprobs if self.logprobs else None)
        except creche.InvalidRequestError as error:
            names = {"logprobs": "top_logprobs"}
            if self.max_completion_tokens is not None:
                names["max_tokens"] = "max_completion_tokens"
            if error.param is None or error.param not in names:
                raise
            name = names[error.param]
            raise creche.InvalidRequestError(str(error).replace(error.param, name, 1), name) from None


Parsed = TypeVar("Parsed")


def parse_body(data: bytes, kind: type[Parsed]) -> Parsed:
    if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
        raise creche.InvalidRequestError(
            f"the body may hold at most {MAX_BRACKETS} opening brackets and braces"
        )
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise creche.InvalidRequestError(f"the body must be a JSON object in UTF-8: {error}") from None
    fields = {name: value for name, value in fields.items() if value is not None}
    for name, harmless in UNSUPPORTED.items():
        if name in fields and fields[name] not in harmless:
            raise creche.InvalidRequestError(f"{name} is not supported: leave it out", name)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        field = re.search(r"at `\$\.(\w+)|field `(\w+)`", str(error))
        raise creche.InvalidRequestError(str(error), field and (field[1] or field[2])) from None
