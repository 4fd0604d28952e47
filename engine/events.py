"""What the engine tells its observers. Events are values, and hold no prompt text.

A request's id is only a label, and may repeat. Its `serial` is its own.
"""

from collections.abc import Callable

import attrs

MAX_DRAFT_TOKENS = 16


@attrs.frozen
class Arrived:
    """A request passed the door. This comes in the task that made it, and so with that task's context."""

    request_id: str
    serial: int


@attrs.frozen
class Admitted:
    """A choice was given blocks: for the first time, or again after losing them."""

    request_id: str
    num_tokens: int
    num_cached_tokens: int
    num_restored_tokens: int  # from the swap space
    replica: int = 0
    serial: int = 0


@attrs.frozen
class Preempted:
    request_id: str
    swapped: bool
    replica: int = 0
    serial: int = 0


@attrs.frozen
class Moved:
    """A choice left the replica `origin`, and queued for another."""

    request_id: str
    serial: int
    origin: int
    replica: int


@attrs.frozen
class Stepped:
    """The device computed a step."""

    num_rows: int
    num_tokens: int
    duration_s: float
    drafts: tuple[tuple[int, int], ...] = ()  # for each draft in it, its tokens and how many were accepted
    replica: int = 0


@attrs.frozen
class Generated:
    """A choice got new tokens. Its first event counts its prompt, and its last has a finish reason."""

    request_id: str
    num_prompt_tokens: int
    num_tokens: int
    finish_reason: str | None
    first: bool
    waited_s: float  # since the choice's previous event, or for its first, since the request arrived
    replica: int = 0


@attrs.frozen
class Finished:
    """A choice has its whole answer. The three times add up to its latency."""

    request_id: str
    num_prompt_tokens: int
    num_tokens: int
    queue_s: float
    prefill_s: float
    decode_s: float
    replica: int = 0


@attrs.frozen
class Ended:
    """A request left the engine. Each one that entered ends exactly once."""

    request_id: str
    outcome: str  # finished, cancelled, timeout, aborted, shed, error or shutdown
    num_prompt_tokens: int
    num_tokens: int
    duration_s: float
    # The next two are measured from its arrival, and are None if it never got that far.
    queue_s: float | None = None
    first_token_s: float | None = None
    num_cached_tokens: int = 0
    num_preemptions: int = 0
    replica: int = 0  # the last that it queued for
    tenant: str = "default"
    serial: int = 0


@attrs.frozen
class DeviceFailed:
    kind: str  # crash, timeout or out of memory
    detail: str
    rows: tuple[tuple[str, int, int], ...]  # the rows that were running, as (request id, start, stop)
    diagnosing: bool  # the step held a suspect of an earlier failure
    replica: int = 0
    kept_kv: bool = False  # its requests go on from where they were, and its prefix cache stays
    serials: tuple[int, ...] = ()  # of the requests that were on it or queued for it


@attrs.frozen
class Blamed:
    """A request was shown to be the cause of the device's failures."""

    request_id: str
    replica: int = 0


@attrs.frozen
class SuspectLeft:
    """A suspect ended without ever getting past the position at which the device had failed."""

    request_id: str
    num_failures: int


Event = (
    Arrived
    | Admitted
    | Preempted
    | Moved
    | Stepped
    | Generated
    | Finished
    | Ended
    | DeviceFailed
    | Blamed
    | SuspectLeft
)
Observer = Callable[[Event], None]
