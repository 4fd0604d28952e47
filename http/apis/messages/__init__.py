"""Anthropic's Messages API."""

import uuid

from quart import Response, g
from quart_trio import QuartTrio

from creche.http.apis.handling import event_stream, read_body, start_job
from creche.http.apis.messages.body import CountBody, MessagesBody, check_fields
from creche.http.apis.messages.reply import MessageReply
from creche.http.apis.openapi import takes
from creche.http.exchange import current_exchange
from creche.http.jobs.generation import TOKEN_BYTES
from creche.http.service import Service
from creche.http.transport.encoding import json_response

PING = b'event: ping\ndata: {"type":"ping"}\n\n'


def add_routes(app: QuartTrio, service: Service) -> None:
    @app.post("/v1/messages")
    @takes(MessagesBody)
    async def messages() -> Response:
        """A conversation's next turn, in Anthropic's form, whole or streamed."""
        body = await read_body(service, MessagesBody, check_fields)
        chat = await current_exchange().pace.run(body.chat())
        generation = await start_job(
            service, body, lambda model: body.job(chat, model), f"msg_{uuid.uuid4().hex}"
        )
        reply = MessageReply(generation, g.model, (await service.loaded_engine()).max_model_len)
        return event_stream(reply.events(), PING) if body.stream else await reply.whole()

    @app.post("/v1/messages/count_tokens")
    @takes(CountBody)
    async def count_tokens() -> Response:
        """The number of tokens in such a conversation's prompt."""
        exchange = current_exchange()
        body, engine = await read_body(service, CountBody, check_fields), await service.loaded_engine()
        exchange.lease.take(TOKEN_BYTES * exchange.upload.num_received)
        chat = service.chat_format.prepare(await exchange.pace.run(body.chat()), body.effort)
        return json_response({"input_tokens": len(await engine.tokenize(chat))})
