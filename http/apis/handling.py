"""The steps that every route which generates takes: read the body, start its job, and stream events."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import attrs
from quart import Response, g, request
from quart_trio.wrappers import TrioResponse

import creche
from creche.engine.formats.chat_format import ChatFormat
from creche.http.apis.bodies import Body
from creche.http.exchange import current_exchange
from creche.http.jobs.generation import Generation, start
from creche.http.jobs.job import Job
from creche.http.service import Service
from creche.http.tracing import Settings

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class NamesModel(Protocol):
    @property
    def model(self) -> str | None: ...


AnyBody = TypeVar("AnyBody", bound=NamesModel)


async def read_body(service: Service, kind: type[AnyBody], check: Callable[[dict[str, Any]], None]) -> AnyBody:
    """From here on, a drain waits for the reply."""
    exchange = current_exchange()
    exchange.exits.enter_context(service.replying())
    body = await exchange.parse(kind, check)
    g.adapter = await service.adapter_for(body.model)
    g.model = g.adapter or service.model_name  # the name in the reply
    return body


async def start_job(
    service: Service, body: Body, make_job: Callable[[ChatFormat], Job], default_id: str
) -> Generation:
    exchange = current_exchange()
    g.request_id = body.request_id or request.headers.get("X-Request-Id") or default_id
    tenant = service.tenants.of(request.headers, g.client_key)
    engine = await service.loaded_engine()
    with body.naming_fields():
        async with exchange.pace:
            job = attrs.evolve(make_job(service.chat_format), adapter=g.adapter)
        asked = {name: getattr(job.sampling, name) for name in ("max_tokens", "temperature", "top_p", "n")}
        with traced(service, tenant, asked), service.submitting(len(job.prompts) * job.sampling.n, tenant, "n"):
            return await start(job, g.request_id, tenant, engine, exchange)


def traced(service: Service, tenant: creche.Tenant, sampling: Settings) -> AbstractContextManager[None]:
    settings = {
        "gen_ai.request.id": g.request_id[:256],  # a longer one is about to be refused
        "gen_ai.response.model": g.model,
        "http.route": request.path,
        "creche.tenant": tenant.name,
        **{f"gen_ai.request.{name}": value for name, value in sampling.items()},
    }
    # A header that is repeated stands for one list.
    headers = {name: ",".join(request.headers.getlist(name)) for name in ("traceparent", "tracestate")}
    return service.tracing.submitting(headers, settings)


def event_stream(events: AsyncIterator[bytes], keep_alive: bytes = b": keep-alive\n\n") -> Response:
    current_exchange().keep_alive(keep_alive)
    return TrioResponse(events, content_type="text/event-stream", headers=STREAM_HEADERS)
