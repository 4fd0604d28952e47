"""Runs one scenario: the real engine and HTTP stack, a simulated device, seeded scheduling, virtual time."""

import logging
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import groupby

import attrs
import trio
import trio.testing
from quart_trio import QuartTrio

import creche
from creche import events
from creche.engine.requests.holdings import MAX_UNREAD_TOKENS
from creche.engine.startup import assemble, fit_options, parse_options
from creche.fuzz.simulator.clients import Received, call_api, call_http
from creche.fuzz.simulator.device import TICK_S, SimulatedHardware
from creche.fuzz.simulator.engine import CONTEXT_LENGTH, simulated_parts
from creche.fuzz.simulator.faults import Faults
from creche.fuzz.simulator.invariants.ledger import Ledger
from creche.fuzz.simulator.invariants.order import QueueOrder
from creche.fuzz.simulator.journal import Journal, Violation
from creche.fuzz.simulator.model import VerbatimTokenizer
from creche.fuzz.simulator.replica import WatchedReplica
from creche.fuzz.simulator.scenario import Client, Event, Scenario
from creche.fuzz.simulator.seeding import Trace, run_seeded
from creche.fuzz.simulator.tunings import stage_weights
from creche.http.app import create_app
from creche.http.options import ServerOptions
from creche.http.service import Service
from creche.http.transport.connection import Connection
from creche.nursery import Brood, open_supervisor

PATIENCE_S = 600.0  # for everything to finish, once the faults have stopped
WATCHED = (events.Admitted, events.Preempted, events.DeviceFailed)
OUTAGE_S = 1.25  # long enough that every stream should have moved
MAX_TURNS = 1_000_000  # virtual time stands still in a busy loop, so this is what ends one


@attrs.frozen
class Outcome:
    violation: Violation | None
    trace_hash: int
    num_turns: int
    num_steps: int
    reached: Counter[str]
    timeline: list[str] | None


def run_scenario(scenario: Scenario, *, timeline: bool = False) -> Outcome:
    journal, trace = Journal(keeps_timeline=timeline), Trace()
    with _errors_are_violations(journal):
        try:
            run_seeded(World(scenario, journal, trace).run, scenario.seed, trace)
        except Exception:
            journal.violate("an internal error", traceback.format_exc())
    return Outcome(
        violation=journal.violation,
        trace_hash=trace.hash,
        num_turns=trace.num_turns,
        num_steps=journal.num_steps,
        reached=journal.reached,
        timeline=journal.timeline,
    )


class World:
    def __init__(self, scenario: Scenario, journal: Journal, trace: Trace) -> None:
        self._scenario = scenario
        self._journal = journal
        self._trace = trace
        self._faults = Faults()
        self._service = Service("simulated", ServerOptions())
        self._connections = Brood()
        self._serving = trio.CancelScope()  # cancelling it is the shutdown
        self._request_times: dict[str, float] = {}
        self._received = {client.name: Received() for client in scenario.clients}
        self._scopes = {client.name: trio.CancelScope() for client in scenario.clients}

    async def run(self) -> None:
        with trio.CancelScope() as everything:
            self._journal.on_violation = everything.cancel
            self._arm()
            num_tasks = trio.lowlevel.current_statistics().tasks_living
            async with open_supervisor("http") as http, AsyncExitStack() as stack:
                await http.start("connections", self._connections.run)
                async with trio.open_nursery() as nursery:
                    self._engine = await nursery.start(self._serve, stack)
                    await self._play()
                    self._serving.cancel()
                await trio.testing.wait_all_tasks_blocked()
                if http.tree().children[0].children:
                    self._journal.violate("a task was left behind", str(http.tree()))
            if trio.lowlevel.current_statistics().tasks_living != num_tasks:
                self._journal.violate("a task was left behind", "after the engine closed")
            for client in self._scenario.clients:
                self._ledger.check_client(client, self._received[client.name])
                self._trace.add(repr(self._received[client.name].ending))
            self._ledger.check_metrics(self._service.metrics.render(self._engine.status()))
            if waste := self._journal.waste:
                self._journal.violate(waste.rule, waste.detail)

    async def _serve(self, stack: AsyncExitStack, task_status: trio.TaskStatus[creche.Engine]) -> None:
        scenario = self._scenario
        pooler, order = scenario.hardware.get("pooler"), QueueOrder(self._request_times, self._journal)
        options = fit_options(parse_options(scenario.options), pooler, CONTEXT_LENGTH)
        self._replicas = [
            WatchedReplica(number, scenario, options, self._faults, order, self._journal)
            for number in range(options.data_parallel_size)
        ]
        parts = simulated_parts(SimulatedHardware(pooler=pooler), self._faults, options, VerbatimTokenizer)
        replicas, stage = [r.parts for r in self._replicas], partial(stage_weights, self._install)
        async with assemble(attrs.evolve(parts, replicas=replicas, stage_weights=stage), options) as engine:
            self._ledger = Ledger(scenario, engine, self._faults, self._journal)
            stack.enter_context(engine.observe(self._show, only=WATCHED))
            stack.enter_context(engine.observe(self._ledger.observe))
            stack.enter_context(self._service.attach(engine))
            task_status.started(engine)
            with self._serving:
                self._journal.violate("the engine failed", repr(await engine.wait_for_failure()))
            self._ledger.shutting_down = True

    def _install(self, weights: int) -> None:
        self._ledger.history.set_weights(weights)
        if any(request.waiting_for == "weights" for request in self._engine.status().requests):
            self._journal.reach("a request waited for new weights")
        for replica in self._replicas:
            replica.hardware.install(weights)
            replica.monitor.weights_changed()

    def _show(self, event: events.Event) -> None:
        if isinstance(event, WATCHED):
            self._replicas[event.replica].monitor.observe(event)

    async def _play(self) -> None:
        scenario, began = self._scenario, trio.current_time()
        script: list[Client | Event] = [*scenario.events, *scenario.clients]
        script.sort(key=lambda item: item.at)
        async with trio.open_nursery() as nursery:
            for at, items in groupby(script, key=lambda item: item.at):
                await trio.sleep_until(began + at * TICK_S)
                for item in items:
                    act = partial(self._call, item) if isinstance(item, Client) else partial(self._cause, item)
                    nursery.start_soon(act, name=item.name)
            await trio.sleep(TICK_S)
            self._engine.resume()
            nursery.cancel_scope.deadline = trio.current_time() + PATIENCE_S
        if nursery.cancel_scope.cancelled_caught:
            self._journal.violate("not everything finished", str(self._engine.status().requests))
        await trio.sleep(60)  # a frozen worker holds blocks until the watchdog has replaced it
        status = self._engine.status()
        if status.requests or status.blocks.held or status.swap_blocks.held:
            self._journal.violate("something leaked", f"{status.requests} {status.blocks} {status.swap_blocks}")
        for own, replica in zip(status.replicas, self._replicas, strict=True):
            if own.state == "serving" and status.ready and replica.num_residencies:
                self._journal.violate("the worker kept residencies that had left", str(replica.num_residencies))
        if self._service.budget.used_bytes:
            self._journal.violate("bytes were not given back", str(self._service.budget.used_bytes))

    async def _call(self, client: Client) -> None:
        received, scope = self._received[client.name], self._scopes[client.name]
        received.sent = trio.current_time()
        self._request_times[client.name] = received.sent + client.priority * self._engine.options.priority_aging
        if client.poison:
            self._faults.poison(client.prompt, *client.poison)
        if client.hang_up_after is not None:
            scope.deadline = received.sent + client.hang_up_after * TICK_S
        if self._journal.timeline is not None:
            self._journal.write(f"{client.name} arrives: {_describe(client)}")
        with scope:
            if client.over_http:
                ours, theirs = trio.testing.lockstep_stream_pair()
                self._connections.spawn(
                    "connection",
                    Connection(self._app, theirs, self._service.options, self._service.budget).serve,
                )
                await call_http(client, ours, received)
            else:
                await call_api(client, self._engine, received)
        received.at = trio.current_time()
        if client.stall and any(len(delta.token_ids) >= MAX_UNREAD_TOKENS for delta in received.deltas):
            self._journal.reach("a stalled reader gave up its blocks")
        self._journal.write(f"{client.name} leaves: {received.ending}")

    async def _cause(self, event: Event) -> None:
        engine, faults = self._engine, self._faults
        self._journal.write(f"{event.name}: {event.kind.upper()} {event.argument or ''}")
        self._check_reasons()
        match event.kind:
            case "kill":
                faults.kill_worker(event.replica)
            case "failed copy":
                faults.num_failing_copies += 1
            case "corrupt":
                faults.corrupt_worker(event.replica)
            case "freeze":
                faults.freeze_worker(event.replica)
            case "slow return":
                await self._keep_down(event.replica)
            case "drain":
                with suppress(creche.InvalidRequestError):  # the last in service
                    await engine.drain_replica(event.replica)
                    self._journal.reach("a replica was drained")
            case "restore":
                engine.resume_replica(event.replica)
            case "step error":
                faults.fail_next_step()
            case "out of memory":
                faults.fail_next_step("out of memory")
            case "memory limit":
                faults.max_step_tokens = event.argument
            case "slow step":
                faults.slow_next_step(event.argument * TICK_S)
            case "failed start":
                faults.fail_next_start()
                faults.kill_worker(event.replica)
            case "abort" | "purge":
                self._ledger.record_abort(event.argument)
                engine.abort(event.argument)
            case "reset cache":
                for replica in self._replicas:
                    replica.monitor.cache_was_reset()
                engine.reset_prefix_cache()
            case "pause":
                if event.argument == "abort":
                    self._ledger.record_abort(None)
                if engine.status().blocks.held:
                    self._journal.reach("paused with requests running")
                await engine.pause(event.argument)
            case "resume":
                engine.resume()
            case "load adapter" | "unload adapter" | "update weights":
                with suppress(creche.InvalidRequestError, creche.EngineStoppedError):
                    await self._fine_tune(event.kind, *event.argument)
            case "shutdown":
                self._serving.cancel()
            case _:
                raise ValueError(f"there is no event {event.kind!r}")

    async def _fine_tune(self, kind: str, name: str, number: int) -> None:
        if kind == "load adapter":
            await self._engine.load_adapter(name, f"adapter/{number}", replace=True)
            self._ledger.history.set_adapter(name, number)
        elif kind == "unload adapter":
            self._engine.unload_adapter(name)
            self._ledger.history.set_adapter(name, None)
        else:
            await self._engine.update_weights(f"weights/{number}")

    async def _keep_down(self, number: int) -> None:
        """Kill a replica, and let no worker start for a while. Its requests must not wait for it."""
        engine, replica = self._engine, self._replicas[number]
        replica.num_outages += 1
        self._faults.kill_worker(number)
        await trio.sleep(OUTAGE_S)
        status = engine.status()
        others = [own for own in status.replicas if own.state == "serving"]
        own = status.replicas[number]
        if own.state == "restarting" and own.num_choices and self._ledger.num_failures == 1:
            # If a step failed before the kill could land, its suspects must spare the last replica standing.
            num_spared = 0 if replica.monitor.fault.is_external else 1
            if len(others) > num_spared:
                self._journal.violate("a request waited for a replica that was down", repr(own))
        replica.num_outages -= 1

    def _check_reasons(self) -> None:
        status = self._engine.status()
        for request in status.requests:
            reason = request.waiting_for
            if (reason is None and not request.num_blocks) or (reason == "resume" and not status.paused):
                self._journal.violate("a wait was wrongly explained", repr(request))

    def _arm(self) -> None:
        """Set the trace to fire at the turn of the scenario's cancellation, if any, and then at `MAX_TURNS`."""

        def limit() -> None:
            self._trace.due = MAX_TURNS
            self._trace.on_turn = lambda: self._journal.violate("not everything finished", "a busy loop")

        def cancel(name: str | None) -> None:
            self._journal.write(f"CANCEL {name or 'the engine'}")
            (self._serving if name is None else self._scopes[name]).cancel()
            limit()

        limit()
        if self._scenario.cancel is not None:
            self._trace.due = self._scenario.cancel[1]
            self._trace.on_turn = partial(cancel, self._scenario.cancel[0])

    @cached_property
    def _app(self) -> QuartTrio:
        return create_app(self._service)


def _describe(client: Client) -> str:
    def unusual(value: object, skip: tuple[str, ...] = ()) -> list[str]:
        fields = [field for field in attrs.fields(type(value)) if field.name not in skip]  # type: ignore[arg-type]
        return [f"{f.name}={getattr(value, f.name)!r}" for f in fields if getattr(value, f.name) != f.default]

    details = unusual(client.sampling) + unusual(client, ("name", "at", "prompt", "sampling", "tenant"))
    details += [repr(client.tenant)] * (client.tenant != creche.Tenant())
    return f"{len(client.prompt)} tokens, " + ", ".join(details)


@contextmanager
def _errors_are_violations(journal: Journal) -> Iterator[None]:
    """Treat every logged exception as a violation, since an error boundary would otherwise hide the bug."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.exc_info:
                journal.violate("an internal error", self.format(record))

    logger, handler = logging.getLogger("creche"), Handler()
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated
