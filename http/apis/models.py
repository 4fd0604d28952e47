"""GET /v1/models."""

import time

from quart import Response
from quart_trio import QuartTrio

from creche.http.service import Service
from creche.http.transport.encoding import json_response


def add_routes(app: QuartTrio, service: Service) -> None:
    created = int(time.time())

    async def cards() -> list[dict[str, object]]:
        engine = await service.loaded_engine()
        shared = {
            "object": "model",
            "created": created,
            "owned_by": "creche",
            "max_model_len": engine.max_model_len,
        }
        own = [{"id": name, **shared, "root": engine.model, "parent": None} for name in service.model_names]
        return own + [
            {"id": a.name, **shared, "root": a.source, "parent": service.model_name} for a in engine.adapters
        ]

    @app.get("/v1/models")
    async def models() -> Response:
        """The names that the model is served under, and its adapters."""
        return json_response({"object": "list", "data": await cards()})

    @app.get("/v1/models/<path:name>")
    async def model(name: str) -> Response:
        """One of those."""
        await service.adapter_for(name)
        return json_response(next(card for card in await cards() if card["id"] == name))
