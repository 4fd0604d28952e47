"""The server's life: listen, load, serve, drain.

The listener outlives the engine at both ends. So a busy port is found before the model loads, and requests
that the engine ends on its way out can still be told why.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import trio

import creche
from creche.http.access import is_loopback
from creche.http.app import create_app
from creche.http.service import Service
from creche.http.tracing import open_tracing
from creche.http.transport.connection import Connection
from creche.http.transport.listener import Acceptor, listen, tls_context
from creche.nursery import Brood, Restarts, open_plain_nursery, open_supervisor

log = logging.getLogger(__name__)

FAREWELL_S = 1.0  # how long replies get to write their last error events, once the engine has stopped


@asynccontextmanager
async def open_http(service: Service) -> AsyncIterator[tuple[str, Callable[[], Awaitable[Exception]]]]:
    """Accept connections until the block is left. Yields the URL, and a way to wait for a failure."""
    options = service.options
    app = create_app(service)
    tls = tls_context(options)
    with listen(options) as sockets:
        service.on_loopback = all(is_loopback(sock.getsockname()[0]) for sock in sockets)
        host = f"[{options.host}]" if ":" in options.host else options.host
        url = f"{'https' if tls else 'http'}://{host}:{sockets[0].getsockname()[1]}"
        async with open_supervisor("http") as supervisor:
            connections = Brood()
            acceptor = Acceptor(
                sockets,
                tls,
                connections,
                lambda stream: Connection(app, stream, options, service.budget).serve(),
            )
            await supervisor.start("connections", connections.run)
            await supervisor.start("acceptor", acceptor.run, Restarts(limit=5))
            yield url, supervisor.wait_for_failure


async def serve(
    service: Service,
    engine_context: AbstractAsyncContextManager[creche.Engine],
    wait_for_signal: Callable[[], Awaitable[object]],
    on_ready: Callable[[str], None] = lambda url: None,
) -> None:
    """Serve until a signal, then drain. Raises `EngineStoppedError` if the engine fails for good."""
    failures: list[Exception] = []
    async with (
        open_tracing(service.options.otlp_traces_endpoint) as service.tracing,
        open_http(service) as (url, wait_for_http_failure),
    ):
        async with open_plain_nursery() as nursery:

            async def run_engine() -> None:
                async with engine_context as engine:
                    with service.attach(engine):
                        if not (service.on_loopback or service.options.admin_key):
                            log.warning("/status and the operator routes are off: set --admin-key to use them")
                        log.info("Serving %s at %s", service.model_name, url)
                        on_ready(url)
                        await stop_on(engine.wait_for_failure)

            async def stop_on(wait_for_failure: Callable[[], Awaitable[Exception]]) -> None:
                failures.append(await wait_for_failure())
                nursery.cancel_scope.cancel()

            async def drain() -> None:
                with trio.move_on_after(service.options.shutdown_timeout):
                    await service.drain()
                nursery.cancel_scope.cancel()

            nursery.start_soon(run_engine)
            nursery.start_soon(stop_on, wait_for_http_failure)
            await wait_for_signal()
            log.info("Draining for up to %g s; signal again to stop at once", service.options.shutdown_timeout)
            nursery.start_soon(drain)
            await wait_for_signal()
            nursery.cancel_scope.cancel()
        with trio.move_on_after(FAREWELL_S):
            await service.drain()
    if failures:
        raise creche.EngineStoppedError(f"the server cannot go on: {failures[0]}") from failures[0]
