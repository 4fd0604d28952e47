"""A snapshot of the engine, worked out when it is asked for. It holds no prompt text."""

from collections.abc import Iterable, Sequence

import attrs
import trio

from creche.engine.memory.pool import BlockCounts
from creche.engine.requests.life import Life
from creche.engine.scheduling.replicas import Replica
from creche.engine.scheduling.residency import Ticket
from creche.engine.tuning import Adapter, WeightsId
from creche.nursery import TaskNode


@attrs.frozen
class WorkerStatus:
    rank: int
    pid: int
    restarts: int
    replica: int = 0


@attrs.frozen
class ReplicaStatus:
    number: int
    state: str  # serving, restarting, drained or failed
    backend: str
    restarts: int
    num_choices: int  # running or waiting
    blocks: BlockCounts
    swap_blocks: BlockCounts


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
    waiting_for: str | None = None  # docs/operations.md lists the reasons
    replica: int = 0
    tenant: str = "default"
    adapter: str | None = None
    serial: int = 0  # counts the engine's requests from 1, and tells apart those that share an id


@attrs.frozen
class AdapterStatus:
    name: str
    source: str
    digest: str
    rank: int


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
    replicas: tuple[ReplicaStatus, ...] = ()
    weights: WeightsId | None = None
    system_fingerprint: str | None = None  # that a request which names no adapter would get now
    adapters: tuple[AdapterStatus, ...] = ()


def describe_adapter(name: str, adapter: Adapter) -> AdapterStatus:
    return AdapterStatus(name, adapter.source, adapter.digest, adapter.rank)


def describe_replica(replica: Replica) -> ReplicaStatus:
    device, planner = replica.loop.device, replica.loop.planner
    return ReplicaStatus(
        number=replica.number,
        state=replica.state,
        backend=device.info.backend,
        restarts=device.num_restarts,
        num_choices=replica.load,
        blocks=planner.pool.counts(),
        swap_blocks=planner.swap.pool.counts(),
    )


def describe_workers(replicas: Sequence[Replica]) -> tuple[WorkerStatus, ...]:
    return tuple(
        WorkerStatus(rank, pid, replica.loop.device.num_restarts, replica.number)
        for replica in replicas
        for rank, pid in enumerate(replica.loop.device.info.pids)
    )


def add_up(counts: Iterable[BlockCounts]) -> BlockCounts:
    return BlockCounts(*map(sum, zip(*map(attrs.astuple, counts), strict=True)))


def describe_requests(
    lives: Iterable[Life], replicas: Sequence[Replica], *, entrance_holdup: str | None
) -> tuple[RequestStatus, ...]:
    now = trio.current_time()  # read once, so that the ages are in the order of arrival
    rosters = [replica.loop.planner.roster for replica in replicas]
    held = {resident.ticket: resident.lease.num_blocks for roster in rosters for resident in roster.residents}
    holdups = {ticket: why for roster in rosters for ticket, why in roster.holdups.items()}
    # By replica, the first waiter that did not fit. Admission stopped there, so all behind it wait.
    stuck = {
        ticket.replica: ticket
        for ticket, why in holdups.items()
        if why not in ("prefix", "adapter") and ticket not in held
    }

    def is_behind(ticket: Ticket) -> bool:
        first = stuck.get(ticket.replica)
        return first is not None and (first.tenant != ticket.tenant or first.queue_order < ticket.queue_order)

    def state_of(life: Life) -> str:
        if any(ticket in held for ticket in life.tickets):
            return "running"
        if life.outbox.full:
            return "stalled"
        return "swapped" if any(ticket.swapped for ticket in life.tickets) else "waiting"

    def waiting_for(life: Life, state: str) -> str | None:
        loop = replicas[life.replica].loop
        if loop.planner.frozen:
            return "resume"
        if entrance_holdup and not life.begun:
            return entrance_holdup
        if state == "stalled":
            return "reader"
        if not loop.device.is_up:
            return "worker"
        holdup = next(filter(None, map(holdups.get, life.tickets)), None)
        if not holdup and len(life.tickets) < len(life.request.choices) and life.window.lacks_slot:
            return "slot"
        if holdup or state == "running":  # one choice may wait while its siblings run
            return holdup
        return "turn" if life.tickets and all(map(is_behind, life.tickets)) else "step"

    return tuple(
        RequestStatus(
            id=life.request.id,
            state=(state := state_of(life)),
            priority=life.request.priority,
            age_s=now - life.request.arrival,
            num_prompt_tokens=life.request.num_prompt_tokens,
            num_output_tokens=life.num_output_tokens,
            num_blocks=sum(held.get(ticket, 0) for ticket in life.tickets),
            num_preemptions=life.num_preemptions,
            waiting_for=waiting_for(life, state),
            replica=life.replica,
            tenant=life.request.tenant.name,
            adapter=life.request.adapter_name,
            serial=life.request.serial,
        )
        for life in lives
    )
