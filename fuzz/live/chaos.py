"""Live chaos: rude traffic against a real server, which must not disturb anybody else.

*Rude* clients hang up, stall, or send bad requests and hogs. A *polite* request is valid and waits for its
reply. A *witness* is a seeded request that is first sent alone, and must get the same answer amid the traffic.
"""

import random
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any

import attrs
import httpx
import trio

from creche.engine.errors import StartupError
from creche.fuzz.bare_request import BareRequest
from creche.fuzz.dialects import CHAT, COMPLETIONS, ROUTES, WITH_CHOICES, ask, parts_of
from creche.fuzz.live.adapters import NAMES, Adapters, Version
from creche.fuzz.live.bystander import MAX_DELAY_S, Bystander, Cost, find_hogs
from creche.fuzz.live.everything import Extras
from creche.fuzz.live.hogs import Hog
from creche.fuzz.live.spawn import Spawned
from creche.fuzz.live.target import Target
from creche.fuzz.live.vitals import Vitals

GRACE_S = 60.0  # for polite requests to finish after the traffic stops, and again for the gauges to fall
NUM_WITNESSES = 4  # for completions, and there is one more for each other API
KILL_INTERVAL_S = 3.5
VITALS_INTERVAL_S = 3.0
ADAPTER_INTERVAL_S = 1.0
# The server's own counts of what the traffic drove it to.
REACHED = {
    "num_preemptions": "preemptions",
    "spec_decode_num_accepted_tokens": "drafted tokens accepted",
    "creche:tenant_refusals": "refusals of a tenant over its share",
}
WORDS = "the river king small garden found of under a winter and bright machine".split()  # noqa: SIM905
PREAMBLE = (
    "Here is a story that was told in the village for many years, by people who had heard it as children. " * 2
)
SMALL_HOGS = 1 / 200  # the `scale` of the hogs that are mixed into the traffic
BAD_BODIES: tuple[dict[str, Any] | bytes, ...] = (
    b'{"prompt": "cut off',
    b"\xff\xfe",
    {"prompt": []},
    {"prompt": [-1]},
    {"prompt": [2**31 - 1]},
    {"prompt": "a", "temperature": -1},
    {"prompt": "a", "max_tokens": 10**9, "stream": True},
    {"prompt": "a", "model": "no such model"},
)


@attrs.define
class Check:
    name: str
    num_tries: int = 0
    num_failures: int = 0
    first_failure: str = ""

    def record(self, failure: str | None) -> None:
        self.num_tries += 1
        if failure is not None:
            self.num_failures += 1
            self.first_failure = self.first_failure or failure[:300]


@attrs.frozen
class Witness:
    route: str
    body: dict[str, Any]
    alone: dict[Version, object]  # its answer under each adapter, and under None the model's own


class Chaos:
    def __init__(
        self,
        target: Target,
        spawned: Spawned | None,
        seed: int,
        kill_interval_s: float = KILL_INTERVAL_S,
        extras: Extras | None = None,
    ) -> None:
        self._kill_interval_s = kill_interval_s
        self._target = target
        self._spawned = spawned
        self._rng = random.Random(seed)
        self._extras = extras or Extras()
        self._adapters = Adapters(target, self._extras.adapter_paths)
        self._witnesses: list[Witness] = []
        self.reached: dict[str, float] = {}
        self.routes: list[str] = []  # the APIs that the server has
        self._small_hogs: list[Hog] = []
        self._stop_at = 0.0
        self.num_hang_ups = self.num_kills = self.num_freezes = 0
        self.vitals = Vitals()
        self.witnesses = Check("witnesses get their solo answers")
        self.polite = Check("polite requests finish")
        self.bad = Check("bad requests get a 4xx")
        self.health = Check("/health stays 200")
        self.gauges = Check("the gauges return to zero")
        self.checks = [self.witnesses, self.polite, self.bad, self.health, self.gauges]
        self.adapted = Check("witnesses on adapters get the answer of one that had that name")
        self.changes = Check("adapters are loaded, replaced and unloaded")
        if self._adapters.paths:
            self.checks += [self.adapted, self.changes]

    async def send_hogs(self, report: Callable[[Cost], object]) -> None:
        """One kind at a time, to a server that is otherwise quiet."""
        answered = Check("hogs are served or refused, and bystanders served")
        prompt = Check(f"no hog costs a bystander {MAX_DELAY_S:g} s")
        lean = Check("no hog grows the server by more than its budget")
        bystander = Bystander(self._target)
        await bystander.time_alone()
        for hog in await find_hogs(self._target):
            report(cost := await bystander.cost_of(hog))
            answered.record(str(cost) if cost.failure or cost.endings.keys() & {"500", "no reply"} else None)
            prompt.record(str(cost) if cost.is_slow else None)
            lean.record(str(cost) if cost.growth_bytes > cost.budget_bytes else None)
        self.checks += [answered, prompt, lean]

    async def run(self, time_s: float, num_clients: int) -> None:
        await self._meet_witnesses()
        await self._meet_adapters()
        self._small_hogs = [hog for hog in await find_hogs(self._target, SMALL_HOGS) if not hog.unfinished]
        self._stop_at = trio.current_time() + time_s
        rude = [self._hang_up] * 4 + [
            self._ordinary,
            self._ordinary,
            self._stall,
            self._bad_request,
            self._small_hog,
        ]
        with trio.move_on_at(self._stop_at + GRACE_S) as grace:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._repeat, [self._witness])
                nursery.start_soon(self._repeat, [self._probe_health])
                for _ in range(num_clients):
                    nursery.start_soon(self._repeat, rude)
                if self._adapters.paths:
                    nursery.start_soon(self._repeat, [self._adapted_witness])
                    nursery.start_soon(self._repeat, [self._change_adapter])
                if self._spawned is not None:
                    nursery.start_soon(self._repeat, [self._hurt_worker])
                    nursery.start_soon(self._repeat, [self._take_vitals])
        if grace.cancelled_caught:
            self.polite.record(f"some were still running {GRACE_S:g} s after the traffic stopped")
        await self._check_gauges()
        with trio.move_on_after(GRACE_S) as last:
            await self._witness()
        if last.cancelled_caught:
            self.witnesses.record("the last one, sent to a quiet server, got no answer")
        with suppress(httpx.HTTPError, ValueError):
            counts = await self._target.gauges(list(REACHED))
            self.reached = {REACHED[name.removeprefix("vllm:")]: count for name, count in counts.items()}
        if self._spawned is not None:
            await self._check_exit(self._spawned)

    async def _repeat(self, acts: Sequence[Callable[[], Awaitable[None]]]) -> None:
        while trio.current_time() < self._stop_at:
            await self._rng.choice(acts)()
            await trio.sleep(0.05)

    async def _send(self, route: str, body: dict[str, Any] | bytes, **how: Any) -> BareRequest:
        exchange = BareRequest()
        try:
            await self._target.post(exchange, route, body, caller=self._rng.choice(self._extras.callers), **how)
        except OSError as error:
            exchange.payloads.append({"error": f"cannot connect: {error}"})
        return exchange

    def _request(self, max_words: int, max_tokens: int) -> tuple[str, dict[str, Any]]:
        rng = self._rng
        text = rng.choice(["", PREAMBLE]) + " ".join(rng.choices(WORDS, k=rng.randint(1, max_words)))
        route = rng.choice([COMPLETIONS, *self.routes])
        body = ask(route, text, max_tokens) | {"stream": rng.random() < 0.6}
        if self._adapters.paths and rng.random() < 0.5:
            body["model"] = rng.choice(NAMES)
        if route in WITH_CHOICES:
            body["n"] = rng.choice([1, 1, 1, 2])
        if self._spawned is not None and rng.random() < 0.1:  # more patterns than any cache can hold
            pattern = f"({'|'.join(rng.sample(WORDS, 4))})( [a-z]{{1,{rng.randint(1, 99)}}})+"
            body["structured_outputs"] = {"regex": pattern}
        elif route == CHAT and rng.random() < 0.6:
            body["response_format"] = {"type": "json_object"}
        return route, body

    async def _meet_witnesses(self) -> None:
        for number, route in enumerate([COMPLETIONS] * (NUM_WITNESSES - 1) + [*ROUTES]):
            prompt = PREAMBLE * (number % 2) + " ".join(self._rng.choices(WORDS, k=12))
            body = ask(route, prompt, max_tokens=24) | {"seed": number, "ignore_eos": True}
            if route == COMPLETIONS:
                body["logprobs"] = 1
            elif self._spawned is None:  # another server may take no seed here
                body["temperature"] = 0
            if self._spawned is not None and number == 0:
                body["structured_outputs"] = {"regex": "( [a-z]+){40}"}
            exchange = BareRequest()
            with trio.move_on_after(GRACE_S):
                exchange = await self._send(route, body)
            if route != COMPLETIONS and (exchange.status == 404 or "chat template" in str(exchange.error)):
                continue
            if failure := _failure(exchange):
                raise StartupError(f"the server cannot answer a plain request to {route}: {failure}")
            self._witnesses.append(Witness(route, body, {None: _answer(exchange)}))
        self.routes = [*dict.fromkeys(witness.route for witness in self._witnesses)]

    async def _meet_adapters(self) -> None:
        for name, path in zip(cycle(NAMES), self._adapters.paths):
            if failure := await self._adapters.put(name, path):
                raise StartupError(f"the server cannot load an adapter: {failure}")
            for witness in self._witnesses:
                exchange = await self._send(witness.route, witness.body | {"model": name})
                if failure := _failure(exchange):
                    raise StartupError(f"the server cannot answer with an adapter: {failure}")
                witness.alone[path] = _answer(exchange)
        answers = [*self._witnesses[0].alone.values()]
        if any(answers.count(answer) > 1 for answer in answers):
            self.adapted.record("even alone, an adapter gets the model's own answer, or another adapter's")

    async def _witness(self) -> None:
        witness = self._rng.choice(self._witnesses)
        exchange = await self._send(witness.route, witness.body | {"stream": self._rng.random() < 0.5})
        if not _is_full(exchange):
            self.witnesses.record(_failure(exchange) or _difference(exchange, [witness.alone[None]]))

    async def _adapted_witness(self) -> None:
        witness, name = self._rng.choice(self._witnesses), self._rng.choice(NAMES)
        versions = self._adapters.watch(name)
        exchange = await self._send(
            witness.route, witness.body | {"model": name, "stream": self._rng.random() < 0.5}
        )
        if not (_is_full(exchange) or (_lacks_adapter(exchange) and None in versions())):
            answers = [witness.alone[path] for path in versions() if path is not None]
            self.adapted.record(_failure(exchange) or _difference(exchange, answers))

    async def _change_adapter(self) -> None:
        self.changes.record(await self._adapters.change_one(self._rng))
        await trio.sleep_until(
            min(trio.current_time() + ADAPTER_INTERVAL_S * self._rng.random() * 2, self._stop_at)
        )

    async def _ordinary(self, stall_s: float = 0) -> None:
        route, body = self._request(40, max_tokens=self._rng.randint(1, 32))
        if self._spawned is not None and self._rng.random() < 0.2:  # another server may refuse priorities
            body["priority"] = self._rng.choice([-100, -1, -1, 1])
        exchange = await self._send(route, body, stall_s=stall_s)
        if not (_is_full(exchange) or ("model" in body and _lacks_adapter(exchange))):
            self.polite.record(_failure(exchange))

    async def _stall(self) -> None:
        await self._ordinary(stall_s=self._rng.uniform(0.5, 3))

    async def _hang_up(self) -> None:
        route, body = self._request(self._rng.choice([10, 200]), max_tokens=100)
        with trio.move_on_after(self._rng.choice([0.002, 0.05, 0.5, 2]) * self._rng.random()) as patience:
            await self._send(route, body | {"ignore_eos": True}, reset=self._rng.random() < 0.5)
        self.num_hang_ups += patience.cancelled_caught

    async def _bad_request(self) -> None:
        body = self._rng.choice(BAD_BODIES)
        exchange = await self._send(self._rng.choice([COMPLETIONS, *self.routes]), body)
        if not _is_full(exchange):
            self.bad.record(None if 400 <= (exchange.status or 0) < 500 else f"{body!r} got {exchange.status}")

    async def _small_hog(self) -> None:
        hog = self._rng.choice(self._small_hogs)
        with trio.move_on_after(2 * self._rng.random()):
            if (exchange := await self._send(hog.route, hog.body)).status == 500:
                self.bad.record(f"the hog '{hog.name}' got 500: {exchange.error}")

    async def _probe_health(self) -> None:
        try:
            status = (await self._target.http.get("/health", timeout=10)).status_code
        except httpx.HTTPError as error:
            self.health.record(repr(error))
        else:
            if status != 404:
                self.health.record(None if status == 200 else f"it was {status}")
        await trio.sleep(0.5)

    async def _hurt_worker(self) -> None:
        assert self._spawned is not None
        wait_s = self._kill_interval_s * self._rng.uniform(0.6, 1.4)
        await trio.sleep_until(min(trio.current_time() + wait_s, self._stop_at))
        try:
            status = await self._target.status()
        except httpx.HTTPError:
            return  # the other checks will have plenty to say
        freeze = self.num_kills > 2 * self.num_freezes
        worker = self._rng.choice(status["workers"])
        is_serving = status["replicas"][worker["replica"]]["state"] == "serving"
        # A replica that loses its loader loses its KV and is away for seconds, so its streams must move.
        with_loader = not freeze and len(status["replicas"]) > 1 and self.num_kills % 2 == 1
        signum = signal.SIGSTOP if freeze else signal.SIGKILL
        if is_serving and self._spawned.signal_worker(worker["pid"], signum, with_loader=with_loader):
            self.num_freezes += freeze
            self.num_kills += not freeze
            await trio.sleep(3 * freeze)

    async def _take_vitals(self) -> None:
        assert self._spawned is not None
        with suppress(httpx.HTTPError):
            status = await self._target.status()
            if any(replica["state"] != "serving" for replica in status["replicas"]):
                await trio.sleep(0.5)  # a reading without its processes would make later ones look like growth
                return
            for num_tasks in (await self._target.gauges(["creche:tasks"])).values():
                await trio.to_thread.run_sync(self.vitals.sample, self._spawned.process.pid, num_tasks)
        await trio.sleep_until(min(trio.current_time() + VITALS_INTERVAL_S, self._stop_at))

    async def _check_gauges(self) -> None:
        gauges: dict[str, float] = {}
        try:
            with trio.move_on_after(GRACE_S):
                while any((gauges := await self._target.gauges()).values()):  # noqa: ASYNC110
                    await trio.sleep(0.2)
        except (httpx.HTTPError, ValueError) as error:
            self.gauges.record(f"cannot read /metrics: {error!r}")
        if gauges:
            self.gauges.record(str(gauges) if any(gauges.values()) else None)

    async def _check_exit(self, spawned: Spawned) -> None:
        stops, quiet = (
            Check("it stops cleanly and leaves no process"),
            Check("its log shows no fault but those that it was dealt"),
        )
        stops.record(await spawned.stop())
        counts = f"{spawned.num_tracebacks} tracebacks, and {spawned.num_restarts} workers lost"
        unexplained = spawned.num_tracebacks or spawned.num_restarts > self.num_kills + self.num_freezes
        quiet.record(f"it has {counts}" if unexplained else None)
        flat, growing = Check("what it holds is flat, in a run of several minutes"), self.vitals.growing()
        if self.vitals.trends():
            flat.record(f"{' and '.join(growing)} grew" if growing else None)
        self.checks += [stops, quiet, flat]


def _is_full(exchange: BareRequest) -> bool:
    """Whether the server refused or shed the request for lack of room, which does not count as a failure."""
    error = str(exchange.error)
    return exchange.status == 429 or "over_share" in error or (exchange.status == 503 and "overloaded" in error)


def _lacks_adapter(exchange: BareRequest) -> bool:
    return exchange.status == 404 and "model_not_found" in str(exchange.error)


def _difference(exchange: BareRequest, solos: Sequence[object]) -> str | None:
    answer = _answer(exchange)
    return None if answer in solos else f"got {answer}, but alone {' or '.join(map(str, solos)) or 'a 404'}"


def _failure(exchange: BareRequest) -> str | None:
    if exchange.error or exchange.status != 200:
        return f"status {exchange.status}: {exchange.error}"
    finished = exchange.complete and any(part.finish_reason for part in parts_of(exchange.payloads))
    return None if finished else "the reply was cut off"


def _answer(exchange: BareRequest) -> object:
    logprobs = [
        x for choice in exchange.choices for x in (choice.get("logprobs") or {}).get("token_logprobs", ())
    ]
    return "".join(part.text for part in parts_of(exchange.payloads)), logprobs
