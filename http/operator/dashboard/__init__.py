"""The dashboard: one page, and the state that it asks for every second."""

from quart import Blueprint, Response, request
from quart_trio.wrappers import TrioResponse

from creche.http.operator.dashboard.page import read_page
from creche.http.operator.dashboard.state import state_of
from creche.http.service import Service
from creche.http.transport.encoding import json_response


def add_routes(routes: Blueprint, service: Service) -> None:
    @routes.get("/dashboard")
    async def dashboard() -> Response:
        """A page that shows the engine at work."""
        html, policy = read_page()
        headers = {"Content-Security-Policy": policy}
        return TrioResponse(html, content_type="text/html; charset=utf-8", headers=headers)

    @routes.get("/dashboard/")
    async def dashboard_with_a_slash() -> Response:
        """Leads to that page."""
        # The address is relative, since a proxy may have taken a prefix off ours.
        return TrioResponse(b"", 307, {"Location": "../dashboard"})

    @routes.get("/dashboard/state")
    async def dashboard_state() -> Response:
        """What that page shows."""
        state = state_of(service, shown=frozenset(request.args.get("shown", "").split(".")))
        return json_response(state, headers={"Cache-Control": "no-store"})
