"""OpenAI's Responses API."""

import uuid
from collections.abc import AsyncIterator

from quart import Response, g, request
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse

from creche.http.apis.handling import event_stream, read_body, start_job
from creche.http.apis.openapi import takes
from creche.http.apis.responses.body import ResponsesBody, check_fields
from creche.http.apis.responses.reply import ResponseReply
from creche.http.apis.responses.store import Shelf, Store
from creche.http.errors import ApiError
from creche.http.exchange import current_exchange
from creche.http.service import Service
from creche.http.transport.decoding import decode_object
from creche.http.transport.encoding import CHUNK_BYTES, json_response


def add_routes(app: QuartTrio, service: Service) -> None:
    store = Store(service.options.max_stored_bytes)

    def shelf() -> Shelf:
        return store.shelf(g.client_key)

    @app.post("/v1/responses")
    @takes(ResponsesBody)
    async def responses() -> Response:
        """A response to some input, whole or streamed."""
        exchange, own = current_exchange(), shelf()
        body, earlier = await read_body(service, ResponsesBody, check_fields), []
        if body.previous_response_id is not None:
            history = own.get(body.previous_response_id, "previous_response_id").history
            exchange.charge_as_body(len(history))
            earlier = (await exchange.pace.run(decode_object(history, exchange.lease.take)))["messages"]
        conversation = await exchange.pace.run(body.conversation(earlier))
        chat, response_id = await exchange.pace.run(body.chat(conversation)), f"resp_{uuid.uuid4().hex}"
        generation = await start_job(service, body, lambda model: body.job(chat, model), response_id)
        head = {"id": response_id, "model": g.model}
        reply = ResponseReply(generation, await service.loaded_engine(), head, body, conversation, own)
        return event_stream(reply.events()) if body.stream else await reply.whole()

    @app.get("/v1/responses/<response_id>")
    async def stored_response(response_id: str) -> Response:
        """A stored response."""
        if request.args.get("stream", "false") != "false":
            raise ApiError(400, "a stored response cannot be streamed: leave stream out", "stream")
        document = shelf().get(response_id).document
        current_exchange().lease.take(len(document))  # it may leave the store while it is being sent

        async def chunks() -> AsyncIterator[bytes]:
            for start in range(0, len(document), CHUNK_BYTES):
                yield document[start : start + CHUNK_BYTES]

        return TrioResponse(chunks(), content_type="application/json")

    @app.delete("/v1/responses/<response_id>")
    async def delete_response(response_id: str) -> Response:
        """Forget a stored response."""
        shelf().delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})
