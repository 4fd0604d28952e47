"""The engine, as its callers see it."""

import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from functools import partial
from itertools import count
from typing import Literal, Unpack

import trio

from creche.engine import vectors
from creche.engine.chats import turns
from creche.engine.chats.results import ChatResult
from creche.engine.chats.stream import ChatStream
from creche.engine.chats.turns import ChatKeywords, Chats
from creche.engine.door.door import Door
from creche.engine.door.intake import CheckGrammar, Intake
from creche.engine.door.offload import Offload
from creche.engine.errors import (
    CrecheError,
    DeadlineError,
    EngineStoppedError,
    GenerationError,
    InvalidRequestError,
)
from creche.engine.events import Event, Observer
from creche.engine.memory.pool import BlockCounts
from creche.engine.options import Options
from creche.engine.pooler import Pooler
from creche.engine.reporting.observers import KINDS, Observers
from creche.engine.reporting.status import Status, add_up, describe_replica, describe_requests, describe_workers
from creche.engine.requests.holdings import holdings_of, max_unread_tokens
from creche.engine.requests.life import Life
from creche.engine.requests.outbox import Outbox
from creche.engine.requests.pooling import Pooled, Pooling, Vectors
from creche.engine.requests.register import Register
from creche.engine.requests.request import Choice, Request, TermKeywords, Terms
from creche.engine.requests.results import Result
from creche.engine.requests.sampling import Sampling, one_for_each
from creche.engine.requests.stream import Stream
from creche.engine.requests.tenant import Tenant
from creche.engine.requests.window import Window
from creche.engine.scheduling.replicas import Replica, Replicas
from creche.engine.text.prompts import OnePrompt, Pair, Prompt, split_prompts
from creche.engine.text.reasoning import THINK_TAGS
from creche.nursery import Brood, Gate, Supervisor, Turnstile

TakeIn = Callable[[], Awaitable[tuple[Choice, ...]]]


class Engine:
    """Made by `open_engine`, and usable from any task until that block is left."""

    def __init__(
        self,
        *,
        model: str,
        options: Options,
        door: Door,
        offload: Offload,
        check_grammar: CheckGrammar,
        supervisor: Supervisor,
        replicas: Replicas,
        requests: Brood,
        observers: Observers,
    ) -> None:
        self.model = model
        self.options = options
        self._door = door
        self._intake = Intake(door, offload, check_grammar)
        self._supervisor = supervisor
        self._replicas = replicas
        self._loops = [replica.loop for replica in replicas.all]
        self._requests = requests
        self._observers = observers
        self._register = Register(options.max_num_queued_reqs, options.num_slots_in_all)
        self._gate = Gate()  # shut while paused
        self._readers = Turnstile()
        self._pausing: dict[trio.CancelScope, None] = {}  # the calls to `pause` that are still waiting
        self._seeds = random.Random(options.seed)
        self._cache_groups = count(1)

    @property
    def max_model_len(self) -> int:
        return self._door.max_model_len

    @property
    def pooler(self) -> Pooler | None:
        """What the model makes of a prompt, or None if it generates."""
        return self._door.pooler

    @property
    def chat_template(self) -> str:
        """The template's source, or an empty string if the model has none."""
        return self._door.tokenizer.chat_template

    @property
    def reasoning_tags(self) -> tuple[str, str]:
        """The text that opens a model's reasoning and the text that closes it, unless `Sampling` has others."""
        return THINK_TAGS

    @property
    def template_shows_tools(self) -> bool:
        """If not, the engine describes a chat's tools itself, and asks for calls in `Chat.call_spelling`."""
        return self._door.template.shows_tools

    @property
    def is_paused(self) -> bool:
        return not self._gate.is_open

    @property
    def is_ready(self) -> bool:
        """False while paused, while no replica has a worker, and once the engine has stopped."""
        is_served = any(replica.state == "serving" for replica in self._replicas.all)
        return is_served and self._requests.is_open and not self.is_paused

    async def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        priority: int = 0,
        timeout: float | None = None,
        request_id: str | None = None,
        cache_salt: str | None = None,
        tenant: str | Tenant | None = None,
    ) -> Result:
        """The whole answer. The arguments are those of `stream`."""
        async with self.stream(
            prompt,
            sampling,
            priority=priority,
            timeout=timeout,
            request_id=request_id,
            cache_salt=cache_salt,
            tenant=tenant,
        ) as stream:
            return await stream.result()

    @asynccontextmanager
    async def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        priority: int = 0,
        timeout: float | None = None,
        request_id: str | None = None,
        cache_salt: str | None = None,
        tenant: str | Tenant | None = None,
    ) -> AsyncIterator[Stream]:
        """Start a request. Leaving the block by any route ends it and frees what it holds.

        `prompt` is text, token ids or chat messages, or a list of those. `sampling` may then be a list too.
        A lower `priority` goes first.
        `timeout` is in seconds and covers queueing. `request_id` is a label, and need not be unique.
        Only requests with the same `cache_salt` share cached prefixes.
        Each `tenant`, a name or a `Tenant`, gets a fair share of the device and of the queue.

        A request that is invalid, or finds the queue full, raises on entry.
        """
        terms = Terms(
            request_id=request_id, priority=priority, timeout=timeout, cache_salt=cache_salt, tenant=tenant
        )
        if self.pooler is not None:
            raise InvalidRequestError(
                f"this model does not generate: it is served to {self.pooler.task}", "model"
            )
        prompts = split_prompts(prompt)
        samplings = one_for_each(sampling, len(prompts))
        self._register.check_n(max(own.n for own in samplings), terms.tenant)
        take_in = partial(self._intake.to_generate, prompts, samplings, self._seeds.getrandbits(63), terms)
        async with self._living(take_in, sum(own.n for own in samplings), terms) as life:
            yield Stream(life, holdings_of(life.request, self.options.num_slots_in_all))

    async def chat(
        self,
        messages: Chats,
        sampling: Sampling | Sequence[Sampling] | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> ChatResult:
        """A chat's next turn, as content, reasoning and calls. The arguments are those of `stream_chat`."""
        async with self.stream_chat(messages, sampling, **keywords) as stream:
            return await stream.result()

    def stream_chat(
        self,
        messages: Chats,
        sampling: Sampling | Sequence[Sampling] | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> AbstractAsyncContextManager[ChatStream]:
        """Like `stream`, for a chat or a list of chats. Each delta has its content, reasoning and calls.

        It also takes OpenAI's `tools`, `tool_choice`, `parallel_tool_calls` and `reasoning_effort`.
        `tool_call_parser` and `reasoning_parser` override the formats that the chat template shows.
        """
        return turns.stream_chat(self, messages, sampling, **keywords)

    async def embed(
        self, texts: Prompt, pooling: Pooling | None = None, **terms: Unpack[TermKeywords]
    ) -> Vectors:
        """An array with an embedding for each text, or just the embedding of one bare text.

        The keywords are those of `stream`.
        """
        self.pooler_for("embed")
        return vectors.shaped_like(texts, await self.pool(texts, pooling, **terms))

    async def classify(
        self, texts: Prompt, pooling: Pooling | None = None, **terms: Unpack[TermKeywords]
    ) -> Vectors:
        """Like `embed`, with a number for each of `pooler.labels`."""
        self.pooler_for("classify")
        return vectors.shaped_like(texts, await self.pool(texts, pooling, **terms))

    async def score(
        self,
        query: str | Sequence[str],
        documents: str | Sequence[str],
        pooling: Pooling | None = None,
        **terms: Unpack[TermKeywords],
    ) -> Vectors:
        """How well each document answers the query, or its own query in a list of them."""
        self.pooler_for("score")
        return (await self.pool(Pair.each(query, documents), pooling, **terms)).vectors[:, 0]

    async def pool(
        self, prompts: Prompt | Sequence[Pair], pooling: Pooling | None = None, **terms: Unpack[TermKeywords]
    ) -> Pooled:
        """What the three methods above are made of. It also gives the usage."""

        async def run(prompts: Sequence[object], pooling: Pooling) -> Life:
            take_in = partial(self._intake.to_pool, prompts, pooling, parsed)
            async with self._living(take_in, len(prompts), parsed) as life:
                while await life.outbox.take():
                    pass
            return life

        parsed = Terms(**terms)
        return await vectors.pool(prompts, pooling or Pooling(), self.pooler, run)

    def pooler_for(self, use: vectors.Use) -> Pooler:
        """The `pooler`. Raises `InvalidRequestError` if the model cannot be used in this way."""
        return vectors.pooler_for(use, self.pooler)

    def abort(self, request_ids: str | Iterable[str] | None = None) -> int:
        """End the requests with these ids, or all of them, with `AbortedError`. Returns how many there were."""
        if isinstance(request_ids, str):
            request_ids = [request_ids]
        return self._register.abort(None if request_ids is None else frozenset(request_ids))

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Running requests keep their blocks, and share none of them again."""
        for loop in self._loops:
            loop.planner.roster.reset_prefix_cache()

    async def pause(self, mode: Literal["abort", "wait", "keep"] = "abort") -> None:
        """Hold new requests until `resume`. Those already here are aborted, waited for, or kept where they are.

        Returns when the device is idle, or when a later `pause` or `resume` takes over. Timeouts still run.
        """
        if mode not in ("abort", "wait", "keep"):
            raise InvalidRequestError("mode must be abort, wait or keep", "mode")
        self._set_pause(paused=True, frozen=mode == "keep")
        if mode == "abort":
            self.abort()
        with trio.CancelScope() as scope:
            self._pausing[scope] = None
            try:
                for life in [life for life in self._register.lives if life.begun and mode != "keep"]:
                    await life.over.wait()
                await trio.lowlevel.checkpoint()
                for loop in self._loops:
                    await loop.idle.wait()
            finally:
                del self._pausing[scope]

    def resume(self) -> None:
        self._set_pause(paused=False, frozen=False)

    async def drain_replica(self, replica: int) -> None:
        """Send a replica nothing more, and move its waiting requests to the others.

        Returns once its running requests have ended, or it has been resumed.
        """
        await self._replicas.drain(self._replica(replica))

    def resume_replica(self, replica: int) -> None:
        """Bring back a replica that was drained, or that has used up its restarts."""
        self._replicas.restore(self._replica(replica))

    async def tokenize(self, prompt: OnePrompt) -> list[int]:
        """The ids that the model would be given. They need not fit in the context."""
        with self._register.at_door(request_id="", num_choices=1, tenant=Tenant()):
            return await self._intake.tokenize(prompt)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        with self._register.at_door(request_id="", num_choices=1, tenant=Tenant()):
            return await self._intake.detokenize(token_ids)

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token stands for. They may be part of a character."""
        return self._door.tokenizer.token_bytes(token_id)

    def find_token(self, text: str) -> int | None:
        """The id of the one token that this text is, if it is one."""
        tokenizer = self._door.tokenizer
        token_ids = tokenizer.encode(text[: tokenizer.max_token_length + 1], add_special_tokens=False)
        return token_ids[0] if len(token_ids) == 1 else None

    def is_special_token(self, token_id: int) -> bool:
        """Whether `skip_special_tokens` leaves it out of an answer's text."""
        return self._door.tokenizer.is_special(token_id)

    def status(self) -> Status:
        replicas = tuple(map(describe_replica, self._replicas.all))
        return Status(
            model=self.model,
            backend=replicas[0].backend,
            ready=self.is_ready,
            paused=self.is_paused,
            workers=describe_workers(self._replicas.all),
            blocks=add_up(replica.blocks for replica in replicas),
            swap_blocks=add_up(replica.swap_blocks for replica in replicas),
            requests=describe_requests(self._register.lives, self._replicas.all, paused=self.is_paused),
            tree=self._supervisor.tree(),
            replicas=replicas,
        )

    def pool_map(self, max_parts: int = 512) -> tuple[BlockCounts, ...]:
        """The state of the blocks, in order, counted in runs of equal length for each replica's pool."""
        if max_parts < len(self._loops):
            raise InvalidRequestError(f"max_parts must be at least {len(self._loops)}", "max_parts")
        return tuple(
            part for loop in self._loops for part in loop.planner.pool.survey(max_parts // len(self._loops))
        )

    def observe(
        self, observer: Observer, only: Sequence[type[Event]] | None = None
    ) -> AbstractContextManager[None]:
        """Call `observer` with every event, or `only` those of some classes, while the block lasts.

        It must not block; its errors are logged.
        """
        return self._observers.adding(observer, KINDS if only is None else tuple(only))

    async def wait_for_failure(self) -> Exception:
        """Return only if the engine fails for good, with the cause. Its requests have been told by then."""
        return await self._supervisor.wait_for_failure()

    @asynccontextmanager
    async def _living(self, take_in: TakeIn, num_choices: int, terms: Terms) -> AsyncIterator[Life]:
        life = await self._start(take_in, num_choices, terms)
        try:
            yield life
        finally:
            life.cancel("cancelled", GenerationError("the stream was read after its block was left"))
            # Safe to shield: ending takes a few turns of the event loop, and never waits for the device.
            with trio.CancelScope(shield=True):
                await life.over.wait()

    async def _start(self, take_in: TakeIn, num_choices: int, terms: Terms) -> Life:
        arrival = trio.current_time()
        timeout = min(terms.timeout or math.inf, self.options.request_timeout or math.inf)
        if terms.priority and self.options.scheduling_policy == "fcfs":
            raise InvalidRequestError("priority must be 0 under --scheduling-policy fcfs", "priority")
        self._check_running()
        with (
            self._register.at_door(terms.request_id, num_choices, terms.tenant),
            trio.move_on_after(timeout) as at_door,
        ):
            try:
                choices = await take_in()
            except CrecheError:
                self._check_running()  # closing the engine cuts the door's work short, and is the true cause
                raise
        if at_door.cancelled_caught:
            raise DeadlineError(f"the request did not finish within its {timeout:g} s")

        # No checkpoint from here on, so no other request can take the room that `at_door` has just released.
        self._check_running()
        request = Request(
            id=terms.request_id,
            arrival=arrival,
            priority=terms.priority,
            tenant=terms.tenant,
            choices=choices,
            cache_group=self._cache_group(choices),
        )
        life = Life(
            request,
            deadline=arrival + timeout,
            window=Window(self.options, len(choices)),
            outbox=Outbox(max_unread_tokens(request), self._readers),
            replicas=self._replicas,
            tokenizer=self._door.tokenizer,
            emit=self._observers.emit,
        )
        self._register.add(life)
        self._requests.spawn(f"request {request.id}", partial(self._run, life))
        return life

    async def _run(self, life: Life) -> None:
        try:
            await life.run(self._gate)
        finally:
            self._register.remove(life)

    def _replica(self, number: int) -> Replica:
        if type(number) is not int or not 0 <= number < len(self._loops):
            raise InvalidRequestError(f"replica must be an integer from 0 to {len(self._loops) - 1}", "replica")
        return self._replicas.all[number]

    def _set_pause(self, *, paused: bool, frozen: bool) -> None:
        self._gate.set(is_open=not paused)
        for loop in self._loops:
            loop.freeze(frozen)
        for scope in self._pausing:
            scope.cancel()

    def _check_running(self) -> None:
        if not self._requests.is_open:
            cause = self._supervisor.failure
            raise EngineStoppedError(
                f"the engine has failed: {cause}" if cause else "the engine is closed"
            ) from cause

    def _cache_group(self, choices: Sequence[Choice]) -> int | None:
        """With the cache off, a request's choices still share their prompt, in a group of their own."""
        if choices[0].recipe.is_whole:
            return None
        if self.options.enable_prefix_caching:
            return 0
        return next(self._cache_groups) if len(choices) > 1 else None
