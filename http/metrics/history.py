"""The last few minutes of rates, latencies and incidents, for the dashboard. It holds no prompt text."""

from collections import deque
from collections.abc import Sequence
from itertools import count

import attrs
import trio

from creche import events

SPAN_S = 300
RECENT_S = 10
PERIOD_S = 2
MAX_NOTES = 8  # preemptions and restarts each keep this many, so that the first cannot push out the second
# Each series is one of a period's sums over another.
RATIOS = {
    "prompt_rate": ("prompt_tokens", "length_s"),
    "output_rate": ("output_tokens", "length_s"),
    "first_token_s": ("first_token_s", "first_tokens"),
    "later_token_s": ("later_token_s", "later_tokens"),
    "accepted_share": ("accepted_tokens", "drafted_tokens"),
}


@attrs.define
class Period:
    number: int
    length_s: float = PERIOD_S
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_tokens: int = 0
    first_token_s: float = 0.0
    later_tokens: int = 0
    later_token_s: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@attrs.frozen
class Note:
    number: int
    at: float
    request_id: str | None  # apart from the text, since a client chose it
    text: str

    def report(self, now: float) -> dict[str, object]:
        return {"number": self.number, "ago_s": now - self.at, "request_id": self.request_id, "text": self.text}


class History:
    def __init__(self) -> None:
        self._periods: deque[Period] = deque(maxlen=SPAN_S // PERIOD_S + 1)
        self._preemptions: deque[Note] = deque(maxlen=MAX_NOTES)
        self._restarts: deque[Note] = deque(maxlen=MAX_NOTES)
        self._numbers = count()

    def observe(self, event: events.Event) -> None:
        match event:
            case events.Generated():
                self._count(event)
            case events.Stepped() if event.drafts:
                period = self._current()
                period.drafted_tokens += sum(num_drafted for num_drafted, _ in event.drafts)
                period.accepted_tokens += sum(num_accepted for _, num_accepted in event.drafts)
            case events.Preempted():
                fate = "was swapped out" if event.swapped else "was preempted"
                self._note(self._preemptions, event.request_id, fate)
            case events.DeviceFailed():
                self._note(self._restarts, None, f"replica {event.replica}, {event.kind}: {event.detail}")
            case events.Blamed():
                self._note(self._restarts, event.request_id, "was blamed, and ended")

    def report(self) -> dict[str, object]:
        """Each series has a point for each whole period, oldest first, and one figure for the recent ones."""
        now = trio.current_time()
        known, current = {period.number: period for period in self._periods}, int(now // PERIOD_S)
        periods = [known.get(n) or Period(n) for n in range(current - SPAN_S // PERIOD_S, current)]
        series = {
            name: {
                "points": [_ratio([period], *sums) for period in periods],
                "recent": _ratio(periods[-RECENT_S // PERIOD_S :], *sums),
            }
            for name, sums in RATIOS.items()
        }
        return {
            **series,
            "span_s": SPAN_S,
            "recent_s": RECENT_S,
            "preemptions": [note.report(now) for note in self._preemptions],
            "restarts": [note.report(now) for note in self._restarts],
        }

    def _note(self, notes: deque[Note], request_id: str | None, text: str) -> None:
        notes.appendleft(Note(next(self._numbers), trio.current_time(), request_id, text))

    def _current(self) -> Period:
        number = int(trio.current_time() // PERIOD_S)
        if not self._periods or self._periods[-1].number != number:
            self._periods.append(Period(number))
        return self._periods[-1]

    def _count(self, event: events.Generated) -> None:
        period = self._current()
        period.prompt_tokens += event.num_prompt_tokens
        period.output_tokens += event.num_tokens
        if event.first:
            period.first_tokens += 1
            period.first_token_s += event.waited_s
        else:
            period.later_tokens += event.num_tokens
            period.later_token_s += event.waited_s


def _ratio(periods: Sequence[Period], above: str, below: str) -> float | None:
    """Both are summed before dividing, so that a quiet period does not weigh as much as a busy one."""
    divisor: float = sum(getattr(period, below) for period in periods)
    return sum(getattr(period, above) for period in periods) / divisor if divisor else None
