"""POST /tokenize and /detokenize, as vLLM has them."""

import sys
from typing import Any

import attrs
from quart import Response, g, request
from quart_trio import QuartTrio

import creche
from creche import InvalidRequestError
from creche.engine.formats.chat_format import ChatFormat
from creche.http.apis.chat import ChatFields
from creche.http.apis.fields import refuse_unsupported
from creche.http.apis.openapi import takes
from creche.http.apis.replies import spell
from creche.http.exchange import current_exchange
from creche.http.jobs.generation import TOKEN_BYTES
from creche.http.service import Service
from creche.http.transport.encoding import sliced_response, slices


@attrs.frozen(kw_only=True)
class TokenizeBody(ChatFields):
    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def one_prompt(self, chat_format: ChatFormat) -> creche.Text | creche.Chat:
        if self.messages is not None and self.prompt is None:
            chat = self.chat(self.messages, add_special_tokens=bool(self.add_special_tokens))
            return chat_format.prepare(chat, self.reasoning_effort)
        if self.prompt is None or self.messages is not None:
            raise InvalidRequestError("give either prompt or messages", "prompt")
        return creche.Text(self.prompt, add_special_tokens=self.add_special_tokens is not False)


@attrs.frozen(kw_only=True)
class DetokenizeBody:
    model: str | None = None
    tokens: list[int]


def add_routes(app: QuartTrio, service: Service) -> None:
    @app.post("/tokenize")
    @takes(TokenizeBody)
    async def tokenize() -> Response:
        """The tokens of a prompt or a chat."""
        exchange = current_exchange()
        body, engine = await exchange.parse(TokenizeBody, refuse_unsupported), await service.loaded_engine()
        await service.adapter_for(body.model)
        exchange.lease.take(TOKEN_BYTES * exchange.upload.num_received)
        tenant = service.tenants.of(request.headers, g.client_key)
        with service.counting_refusals(tenant):
            tokens = await engine.tokenize(body.one_prompt(service.chat_format), tenant=tenant)
        strings = (spell(engine.token_bytes(token)) for token in tokens) if body.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": engine.max_model_len}
        return await sliced_response(slices({**sizes, "tokens": iter(tokens), "token_strs": strings}))

    @app.post("/detokenize")
    @takes(DetokenizeBody)
    async def detokenize() -> Response:
        """The text of some tokens."""
        exchange = current_exchange()
        body, engine = await exchange.parse(DetokenizeBody, refuse_unsupported), await service.loaded_engine()
        await service.adapter_for(body.model)
        tenant = service.tenants.of(request.headers, g.client_key)
        with service.counting_refusals(tenant):
            text = await engine.detokenize(body.tokens, tenant=tenant)
        exchange.lease.take(sys.getsizeof(text))
        return await sliced_response(slices({"prompt": text}))
