"""The incident log: one line for each failure, with ids and shapes and no prompt text."""

import logging

from creche.engine.events import Blamed, DeviceFailed, Event

log = logging.getLogger(__name__)

MAX_ROWS = 32


def log_incident(event: Event) -> None:
    if isinstance(event, DeviceFailed):
        rows = [f"{request_id!r}[{start}:{stop}]" for request_id, start, stop in event.rows]
        shown = " ".join(rows[:MAX_ROWS]) + (
            f" and {len(rows) - MAX_ROWS} more" if len(rows) > MAX_ROWS else ""
        )
        during = (
            f"in a step of {len(rows)} row{'s' * (len(rows) > 1)}: {shown}"
            if rows
            else "with no request's step running"
        )
        log.error("Device lost (%s): %s, %s", event.kind, event.detail, during)
    elif isinstance(event, Blamed):
        log.error("Request %r fails the device on its own; it is ended and will be refused", event.request_id)
