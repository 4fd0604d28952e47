"""The routes."""

import time
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from importlib import metadata
from typing import Any, TypeVar, cast

import attrs
import trio
from hypercorn.typing import ASGISendCallable
from quart import Request, Response, g, request
from quart_trio import QuartTrio
from quart_trio.asgi import TrioASGIHTTPConnection
from quart_trio.wrappers import TrioResponse
from werkzeug.exceptions import RequestEntityTooLarge, RequestTimeout

import creche
from creche.http import access, admin
from creche.http.bodies import ChatBody, CompletionBody, DetokenizeBody, Job, Parsed, TokenizeBody, parse_body
from creche.http.chat import ChatReply
from creche.http.errors import RETRY_SOON, ApiError, api_error
from creche.http.headers import cors_headers, is_preflight, request_id_header
from creche.http.options import ServerOptions
from creche.http.replies import CompletionReply, Reply, json_response, spell
from creche.http.service import Service

LARGE_BODY_BYTES = 64 << 10  # a larger one is parsed in a thread
EXITS = "creche.exits"
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
GenerationBody = TypeVar("GenerationBody", ChatBody, CompletionBody)


class _Exchange(TrioASGIHTTPConnection):
    """Gives each handler an exit stack that lasts until its response has been sent or cancelled.

    A handler can then enter a stream, and refuse with a status if that fails, and the same task leaves it.
    """

    async def handle_request(self, nursery: trio.Nursery, request: Request, send: ASGISendCallable) -> None:  # type: ignore[override]
        async with AsyncExitStack() as exits:
            cast(dict[str, Any], request.scope)[EXITS] = exits
            await super().handle_request(nursery, request, send)


def create_app(service: Service) -> QuartTrio:
    options = service.options
    app = QuartTrio(__name__, static_folder=None)
    app.asgi_http_class = _Exchange
    if prefix := (options.root_path or "").strip("/"):
        app.asgi_app = partial(_without_prefix, f"/{prefix}/", app.asgi_app)  # type: ignore[method-assign]
    app.url_map.merge_slashes = False  # which would answer with a redirect
    app.config.update(
        MAX_CONTENT_LENGTH=options.max_body_bytes, BODY_TIMEOUT=options.read_timeout, RESPONSE_TIMEOUT=None
    )
    created = int(time.time())

    app.register_blueprint(admin.operator_routes(service))

    @app.before_request
    async def admit() -> None:
        """Reads the body even for a 404, since a connection with an unread one cannot be used again."""
        try:
            if request.blueprint == admin.NAME:
                access.check_operator(request.headers, options, on_loopback=service.on_loopback)
            elif request.path not in access.OPEN_ROUTES and not is_preflight(request):
                access.check_client(request.headers, options)
            await _read_body(options)
        except ApiError as error:
            raise attrs.evolve(error, headers={**error.headers, "Connection": "close"}) from None

    @app.after_request
    async def add_headers(response: Response) -> Response:
        if request_id := g.get("request_id") or request.headers.get("X-Request-Id"):
            response.headers["X-Request-Id"] = request_id_header(request_id)
        if request.blueprint != admin.NAME:
            response.headers.update(cors_headers(request, options))
        return response

    @app.errorhandler(Exception)
    async def refuse(error: Exception) -> Response:
        refusal = api_error(error)
        return json_response(refusal.body(), refusal.status, refusal.headers)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return await _generate(service, CompletionBody, CompletionReply, "cmpl")

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return await _generate(service, ChatBody, ChatReply, "chatcmpl")

    @app.get("/v1/models")
    async def models() -> Response:
        engine = await service.loaded_engine()
        card = {"object": "model", "created": created, "owned_by": "creche"}
        card |= {"root": engine.model, "max_model_len": engine.max_model_len}
        return json_response({"object": "list", "data": [{"id": name} | card for name in service.model_names]})

    @app.post("/tokenize")
    async def tokenize() -> Response:
        body, engine = await _parse(TokenizeBody), await service.loaded_engine()
        service.check_model(body.model)
        tokens = await engine.tokenize(body.one_prompt())
        strings = None
        if body.return_token_strs:
            strings = await trio.to_thread.run_sync(lambda: [spell(engine.token_bytes(t)) for t in tokens])
        sizes = {"count": len(tokens), "max_model_len": engine.max_model_len}
        return json_response(sizes | {"tokens": tokens, "token_strs": strings})

    @app.post("/detokenize")
    async def detokenize() -> Response:
        body, engine = await _parse(DetokenizeBody), await service.loaded_engine()
        service.check_model(body.model)
        return json_response({"prompt": await engine.detokenize(body.tokens)})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": metadata.version("creche")})

    @app.get("/health")
    async def health() -> Response:
        """Liveness. It stays 200 while a worker is replaced, or Kubernetes would kill a pod that is healing."""
        return TrioResponse(b"")

    @app.get("/ready")
    async def ready() -> Response:
        if reason := service.why_not_ready():
            raise ApiError(503, f"the server is {reason}", code=reason, headers=RETRY_SOON)
        return TrioResponse(b"")

    @app.get("/metrics")
    async def metrics() -> Response:
        text = service.metrics.render(service.engine.status() if service.engine else None)
        return TrioResponse(text, content_type="text/plain; version=0.0.4; charset=utf-8")

    return app


async def _without_prefix(prefix: str, app: Any, scope: Any, receive: Any, send: Any) -> None:
    if scope["path"].startswith(prefix):
        scope = scope | {"path": scope["path"][len(prefix) - 1 :]}
    await app(scope, receive, send)


async def _read_body(options: ServerOptions) -> None:
    try:
        await request.get_data()
    except RequestEntityTooLarge:
        raise ApiError(
            413, f"the body is larger than {options.max_body_bytes} bytes (--max-body-bytes)"
        ) from None
    except RequestTimeout:
        raise ApiError(408, f"the body took over {options.read_timeout:g} s to arrive") from None


async def _parse(kind: type[Parsed]) -> Parsed:
    data = await request.body
    if len(data) < LARGE_BODY_BYTES:
        return parse_body(data, kind)
    return await trio.to_thread.run_sync(parse_body, data, kind)


async def _generate(
    service: Service,
    kind: type[GenerationBody],
    make_reply: Callable[[GenerationBody, Job, str, creche.Engine, creche.Stream], Reply],
    id_prefix: str,
) -> Response:
    exits: AsyncExitStack = cast(dict[str, Any], request.scope)[EXITS]
    exits.enter_context(service.replying())
    body = await _parse(kind)
    service.check_model(body.model)
    g.request_id = body.request_id or request.headers.get("X-Request-Id") or f"{id_prefix}-{uuid.uuid4().hex}"

    engine = await service.loaded_engine()
    with body.naming_fields():
        job = body.job(service.dialect)
        opening = engine.stream(
            job.prompts,
            job.sampling,
            priority=body.priority,
            timeout=body.timeout,
            request_id=g.request_id,
            cache_salt=body.cache_salt,
        )
        stream = await exits.enter_async_context(opening)
    reply = make_reply(body, job, service.model_name, engine, stream)
    if body.stream:
        return TrioResponse(reply.events(), content_type="text/event-stream", headers=STREAM_HEADERS)
    return json_response(await reply.whole())
