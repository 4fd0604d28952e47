"""The operator's routes that change what is served: adapters and weights."""

from typing import Annotated

import attrs
import msgspec
from quart import Blueprint, Response
from quart_trio.wrappers import TrioResponse

from creche import InvalidRequestError
from creche.http.errors import ApiError
from creche.http.exchange import current_exchange, parse_body
from creche.http.service import Service
from creche.http.transport.encoding import json_response

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=4096, pattern="^[^\\x00]*$")]

FIELDS: dict[str | None, str] = {"name": "lora_name", "path": "lora_path"}  # by the engine's names for them


@attrs.frozen(kw_only=True)
class UnloadBody:
    lora_name: Name


@attrs.frozen(kw_only=True)
class LoadBody(UnloadBody):
    lora_path: Name
    load_inplace: bool = False


@attrs.frozen
class UpdateBody:
    weight_dir: Name


def add_routes(routes: Blueprint, service: Service) -> None:
    @routes.post("/v1/load_lora_adapter")
    async def load_lora_adapter() -> Response:
        """Load an adapter, or with `load_inplace` replace one."""
        body = parse_body(await current_exchange().fields(), LoadBody)
        if body.lora_name in service.model_names:
            raise InvalidRequestError("lora_name is the model's own name: choose another", "lora_name")
        engine = await service.loaded_engine()
        try:
            await engine.load_adapter(body.lora_name, body.lora_path, replace=body.load_inplace)
        except InvalidRequestError as error:
            error.param = FIELDS.get(error.param, error.param)
            raise
        return _success(body.lora_name, "added")

    @routes.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter() -> Response:
        """Unload an adapter. Requests that already have it finish with it."""
        body, engine = parse_body(await current_exchange().fields(), UnloadBody), await service.loaded_engine()
        try:
            engine.unload_adapter(body.lora_name)
        except InvalidRequestError as error:
            raise ApiError(404, str(error), param="lora_name", code="model_not_found") from None
        return _success(body.lora_name, "removed")

    @routes.post("/update_weights")
    async def update_weights() -> Response:
        """Serve another checkpoint of the same architecture, once the running requests have finished."""
        body, engine = parse_body(await current_exchange().fields(), UpdateBody), await service.loaded_engine()
        weights = await engine.update_weights(body.weight_dir)
        return json_response({"weights": weights, "system_fingerprint": engine.status().system_fingerprint})


def _success(name: str, verb: str) -> Response:
    """Plain text, since that is what vLLM's clients expect."""
    headers = {"X-Content-Type-Options": "nosniff"}
    text = f"Success: LoRA adapter '{name}' {verb} successfully."
    return TrioResponse(text, headers=headers, content_type="text/plain; charset=utf-8")
