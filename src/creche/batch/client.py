"""Calling the server's own routes with no socket. So each API works in a batch just as it does over HTTP."""

from typing import Any

import attrs
import trio

from creche.batch.lines import Request
from creche.http.access import OPEN_ROUTES
from creche.http.app import create_app
from creche.http.operator import routes as operator
from creche.http.service import Service


@attrs.define
class Reply:
    status: int = 0
    headers: dict[bytes, bytes] = attrs.Factory(dict)
    body: bytearray = attrs.Factory(bytearray)

    @property
    def says_try_again(self) -> bool:
        """Whether the server was full or had stopped. Neither is the request's fault."""
        return b"retry-after" in self.headers


class Client:
    def __init__(self, service: Service) -> None:
        self._app = app = create_app(service)
        # Each route that a line may name, and whether its body has a seed.
        self.takes_seed = {
            rule.rule: hasattr(getattr(app.view_functions[rule.endpoint], "body", None), "seed")
            for rule in app.url_map.iter_rules()
            if "POST" in (rule.methods or ())
            and rule.rule not in OPEN_ROUTES
            and not rule.endpoint.startswith(f"{operator.NAME}.")
        }

    async def post(self, request: Request) -> Reply:
        reply = Reply()
        unsent = [{"type": "http.request", "body": request.body, "more_body": False}]

        async def receive() -> Any:
            if not unsent:
                await trio.sleep_forever()  # anything more would mean that the client has hung up
            return unsent.pop()

        async def send(message: Any) -> None:
            if message["type"] == "http.response.start":
                reply.status, reply.headers = message["status"], dict(message["headers"])
            else:
                reply.body += message["body"]

        await self._app(_scope(request.path), receive, send)
        return reply


def _scope(path: str) -> Any:
    return {
        "type": "http",
        "http_version": "1.1",
        "method": "POST",
        "scheme": "http",
        "path": path,
        "query_string": b"",
        "headers": [(b"host", b"batch"), (b"content-type", b"application/json")],
    }
