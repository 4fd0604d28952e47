"""The operator's routes."""

from collections.abc import Collection, Iterable
from typing import Any, cast

import attrs
import msgspec
from quart import Blueprint, Response, request

import creche
from creche.http.exchange import current_exchange, parse_body
from creche.http.operator import dashboard, tuning
from creche.http.service import Service
from creche.http.transport.encoding import json_response

NAME = "operator"


@attrs.frozen
class AbortBody:
    request_ids: list[str] | None = None
    serial: int | None = None


def operator_routes(service: Service) -> Blueprint:
    routes = Blueprint(NAME, __name__)
    dashboard.add_routes(routes, service)
    tuning.add_routes(routes, service)

    @routes.get("/status")
    async def status() -> Response:
        """The engine's requests, blocks and workers."""
        return json_response((await service.loaded_engine()).status())

    @routes.post("/abort_requests")
    async def abort_requests() -> Response:
        """End the requests with the given ids, or all of them."""
        _refuse_unknown(request.args, ())
        fields = await current_exchange().fields()
        # Elsewhere a null or an unknown field is ignored. Here that would make a typo abort everything.
        if fields and fields.get("request_ids") is None:
            raise creche.InvalidRequestError('send {"request_ids": [...]}, or {} to abort all', "request_ids")
        _refuse_unknown(fields, ["request_ids", "serial"])
        if fields.get("serial", 0) is None:
            raise creche.InvalidRequestError("serial must be a request's serial in /status", "serial")
        body, engine = parse_body(fields, AbortBody), await service.loaded_engine()
        return json_response({"aborted": engine.abort(body.request_ids, serial=body.serial)})

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        """Forget every cached prefix."""
        (await service.loaded_engine()).reset_prefix_cache()
        return json_response({"success": True})

    @routes.post("/pause")
    async def pause() -> Response:
        """Hold new requests, and abort, wait for or keep the rest."""
        # The default mode aborts everything, so a mode that is mistyped or misplaced must not fall back on it.
        _refuse_unknown(request.args, ["mode", "wait_for_inflight_requests", "clear_cache"])
        exchange = current_exchange()
        if exchange.upload.data and await exchange.fields():
            raise creche.InvalidRequestError(
                "/pause takes its mode in the query, as in /pause?mode=keep", "mode"
            )
        mode = request.args.get("mode", "wait" if _is_on("wait_for_inflight_requests") else "abort")
        clears_cache, engine = _is_on("clear_cache"), await service.loaded_engine()
        await engine.pause(cast(Any, mode))
        if clears_cache:
            engine.reset_prefix_cache()
        return json_response({"status": "paused" if engine.is_paused else "resumed"})

    @routes.post("/resume")
    async def resume() -> Response:
        """End a pause."""
        (await service.loaded_engine()).resume()
        return json_response({"status": "resumed"})

    @routes.post("/replicas/<int:replica>/drain")
    async def drain_replica(replica: int) -> Response:
        """Send a replica nothing more, and wait for its running requests to end."""
        _refuse_unknown(request.args, ())
        engine = await service.loaded_engine()
        await engine.drain_replica(replica)
        return json_response(engine.status().replicas[replica])

    @routes.post("/replicas/<int:replica>/resume")
    async def resume_replica(replica: int) -> Response:
        """Bring back a replica that was drained, or that has used up its restarts."""
        _refuse_unknown(request.args, ())
        engine = await service.loaded_engine()
        engine.resume_replica(replica)
        return json_response(engine.status().replicas[replica])

    @routes.get("/is_paused")
    async def is_paused() -> Response:
        """Whether the engine is paused."""
        return json_response({"is_paused": (await service.loaded_engine()).is_paused})

    return routes


def _refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    if (name := next((name for name in given if name not in known), None)) is not None:
        raise creche.InvalidRequestError(f"{request.path} does not take {name[:100]!r} there", name[:100])


def _is_on(name: str) -> bool:
    try:
        return msgspec.convert(request.args.get(name, "false").lower(), bool, strict=False)
    except msgspec.ValidationError as error:
        raise creche.InvalidRequestError(f"{name} must be true or false", name) from error
