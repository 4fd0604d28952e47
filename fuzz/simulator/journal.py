"""What a run leaves behind: its first violation, the rare situations it reached, and perhaps a timeline."""

from collections import Counter
from collections.abc import Callable, Iterable

import attrs
import trio

from creche.engine.device.protocol import Answer, Close, Command, Copy, Fill, Row, Step, StepResult
from creche.fuzz.simulator.device import TICK_S

# Rare situations, which are counted because a run that never reaches one has not tested it.
SITUATIONS = (
    "preempted with a step in flight",
    "cancelled with a step in flight",
    "cancelled while swapped out",
    "cancelled during a restart",
    "restored from the swap space",
    "the swap space was full",
    "a prefix was found in the cache",
    "waited for a prefix being computed",
    "a window or a state was taken from the cache",
    "a window or a state was taken from the swap space",
    "a recurrent state went back over a draft",
    "a step was withdrawn",
    "a withdrawal crossed a running step",
    "a result came for a closed lease",
    "left while its grammar compiled",
    "a grammar was resumed mid-answer",
    "a mask missed its step",
    "a whole draft was accepted",
    "part of a draft was accepted",
    "a steered row's draft was accepted",
    "an answer ended inside a draft",
    "a request's later choices queued further back",
    "the cache was reset under running requests",
    "an answer of 200 tokens or more",
    "a pooled prompt was computed in chunks",
    "whole prompts shared a step",
    "adapters shared a step",
    "a request was passed while it waited for an adapter's slot",
    "a request finished on an adapter that had been replaced or unloaded",
    "the worker died while an adapter was sent",
    "a request waited for new weights",
    "the weights changed with prefixes cached",
    "a stalled reader gave up its blocks",
    "a write deadline passed",
    "a deadline passed",
    "the queue was full",
    "a request was aborted",
    "paused with requests running",
    "the watchdog fired",
    "a step ran out of memory",
    "the worker died during a swap",
    "the worker died during recovery",
    "a stream went on from kept KV",
    "kept KV was dropped after a repeat",
    "a stream moved to another replica",
    "a replica was drained",
    "a tenant passed another in the queue",
    "a tenant was over its share of the queue",
    "a request was shed",
    "a new worker had to rehearse",
    "a row failed alone",
    "a poison request was blamed",
    "a poison request was refused",
    "a suspect left before its verdict",
    "shut down with requests running",
)


@attrs.frozen
class Violation:
    rule: str
    detail: str


class Journal:
    def __init__(self, *, keeps_timeline: bool = False) -> None:
        self.violation: Violation | None = None
        self.waste: Violation | None = None
        self.reached: Counter[str] = Counter()
        self.num_steps = 0
        self.timeline: list[str] | None = [] if keeps_timeline else None
        self.on_violation: Callable[[], None] = lambda: None

    def violate(self, rule: str, detail: str) -> None:
        if self.violation is None:
            self.violation = Violation(rule, detail)
            self.write(f"VIOLATION: {rule}: {detail}")
            self.on_violation()

    def violate_at_end(self, rule: str, detail: str) -> None:
        """Record waste, such as a missed cache hit, to be reported when the run ends.

        The run goes on, since a wrong answer that follows from the same bug would say more about it.
        """
        self.write(f"{rule}: {detail}")
        self.waste = self.waste or Violation(rule, detail)

    def reach(self, situation: str) -> None:
        assert situation in SITUATIONS, situation
        self.reached[situation] += 1

    def write(self, line: str) -> None:
        if self.timeline is not None:
            tick = f"{trio.current_time() / TICK_S:.0f}" if trio.lowlevel.in_trio_run() else "end"
            self.timeline.append(f"{tick:>6}  {line}")

    def note(self, messages: Iterable[Command | Answer], name: Callable[[int], str]) -> None:
        for message in messages if self.timeline is not None else ():
            match message:
                case Step():
                    self.write("  -> step " + ", ".join(_describe(row, name) for row in message.rows))
                case StepResult():
                    rows = [
                        f"{name(r.residency_id)} at {r.position}{' failed' * bool(r.error)}"
                        for r in message.rows
                    ]
                    self.write("  <- " + (", ".join(rows) or "nothing computed"))
                case Copy():
                    self.write(
                        f"  -> swap {'out' if message.to_host else 'in'} {message.sources} to {message.targets}"
                    )
                case Fill():
                    self.write(
                        f"  -> fill slot {message.slot} with piece {message.index} of {message.piece[0]}"
                    )
                case Close():
                    self.write(f"  -> close {len(message.residency_ids)}")
                case _:
                    self.write(f"  {type(message).__name__.lower()}")


def _describe(row: Row, name: Callable[[int], str]) -> str:
    added = f" adds blocks {list(row.new_blocks)}" if row.new_blocks else ""
    return f"{name(row.residency_id)}[{row.start}:{row.stop}]{added}"
