"""A scenario is a value, made from one seed: a configuration, clients and events. Times are in ticks."""

import random
from collections.abc import Collection
from typing import Any

import attrs

from creche.engine.device.protocol import Span
from creche.engine.grammars.structured import Structured
from creche.engine.memory.paging import Paging
from creche.engine.options import Options
from creche.engine.pooler import Pooler
from creche.engine.requests.sampling import Sampling
from creche.engine.requests.tenant import Tenant
from creche.fuzz.dialects import COMPLETIONS, ROUTES, WITH_CHOICES
from creche.fuzz.simulator.device import TICK_S
from creche.fuzz.simulator.faults import Effect
from creche.fuzz.simulator.model import ALPHABET

LETTERS = sorted(set(ALPHABET))
STEP_TIMEOUT_TICKS = 512
REASONING_TAGS = "k", ".z"  # short enough for the toy model to write by chance
STEERINGS: list[dict[str, Any]] = [
    {"structured": Structured(json_schema={"type": "object"})},
    {"structured": Structured(regex="[d-h]{3,9}(, [x-z]{2})*!")},
    {"structured": Structured(choice=["red", "reddish", "green"])},
    {"frequency_penalty": 1.5, "presence_penalty": 0.5},
    {"repetition_penalty": 1.5, "logit_bias": {ord("q"): 2.0}, "bad_words": ["qq"]},
]
POOLERS = (
    Pooler(task="embed", method="mean", width=4, bidirectional=True),
    Pooler(task="embed", method="last", width=4),
)
EMBEDDINGS = "/v1/embeddings"


@attrs.frozen
class Client:
    name: str
    at: int
    prompt: tuple[int, ...]
    sampling: Sampling
    priority: int = 0
    cache_salt: str | None = None
    timeout: int | None = None
    hang_up_after: int | None = None
    stall: int = 0  # how long it waits before it reads
    over_http: bool = False
    route: str = COMPLETIONS
    streams: bool = True
    overasks: bool = False  # its answer fills the context, so it may ask for more and be clamped
    poison: tuple[Effect, int] | None = None  # the effect, and the position that sets it off
    tenant: Tenant = attrs.Factory(Tenant)
    adapter: str | None = None

    @property
    def inputs(self) -> list[tuple[int, ...]]:
        """What it embeds, if its route is EMBEDDINGS: `sampling.n` prompts that share all but their ends."""
        return [self.prompt, *((*self.prompt[:-1], letter) for letter in LETTERS[: self.sampling.n - 1])]


@attrs.frozen
class Event:
    name: str
    at: int
    kind: str  # see `World._cause`
    argument: Any = None
    replica: int = 0


@attrs.frozen
class Scenario:
    seed: int
    options: dict[str, Any]
    hardware: dict[str, Any]
    clients: tuple[Client, ...]
    events: tuple[Event, ...]
    # Cancel this client, or with None the engine, after this turn of the event loop.
    cancel: tuple[str | None, int] | None = None

    @property
    def names(self) -> list[str]:
        return [client.name for client in self.clients] + [event.name for event in self.events]

    def only(self, names: Collection[str]) -> "Scenario":
        clients = tuple(client for client in self.clients if client.name in names)
        return attrs.evolve(self, clients=clients, events=tuple(e for e in self.events if e.name in names))


def generate(seed: int, *, small: bool = False) -> Scenario:
    """Each kind of trouble is switched on in only some seeds, so that none always drowns out the others."""
    rng = random.Random(seed)
    roomy = not small and rng.random() < 0.3  # room for long answers
    capacity = rng.choice([360, 500, 900] if roomy else [24, 32] if small else [32, 40, 64, 64, 128])
    options = _options(rng, capacity) | {"max_logprobs": (20, 0, 32)[seed % 3]}
    hardware = {
        "num_host_blocks": rng.choice([3, 8, 200]),
        "step_ticks": rng.choice([1, 2, 4]),
        "tokens_per_tick": rng.choice([1, 4, 16]),
        "start_ticks": rng.choice([0, 3, 40]),
    }
    num_clients = 4 if small else rng.choice([20, 60, 150, 250])
    duration = num_clients * rng.choice([1, 2, 4, 8])  # the ticks over which clients arrive
    pool_tokens = capacity // options["block_size"] * options["block_size"]
    clients = _clients(rng, count=num_clients, duration=duration, capacity=pool_tokens, options=options)
    events = _events(rng, duration, clients, most=2 if small else 8)
    clients = tuple(_in_its_own_way(rng, client) for client in clients)
    scenario = Scenario(seed=seed, options=options, hardware=hardware, clients=clients, events=events)
    scenario = _with_tenants(rng, _on_replicas(rng, _with_other_faults(rng, scenario)))
    scenario = _pooling(rng, scenario) if seed % 7 == 6 else scenario
    scenario = _fine_tuned(rng, scenario) if seed % 4 == 3 else scenario
    return _with_spans(rng, scenario, pool_tokens) if seed % 11 >= 7 else scenario


def _with_spans(rng: random.Random, scenario: Scenario, max_length: int) -> Scenario:
    """Give the model windowed or recurrent layers, and often the least pool that its longest request fits."""
    narrow, wide, options = rng.choice([1, 2, 3, 5, 8]), rng.choice([9, 16, 21]), scenario.options
    choices: list[tuple[Span, ...]] = [
        *((wide,), ("all", narrow), ("all", wide, wide), ("all", "all", narrow)),
        *(("all", "state"), ("all", "state", "state"), ("state", wide)),
    ]
    spans = rng.choice(choices)
    options = {"max_model_len": max_length} | options
    if rng.random() < 0.6 and not scenario.hardware.get("pooler"):
        paging = Paging.of(Options(**options), spans)
        options["num_gpu_blocks_override"] = -(-paging.most_blocks(max_length) // len(spans))

    def lengthened(client: Client) -> Client:
        """A prompt of several steps has to get more blocks for its windows as it goes."""
        room = options["max_model_len"] - len(client.prompt) - (client.sampling.max_tokens or 0)
        if client.poison or room <= 0 or rng.random() > 0.15:
            return client
        return attrs.evolve(
            client, prompt=(*rng.choices(LETTERS, k=rng.randrange(min(room, 100))), *client.prompt)
        )

    clients, hardware = tuple(map(lengthened, scenario.clients)), scenario.hardware | {"spans": spans}
    return attrs.evolve(scenario, options=options, hardware=hardware, clients=clients)


def _fine_tuned(rng: random.Random, scenario: Scenario) -> Scenario:
    """Give clients adapters. Load, replace and unload those, and update the weights, now and then badly."""
    names, last = "wxyz", max(client.at for client in scenario.clients if "." not in client.name) + 1
    events = list(scenario.events)
    for kind in rng.choices(
        ["load adapter", "load adapter", "unload adapter", "update weights"], k=rng.randrange(8)
    ):
        argument = rng.choice(names), rng.choice([1, 2, 5, 6, 7, 999])  # the last cannot be loaded
        events.append(Event(f"e{len(events)}", rng.randrange(last), kind, argument))
    # The repeats of a poison request have its adapter too.
    chosen = {client.name: rng.choice([None, None, *names]) for client in scenario.clients}
    modules = tuple(f"{name}=adapter/{number}" for number, name in enumerate(names[: rng.choice([3, 4])], 1))
    return attrs.evolve(
        scenario,
        options=scenario.options
        | {"enable_lora": True, "max_loras": rng.choice([1, 2, 4]), "lora_modules": modules},
        clients=tuple(attrs.evolve(c, adapter=chosen[c.name.partition(".")[0]]) for c in scenario.clients),
        events=tuple(events),
    )


def _pooling(rng: random.Random, scenario: Scenario) -> Scenario:
    """The same clients and faults, on a model that embeds."""
    pooler = rng.choice(POOLERS)
    options = scenario.options | {"max_model_len": max(len(client.prompt) for client in scenario.clients)}
    return attrs.evolve(
        scenario,
        options=options,
        hardware=scenario.hardware | {"pooler": pooler},
        clients=tuple(attrs.evolve(client, route=EMBEDDINGS) for client in scenario.clients),
    )


def _with_other_faults(rng: random.Random, scenario: Scenario) -> Scenario:
    """Ruin the KV in some crashes, cut off some copies, and let some watchdogs go by the cost model."""

    def worsened(client: Client) -> Client:
        is_crash = client.poison is not None and client.poison[0] == "crash"
        return (
            attrs.evolve(client, poison=("segfault", client.poison[1]))
            if client.poison and is_crash
            else client
        )

    events = tuple(
        attrs.evolve(e, kind="corrupt") if e.kind == "kill" and rng.random() < 0.3 else e
        for e in scenario.events
    )
    if scenario.options["preemption_mode"] == "swap" and rng.random() < 0.5:
        events += tuple(
            Event(f"e{len(events) + n}", rng.choice(scenario.clients).at, "failed copy") for n in range(3)
        )
    return attrs.evolve(
        scenario,
        options=scenario.options | ({"step_timeout": 8} if rng.random() < 0.2 else {}),
        hardware=scenario.hardware | {"keeps_kv": rng.random() < 0.8},
        clients=tuple(map(worsened, scenario.clients)) if rng.random() < 0.5 else scenario.clients,
        events=events,
    )


def _on_replicas(rng: random.Random, scenario: Scenario) -> Scenario:
    size = rng.choice([1, 1, 1, 2, 3])
    if size == 1:
        return scenario
    last = max(client.at for client in scenario.clients if "." not in client.name) + 1
    events = [attrs.evolve(event, replica=rng.randrange(size)) for event in scenario.events]
    for kind in rng.choices(["kill", "drain", "slow return"], k=rng.randrange(3)):
        events.append(Event(f"e{len(events)}", rng.randrange(last), kind, replica=rng.randrange(size)))
        if kind == "drain" and rng.random() < 0.7:
            events.append(
                attrs.evolve(
                    events[-1], name=f"e{len(events)}", at=events[-1].at + rng.randrange(80), kind="restore"
                )
            )
    options = scenario.options | {"data_parallel_size": size}
    if any(event.kind == "slow return" for event in events):
        options["step_timeout"] = 8  # a new worker may be late by this much
    return attrs.evolve(scenario, options=options, events=tuple(events))


def _with_tenants(rng: random.Random, scenario: Scenario) -> Scenario:
    if rng.random() < 0.65:
        return scenario
    tenants = [Tenant(), Tenant("a", weight=rng.choice([1, 4])), Tenant("b", queue_share=rng.choice([0.5, 1]))]
    # The server has no file of tenants, so those that its clients name have the default terms.
    nameable = [tenant for tenant in tenants if tenant == Tenant(tenant.name)]
    clients = [
        attrs.evolve(c, tenant=rng.choice(nameable if c.over_http else tenants)) for c in scenario.clients
    ]
    return attrs.evolve(scenario, clients=tuple(clients))


def _options(rng: random.Random, capacity: int) -> dict[str, Any]:
    block_size = rng.choice([1, 2, 2, 4, 8] if capacity < 100 else [4, 8, 16])
    return {
        "block_size": block_size,
        "num_gpu_blocks_override": capacity // block_size,
        "max_num_seqs": rng.choice([1, 2, 4, 8, 16, 32, 32, 64]),
        "max_num_batched_tokens": rng.choice([3, 16, 32, 64, 256, 256]),
        "max_num_queued_reqs": rng.choice([40] + [4096] * 7),
        "num_scheduler_steps": rng.choice([1, 2, 2, 3, 8]),
        "enable_prefix_caching": rng.random() < 0.75,
        "enable_chunked_prefill": rng.random() < 0.75,
        "preemption_mode": rng.choice(["recompute", "swap"]),
        "scheduling_policy": rng.choice(["priority"] * 4 + ["fcfs"]),
        "priority_aging": rng.choice([8, 64, 30_000]) * TICK_S,
        "priority_share": rng.choice([0.0, 0.5, 0.85]),
        "step_timeout": STEP_TIMEOUT_TICKS * TICK_S,
        "max_restarts": 100,
    }


def _clients(
    rng: random.Random, count: int, duration: int, capacity: int, options: dict[str, Any]
) -> tuple[Client, ...]:
    def rate(*choices: float) -> float:
        return rng.choice([0.0, *choices])

    hang_ups, deadlines, poisons, http = rate(0.1, 0.4), rate(0.05, 0.2), rate(0, 0, 0.02), rate(0, 0.1, 0.3)
    steered = rate(0.05, 0.4)
    urgent = rate(0.1, 0.4) if options["scheduling_policy"] == "priority" else 0.0
    prefixes = [rng.choices(LETTERS, k=rng.randrange(min(capacity // 3, 40))) for _ in range(3)]
    bursts = [rng.randrange(duration) for _ in range(3)]
    clients: list[Client] = []
    for number in range(count):
        prompt = (*rng.choice([[], *prefixes]), *rng.choices(LETTERS, k=rng.randint(1, 6)))
        long = capacity > 320 and rng.random() < 0.015
        max_tokens = rng.randint(200, 300) if long else rng.choice([0, 1, 2, 2, 3, 4, 6, 8, 12, 16, 24])
        poison = None
        if rng.random() < poisons:
            prompt += (0, number)  # no other prompt or answer holds token 0
            effect: Effect = rng.choice(["crash", "hang", "out of memory", "nan"])
            poison = effect, len(prompt) - 1 + rng.randrange(3)
        in_burst = rng.random() < 0.3
        client = Client(
            name=f"c{number}",
            at=rng.choice(bursts) if in_burst else rng.randrange(duration),
            prompt=prompt,
            sampling=Sampling(
                max_tokens=min(max_tokens, capacity - len(prompt)),
                temperature=rng.choice([0, 1]),
                seed=rng.randrange(4),
                n=rng.choice([2, 3]) if rng.random() < 0.06 and not long else 1,
                stop=[chr(rng.choice(b"abc "))] if rng.random() < 0.1 and not long else [],
                ignore_eos=long or rng.random() < 0.5,
                prompt_logprobs=options["max_logprobs"] if rng.random() < 0.05 else None,
                **(rng.choice(STEERINGS) if rng.random() < steered and not long else {}),
            ),
            priority=rng.choice([-100, -2, -1, 1]) if rng.random() < urgent * (2 if in_burst else 1) else 0,
            cache_salt="salt" if rng.random() < 0.05 else None,
            timeout=rng.randint(1, 100) if rng.random() < deadlines else None,
            hang_up_after=rng.randrange(rng.choice([4, 20, 200])) if rng.random() < hang_ups else None,
            stall=rng.choice([20, 4000, 40_000]) if rng.random() < (0.4 if long else 0.02) else 0,
            over_http=rng.random() < http,
            streams=rng.random() < 0.6,
            poison=poison,
            overasks=max_tokens > capacity - len(prompt) > 0,
        )
        clients.append(client)
        for again in range(1, rng.choice([1, 2, 6]) if poison else 1):
            # A poison request is sent again, once under another salt, to which its verdict must not apply.
            salt = "other" if again == 4 else client.cache_salt
            clients.append(
                attrs.evolve(client, name=f"c{number}.{again}", at=client.at + 3000 * again, cache_salt=salt)
            )
    return tuple(clients)


def _in_its_own_way(rng: random.Random, client: Client) -> Client:
    """Choose an API for a client of the server's, and give some of the others a budget for reasoning."""
    sampling = client.sampling
    if client.over_http:
        return attrs.evolve(client, route=rng.choice(ROUTES if sampling.n == 1 else WITH_CHOICES))
    if sampling.structured or client.poison or rng.random() > 0.05:
        return client
    sampling = attrs.evolve(
        sampling, reasoning=True, reasoning_tags=REASONING_TAGS, thinking_token_budget=rng.randrange(6)
    )
    ending = REASONING_TAGS[0].encode() if rng.random() < 0.6 else client.prompt[-1:]
    return attrs.evolve(client, sampling=sampling, prompt=(*client.prompt[:-1], *ending))


def _events(rng: random.Random, duration: int, clients: tuple[Client, ...], most: int) -> tuple[Event, ...]:
    device = ["kill", "freeze", "step error", "out of memory", "slow step", "double kill", "failed start"]
    operator = ["abort", "abort", "abort", "purge", "reset cache", "pause"]
    kinds = [kind for kind in device + operator if rng.random() < 0.4]
    plain: list[tuple[int, str, Any]] = []
    for kind in rng.choices(kinds, k=rng.randint(0, most)) if kinds else ():
        at = rng.randrange(duration + 20)
        if kind == "double kill":
            plain += [(at, "kill", None), (at + rng.choice([1, 4, 6, 42, 45]), "kill", None)]
        elif kind == "pause":
            plain += [
                (at, kind, rng.choice(["abort", "wait", "keep"])),
                (at + rng.randrange(60), "resume", None),
            ]
        else:
            arguments = {"abort": rng.choice(clients).name, "slow step": rng.choice([10, 100, 600])}
            plain.append((at, kind, arguments.get(kind)))
    if rng.random() < 0.05:
        plain.append((0, "memory limit", rng.choice([5, 12])))
    if rng.random() < 0.06:
        plain.append((rng.randrange(duration // 2, duration + 20), "shutdown", None))
    return tuple(Event(f"e{number}", *event) for number, event in enumerate(plain))
