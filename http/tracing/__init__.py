"""Tracing. Only the other modules here need OpenTelemetry, and they are imported if there is an endpoint."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Protocol

import creche

Settings = Mapping[str, str | float | None]  # what a request asked for, by OpenTelemetry's names


class Tracing(Protocol):
    def observing(self, engine: creche.Engine) -> AbstractContextManager[None]: ...

    def submitting(self, headers: Mapping[str, str], settings: Settings) -> AbstractContextManager[None]:
        """The block gives the engine one request, whose span goes under the one that the headers name."""


class Untraced:
    def observing(self, engine: creche.Engine) -> AbstractContextManager[None]:
        return nullcontext()

    def submitting(self, headers: Mapping[str, str], settings: Settings) -> AbstractContextManager[None]:
        return nullcontext()


@asynccontextmanager
async def open_tracing(endpoint: str | None) -> AsyncIterator[Tracing]:
    if endpoint is None:
        yield Untraced()
        return
    try:
        from creche.http.tracing.exporting import open_tracer
        from creche.http.tracing.spans import Spans
    except ImportError as error:
        raise creche.StartupError(
            f"--otlp-traces-endpoint needs OpenTelemetry ({error}): pip install 'creche[otel]'"
        ) from error
    async with open_tracer(endpoint) as tracer:
        yield Spans(tracer)
