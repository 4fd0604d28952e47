"""GET /openapi.json, made from the routes themselves: their docstrings, and the classes of their bodies."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import msgspec
from quart import Response
from quart_trio import QuartTrio

import creche
from creche.http.service import Service
from creche.http.transport.encoding import json_response

Handler = TypeVar("Handler", bound=Callable[..., Any])
ANSWERS = {"200": {"description": "Success"}, "default": {"description": "An error, with a message in JSON"}}


def takes(body: type) -> Callable[[Handler], Handler]:
    """Marks a route's handler with the class of its body."""

    def mark(handler: Handler) -> Handler:
        vars(handler)["body"] = body
        return handler

    return mark


def routes_of(app: QuartTrio) -> Iterator[tuple[str, str, Callable[..., Any]]]:
    """Each route's method, its path with any parameter in braces, and its handler."""
    for rule in app.url_map.iter_rules():
        for method in sorted((rule.methods or set()) - {"HEAD", "OPTIONS"}):
            yield method, re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule), app.view_functions[rule.endpoint]


def add_routes(app: QuartTrio, service: Service) -> None:
    describe = cache(lambda: _document(app))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        """This description of the routes."""
        return json_response(describe())


def _document(app: QuartTrio) -> dict[str, Any]:
    bodies = [handler.body for _, _, handler in routes_of(app) if hasattr(handler, "body")]
    references, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    paths: dict[str, dict[str, Any]] = {}
    for method, path, handler in routes_of(app):
        operation: dict[str, Any] = {"summary": handler.__doc__, "responses": ANSWERS}
        if names := re.findall(r"{(\w+)}", path):
            string = {"in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [{"name": name} | string for name in names]
        if hasattr(handler, "body"):
            content = {"application/json": {"schema": references[bodies.index(handler.body)]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(path, {})[method.lower()] = operation
    info = {"title": "creche", "version": creche.__version__}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}
