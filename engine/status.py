"""A snapshot of the engine, worked out when it is asked for. It holds no prompt text."""

from collections.abc import Iterable

import attrs
import trio

from creche.engine.memory.pool import BlockCounts
from creche.engine.requests.life import Life
from creche.engine.scheduling.planner import Planner
from creche.nursery import TaskNode


@attrs.frozen
class WorkerStatus:
    rank: int
    pid: int
    restarts: int


@attrs.frozen
class RequestStatus:
    id: str
    state: str  # running, waiting, swapped, or stalled until its reader catches up
    priority: int
    age_s: float
    num_prompt_tokens: int
    num_output_tokens: int
    num_blocks: int
    num_preemptions: int


@attrs.frozen
class Status:
    model: str
    backend: str
    ready: bool
    paused: bool
    workers: tuple[WorkerStatus, ...]
    blocks: BlockCounts
    swap_blocks: BlockCounts
    requests: tuple[RequestStatus, ...]
    tree: TaskNode


def describe_requests(lives: Iterable[Life], planner: Planner) -> tuple[RequestStatus, ...]:
    held = {resident.ticket: len(resident.lease.blocks) for resident in planner.roster.residents}

    def state(life: Life) -> str:
        if any(ticket in held for ticket in life.tickets):
            return "running"
        if life.outbox.full:
            return "stalled"
        return "swapped" if any(ticket.swapped for ticket in life.tickets) else "waiting"

    return tuple(
        RequestStatus(
            id=life.request.id,
            state=state(life),
            priority=life.request.priority,
            age_s=trio.current_time() - life.request.arrival,
            num_prompt_tokens=life.request.num_prompt_tokens,
            num_output_tokens=sum(len(transcript.output) for transcript in life.transcripts),
            num_blocks=sum(held.get(ticket, 0) for ticket in life.tickets),
            num_preemptions=sum(ticket.num_preemptions for ticket in life.tickets),
        )
        for life in lives
    )
