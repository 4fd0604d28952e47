"""The operator's routes."""

from typing import Any, cast

import attrs
from quart import Blueprint, Response, request

import creche
from creche.http import dashboard
from creche.http.bodies import parse_body
from creche.http.replies import json_response
from creche.http.service import Service

NAME = "operator"


@attrs.frozen
class AbortBody:
    request_ids: list[str] | None = None


def operator_routes(service: Service) -> Blueprint:
    routes = Blueprint(NAME, __name__)

    @routes.get("/status")
    async def status() -> Response:
        return json_response((await service.loaded_engine()).status())

    @routes.get("/dashboard")
    async def dashboard_page() -> Response:
        return dashboard.page()

    @routes.get("/dashboard/state")
    async def dashboard_state() -> Response:
        return json_response(dashboard.state(service), headers={"Cache-Control": "no-store"})

    @routes.post("/abort_requests")
    async def abort_requests() -> Response:
        data = await request.body
        # Elsewhere an unknown field is ignored. Here a typing mistake would abort everything.
        if parse_body(data, dict[str, Any]).keys() - {"request_ids"}:
            raise creche.InvalidRequestError('send {"request_ids": [...]}, or {} to abort all', "request_ids")
        request_ids = parse_body(data, AbortBody).request_ids
        return json_response({"aborted": (await service.loaded_engine()).abort(request_ids)})

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        (await service.loaded_engine()).reset_prefix_cache()
        return json_response({"success": True})

    @routes.post("/pause")
    async def pause() -> Response:
        engine = await service.loaded_engine()
        await engine.pause(cast(Any, request.args.get("mode", "abort")))
        return json_response({"status": "paused" if engine.is_paused else "resumed"})

    @routes.post("/resume")
    async def resume() -> Response:
        (await service.loaded_engine()).resume()
        return json_response({"status": "resumed"})

    @routes.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": (await service.loaded_engine()).is_paused})

    return routes
