"""The invariants that hold over a request's whole life, checked against the engine's events."""

import math
from collections import Counter, defaultdict

import trio
from prometheus_client.parser import text_string_to_metric_families

import creche
from creche import events
from creche.fuzz.simulator.clients import Received
from creche.fuzz.simulator.device import TICK_S
from creche.fuzz.simulator.faults import Faults
from creche.fuzz.simulator.invariants.history import History
from creche.fuzz.simulator.invariants.oracle import check_answer
from creche.fuzz.simulator.journal import Journal
from creche.fuzz.simulator.scenario import EMBEDDINGS, Client, Scenario

# How a request may have ended in the engine, given what its client saw. None means that it never got in.
OUTCOMES: dict[str, tuple[str | None, ...]] = {
    "finished": ("finished",),
    "timeout": ("timeout",),
    "aborted": ("aborted", None),
    "generation_failed": ("error",),
    "stopped": ("shutdown", None),
    "overloaded": (None,),
    "over_share": (None, "shed"),
    "refused": (None,),
    "model_not_found": (None,),
}


class Ledger:
    def __init__(self, scenario: Scenario, engine: creche.Engine, faults: Faults, journal: Journal) -> None:
        self._faults = faults
        self._scenario = scenario
        self._engine = engine
        self._journal = journal
        self._outcomes: defaultdict[str, list[str]] = defaultdict(list)
        self._tokens: Counter[str] = Counter()
        self._failures_alone: Counter[str] = Counter()
        self._blamed: set[str] = set()
        self._num_preemptions = 0
        self._recovering = False
        self.aborts: list[tuple[float, str | None]] = []  # each is a time and a client, or None for all clients
        self.shutting_down = False
        self.num_failures = 0
        self.history = History(
            {name: int(path.partition("/")[2]) for name, path in engine.options.adapter_sources.items()}
        )

    def observe(self, event: events.Event) -> None:
        reach = self._journal.reach
        match event:
            case events.Generated():
                self._tokens[event.request_id] += event.num_tokens
                return
            case events.Stepped():
                self._recovering = False
                return
            case events.Admitted():
                if event.num_cached_tokens:
                    reach("a prefix was found in the cache")
                if event.num_restored_tokens:
                    reach("restored from the swap space")
            case events.Preempted():
                self._num_preemptions += 1
            case events.Ended():
                self._outcomes[event.request_id].append(event.outcome)
                if event.outcome == "shed":
                    reach("a request was shed")
                if event.outcome == "cancelled" and not (self._engine.is_ready or self._engine.is_paused):
                    reach("cancelled during a restart")
            case events.DeviceFailed():
                self._device_failed(event)
            case events.Blamed():
                reach("a poison request was blamed")
                self._blamed.add(event.request_id)
                if sum(self._failures_alone[name] for name in self._alike(event.request_id)) < 2:
                    self._journal.violate("blamed without failing alone twice", event.request_id)
            case events.SuspectLeft() if event.request_id not in self._blamed:
                reach("a suspect left before its verdict")
        self._journal.write(str(event) if self._journal.timeline is not None else "")

    def check_client(self, client: Client, received: Received) -> None:
        journal, ending = self._journal, received.ending
        self._check_answer(client, received)
        outcomes = self._outcomes[client.name]
        outcome = outcomes[0] if outcomes else None
        if len(outcomes) > 1 or outcome not in OUTCOMES.get(ending, (outcome,)):
            journal.violate(
                "a request did not end exactly once", f"{client.name} saw {ending}, with {outcomes}"
            )
        if not self._is_own_reason(client, received):
            journal.violate("a request ended for a reason not its own", f"{client.name}: {ending}")
        situations = {
            "timeout": "a deadline passed",
            "aborted": "a request was aborted",
            "overloaded": "the queue was full",
            "over_share": "a tenant was over its share of the queue",
            "cut off": "a write deadline passed",
            "stopped": "shut down with requests running",
            "refused": client.poison and "a poison request was refused",
            "generation_failed": client.name not in self._blamed and "a row failed alone",
            "finished": self._tokens[client.name] >= 200 and "an answer of 200 tokens or more",
        }
        if situation := situations.get(ending):
            journal.reach(str(situation))

    def check_metrics(self, text: bytes) -> None:
        values: Counter[str] = Counter()
        # Histograms' buckets are most of the text, and parsing them would take half of a small scenario's time.
        lines = (line for line in text.decode().splitlines() if "_bucket{" not in line)
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                values[sample.name + sample.labels.get("outcome", "")] += math.ceil(sample.value)
        expected = Counter(
            f"creche:requests_total{o}" for outcomes in self._outcomes.values() for o in outcomes
        )
        expected["vllm:generation_tokens_total"] = self._tokens.total()
        expected["creche:tenant_generation_tokens_total"] = self._tokens.total()
        expected["vllm:num_preemptions_total"] = self._num_preemptions
        gauges = ["num_requests_running", "num_requests_waiting", "num_requests_swapped", "kv_cache_usage_perc"]
        for name in [*expected, *(f"vllm:{gauge}" for gauge in gauges)]:
            if values[name] != expected[name]:
                self._journal.violate(
                    "metrics disagree with events", f"{name} is {values[name]}, not {expected[name]}"
                )

    def _check_answer(self, client: Client, received: Received) -> None:
        tunings = self.history.tunings_for(client, received) or {0}
        problems = {tuning: check_answer(client, received, tuning) for tuning in sorted(tunings)}
        if not (fitting := {tuning for tuning, problem in problems.items() if problem is None}):
            self._journal.violate("a stream is not its solo answer", f"{client.name}: {problems[max(tunings)]}")
        elif received.fingerprint and not self.history.agrees(received.fingerprint, fitting):
            self._journal.violate("one fingerprint stood for two models", client.name)
        if client.adapter and received.ending == "finished":
            first, last = (self.history.adapters_at(client.adapter, at) for at in (received.sent, received.at))
            if first.isdisjoint(last):
                self._journal.reach("a request finished on an adapter that had been replaced or unloaded")

    def _alike(self, name: str) -> list[str]:
        """The clients that send what this one does, itself included."""
        sent: dict[str, set[object]] = {
            c.name: {(one, c.cache_salt) for one in c.inputs}
            if c.route == EMBEDDINGS
            else {(c.prompt, c.cache_salt, c.sampling.max_tokens)}
            for c in self._scenario.clients
        }
        return [other for other in sent if not sent[other].isdisjoint(sent[name])]

    def record_abort(self, name: str | None) -> None:
        self.aborts.append((trio.current_time(), name))

    def _device_failed(self, event: events.DeviceFailed) -> None:
        if not self._faults.explains(event.kind, event.replica):
            self._journal.violate("a restart that no fault explains", event.detail)
        self.num_failures += 1
        if len(event.rows) == 1:
            self._failures_alone[event.rows[0][0]] += 1
        if self._recovering:
            self._journal.reach("the worker died during recovery")
        if event.kind != "crash":
            self._journal.reach("the watchdog fired" if event.kind == "timeout" else "a step ran out of memory")
        self._recovering = True

    def _is_own_reason(self, client: Client, received: Received) -> bool:
        """Whether the scenario gave this client a reason to end as it did."""
        scenario = self._scenario
        match received.ending:
            case "finished":
                return True
            case "hung up":
                return client.hang_up_after is not None or scenario.cancel is not None
            case "cut off":
                return client.stall > 0
            case "timeout":
                return client.timeout is not None and received.at >= received.sent + client.timeout * TICK_S
            case "aborted":
                return any(
                    received.sent <= at <= received.at and who in (None, client.name) for at, who in self.aborts
                )
            case "overloaded":
                return sum(c.sampling.n for c in scenario.clients) > self._engine.options.max_num_queued_reqs
            case "over_share":
                weights = {c.tenant.name: c.tenant.weight for c in scenario.clients}
                share = min(client.tenant.weight / sum(weights.values()), client.tenant.queue_share)
                num_sent = sum(c.sampling.n for c in scenario.clients if c.tenant == client.tenant)
                return num_sent > share * self._engine.options.max_num_queued_reqs
            case "stopped":
                return self.shutting_down
            case "generation_failed":
                return client.name in self._blamed or (client.poison is not None and client.poison[0] == "nan")
            case "refused" | "model_not_found" if client.adapter and None in self.history.adapters_at(
                client.adapter, received.sent
            ):
                return True
            case "refused":
                return not self._blamed.isdisjoint(self._alike(client.name))
        return False
