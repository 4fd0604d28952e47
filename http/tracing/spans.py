"""A span for each request, written from the engine's events. Its name and `gen_ai` attributes are vLLM's.

No error's message goes into a span, since a message may quote the prompt.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import attrs
import trio
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import creche
from creche import events
from creche.http.tracing import Settings

KINDS = events.Arrived, events.Admitted, events.Preempted, events.Moved, events.DeviceFailed, events.Ended
SETBACKS = {"preempted": "creche.preemptions", "moved": "creche.moves", "restarted": "creche.restarts"}


@attrs.define
class _Trace:
    span: Span
    has_arrived: bool = False
    counts: Counter[str] = attrs.Factory(Counter)  # of its events, since a span keeps only the latest

    def end(self, outcome: str, attributes: Settings) -> None:
        setbacks = {attribute: self.counts[name] for name, attribute in SETBACKS.items()}
        self.span.set_attributes(_known({"creche.outcome": outcome, **setbacks, **attributes}))
        if outcome not in ("finished", "cancelled"):  # a client that hangs up has not been failed
            self.span.set_status(StatusCode.ERROR, outcome)
        self.span.end()


_submitted: ContextVar[_Trace | None] = ContextVar("submitted", default=None)


class Spans:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._live: dict[int, _Trace] = {}  # by serial, since ids may repeat

    @contextmanager
    def observing(self, engine: creche.Engine) -> Iterator[None]:
        try:
            with engine.observe(self._observe, only=KINDS):
                yield
        finally:
            while self._live:
                self._live.popitem()[1].end("shutdown", {})

    @contextmanager
    def submitting(self, headers: Mapping[str, str], settings: Settings) -> Iterator[None]:
        parent = TraceContextTextMapPropagator().extract(headers)
        trace = _Trace(self._tracer.start_span("llm_request", parent, SpanKind.SERVER, _known(settings)))
        token = _submitted.set(trace)
        try:
            yield
        except BaseException as error:
            if not trace.has_arrived:
                was_refused = not isinstance(error, trio.Cancelled)
                cause = {"error.type": type(error).__name__} if was_refused else {}
                trace.end("refused" if was_refused else "cancelled", cause)
            raise
        finally:
            _submitted.reset(token)

    def _observe(self, event: events.Event) -> None:
        match event:
            case events.Arrived() if trace := _submitted.get():
                trace.has_arrived = True
                self._live[event.serial] = trace
                self._note(event.serial, "queued")
            case events.Admitted():
                cached, restored = event.num_cached_tokens, event.num_restored_tokens
                self._note(event.serial, "admitted", replica=event.replica, cached=cached, restored=restored)
            case events.Preempted():
                self._note(event.serial, "preempted", replica=event.replica, swapped=event.swapped)
            case events.Moved():
                self._note(event.serial, "moved", origin=event.origin, replica=event.replica)
            case events.DeviceFailed():
                for serial in event.serials:
                    self._note(
                        serial, "restarted", replica=event.replica, kind=event.kind, kept_kv=event.kept_kv
                    )
            case events.Ended() if trace := self._live.pop(event.serial, None):
                trace.end(event.outcome, _usage(event) | _latencies(event))

    def _note(self, serial: int, name: str, **attributes: str | int) -> None:
        if trace := self._live.get(serial):
            trace.counts[name] += 1
            trace.span.add_event(name, attributes)


def _usage(ended: events.Ended) -> dict[str, float | None]:
    return {
        "gen_ai.usage.prompt_tokens": ended.num_prompt_tokens,
        "gen_ai.usage.completion_tokens": ended.num_tokens,
        "creche.cached_tokens": ended.num_cached_tokens,
        "creche.replica": ended.replica,
    }


def _latencies(ended: events.Ended) -> dict[str, float | None]:
    def between(start: float | None, stop: float | None) -> float | None:
        return None if start is None or stop is None else stop - start

    admitted, first, end = ended.queue_s, ended.first_token_s, ended.duration_s
    return {
        "gen_ai.latency.e2e": end,
        "gen_ai.latency.time_in_queue": end if admitted is None else admitted,
        "gen_ai.latency.time_to_first_token": first,
        "gen_ai.latency.time_in_model_prefill": between(admitted, first),
        "gen_ai.latency.time_in_model_decode": between(first, end),
        "gen_ai.latency.time_in_model_inference": between(admitted, end),
    }


def _known(attributes: Settings) -> dict[str, str | float]:
    return {name: value for name, value in attributes.items() if value is not None}
