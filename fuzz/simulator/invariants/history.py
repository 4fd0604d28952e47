"""Which weights and adapters were in force when, so that the oracle knows what a client may have been given."""

import math
from collections import defaultdict

import trio

from creche.fuzz.simulator.clients import Received
from creche.fuzz.simulator.scenario import Client
from creche.fuzz.simulator.tunings import pieces_of, tuning_of

Changes = list[tuple[float, int | None]]  # each is a time, and the number from then on; None is no adapter


class History:
    def __init__(self, adapters: dict[str, int]) -> None:
        self._weights: Changes = [(-math.inf, 0)]
        self._adapters: defaultdict[str, Changes] = defaultdict(lambda: [(-math.inf, None)])
        self._adapters |= {name: [(-math.inf, number)] for name, number in adapters.items()}
        self._by_fingerprint: dict[str, set[int]] = {}

    def set_weights(self, number: int) -> None:
        self._weights.append((trio.current_time(), number))

    def set_adapter(self, name: str, number: int | None) -> None:
        self._adapters[name].append((trio.current_time(), number))

    def adapters_at(self, name: str, time: float) -> set[int | None]:
        return _in_force(self._adapters[name], time, time)

    def tunings_for(self, client: Client, received: Received) -> set[int]:
        """The adapter that it arrived to, on any weights that were in force while it was here."""
        weights = _in_force(self._weights, received.sent, received.at)
        pieces: list[tuple[bytes, ...]] = [()]
        if client.adapter is not None:
            pieces = [pieces_of(n) for n in self.adapters_at(client.adapter, received.sent) if n is not None]
        return {tuning_of(number or 0, own) for number in weights for own in pieces}

    def agrees(self, fingerprint: str, tunings: set[int]) -> bool:
        """Whether all the answers so far that had this fingerprint, and this one, can have had one tuning."""
        self._by_fingerprint[fingerprint] = self._by_fingerprint.get(fingerprint, tunings) & tunings
        return bool(self._by_fingerprint[fingerprint])


def _in_force(changes: Changes, start: float, stop: float) -> set[int | None]:
    ends = [time for time, _ in changes[1:]] + [math.inf]
    return {number for (time, number), end in zip(changes, ends, strict=True) if time <= stop and start <= end}
