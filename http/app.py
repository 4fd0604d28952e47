"""The app: what every request goes through, the health checks, and the list of APIs."""

import reprlib
from functools import partial

import attrs
import trio
from quart import Response, g, request
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse
from werkzeug.exceptions import NotFound

import creche
from creche.http import access
from creche.http.apis import chat, completions, messages, models, openapi, pooling, responses, tokenization
from creche.http.errors import RETRY_SOON, ApiError, api_error
from creche.http.exchange import Exchange, current_exchange
from creche.http.headers import cors_headers, is_preflight, request_id_header
from creche.http.operator import routes as operator
from creche.http.service import Service
from creche.http.transport.encoding import json_response
from creche.nursery import Pace

APIS = (completions, chat, responses, messages, pooling, models, tokenization, openapi)
MANY_TASKS = 2000


def create_app(service: Service) -> QuartTrio:
    options = service.options
    app = QuartTrio(__name__, static_folder=None)
    app.asgi_http_class = partial(Exchange, service)  # type: ignore[assignment]
    app.url_map.merge_slashes = False  # merging would answer a path that has "//" with a redirect
    app.config.update(RESPONSE_TIMEOUT=None)

    for api in APIS:
        api.add_routes(app, service)
    app.register_blueprint(operator.operator_routes(service))

    @app.before_request
    async def admit() -> None:
        """Check access, and wait for the whole body.

        It waits even for a 404, since a connection with an unread body cannot be used again.
        """
        exchange = current_exchange()
        try:
            if exchange.refusal:
                raise exchange.refusal
            if request.blueprint == operator.NAME:
                access.check_operator(request.headers, options, on_loopback=service.on_loopback)
            elif request.path not in access.OPEN_ROUTES and not is_preflight(request):
                g.client_key = access.check_client(request.headers, options, service.tenants)
            if request.method != "POST" or request.url_rule is None:
                exchange.upload.discard()
            await exchange.upload.wait()
        except ApiError as error:
            exchange.upload.discard()
            raise attrs.evolve(error, headers={**error.headers, "Connection": "close"}) from None

    @app.after_request
    async def add_headers(response: Response) -> Response:
        if request_id := g.get("request_id") or request.headers.get("X-Request-Id"):
            response.headers["X-Request-Id"] = request_id_header(request_id)
        if request.blueprint != operator.NAME:
            response.headers.update(cors_headers(request, options))
        return response

    @app.errorhandler(Exception)
    async def refuse(error: Exception) -> Response:
        refusal = api_error(error)
        if isinstance(error, NotFound):
            known = ", ".join(f"{method} {path}" for method, path, _ in openapi.routes_of(app))
            refusal = ApiError(404, f"there is no route {reprlib.repr(request.path)}; the routes are {known}")
        body = refusal.anthropic_body() if request.path.startswith("/v1/messages") else refusal.body()
        return json_response(body, refusal.status, refusal.headers)

    @app.get("/version")
    async def version() -> Response:
        """creche's version."""
        return json_response({"version": creche.__version__})

    @app.get("/load")
    async def load() -> Response:
        """How many requests are generating or waiting to."""
        return json_response({"server_load": service.num_replies})

    @app.route("/ping", methods=["GET", "POST"])
    @app.get("/health")
    async def health() -> Response:
        """Liveness. It stays 200 while a worker is replaced, or Kubernetes would kill a pod that is healing."""
        return TrioResponse(b"")

    @app.get("/ready")
    async def ready() -> Response:
        """Readiness. It is 503 while the server loads, restarts a worker, is paused or drains."""
        if reason := service.why_not_ready():
            raise ApiError(503, f"the server is {reason}", code=reason, headers=RETRY_SOON)
        return TrioResponse(b"")

    @app.get("/metrics")
    async def metrics() -> Response:
        """Prometheus metrics."""
        is_busy = trio.lowlevel.current_statistics().tasks_living > MANY_TASKS
        async with Pace(is_long=is_busy):  # `status` takes time for each live request
            text = service.metrics.render(service.engine.status() if service.engine else None)
        return TrioResponse(text, content_type="text/plain; version=0.0.4; charset=utf-8")

    return app
