"""The engine, as its callers see it."""

import os
import random
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Unpack

from creche.engine import vectors
from creche.engine.chats import turns
from creche.engine.chats.results import ChatResult
from creche.engine.chats.stream import ChatStream
from creche.engine.chats.turns import ChatKeywords, Chats
from creche.engine.control.adapters import Adapters
from creche.engine.control.entrance import Entrance, PauseMode
from creche.engine.control.fingerprint import Fingerprints
from creche.engine.control.starter import Starter
from creche.engine.control.updates import StageWeights, Updater
from creche.engine.door.door import Door
from creche.engine.door.intake import CheckGrammar, Intake
from creche.engine.door.offload import Offload
from creche.engine.errors import InvalidRequestError
from creche.engine.events import Event, Observer
from creche.engine.memory.pool import BlockCounts
from creche.engine.options import Options
from creche.engine.pooler import Pooler
from creche.engine.reporting.observers import KINDS, Observers
from creche.engine.reporting.status import (
    AdapterStatus,
    Status,
    add_up,
    describe_adapter,
    describe_replica,
    describe_requests,
    describe_workers,
)
from creche.engine.requests.holdings import holdings_of
from creche.engine.requests.life import Life
from creche.engine.requests.pooling import Pooled, Pooling, Vectors
from creche.engine.requests.register import Register
from creche.engine.requests.request import TermKeywords, Terms
from creche.engine.requests.results import Result
from creche.engine.requests.sampling import Sampling, one_for_each
from creche.engine.requests.stream import Stream
from creche.engine.requests.tenant import Tenant, as_tenant
from creche.engine.scheduling.replicas import Replica, Replicas
from creche.engine.text.prompts import OnePrompt, Pair, Prompt, split_prompts
from creche.engine.text.reasoning import THINK_TAGS
from creche.engine.tuning import WeightsId
from creche.nursery import Brood, Supervisor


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
        adapters: Adapters,
        stage_weights: StageWeights,
        facts: str,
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
        self._adapters = adapters
        self._entrance = Entrance(
            WeightsId(model, self._loops[0].device.info.weights), self._register, replicas
        )
        self._fingerprints = Fingerprints(
            facts, options, lambda: (replica.arithmetic for replica in replicas.all)
        )
        self._starter = Starter(
            options=options,
            supervisor=supervisor,
            requests=requests,
            register=self._register,
            entrance=self._entrance,
            adapters=adapters,
            replicas=replicas,
            tokenizer=door.tokenizer,
            fingerprints=self._fingerprints,
            emit=observers.emit,
        )
        self._updater = Updater(
            stage_weights, self._entrance, self._register, replicas, self._starter.check_running
        )
        self._seeds = random.Random(options.seed)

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
        """Whether the chat template tells the model of a chat's tools.

        If it does not, the engine describes them itself, and asks for calls in `Chat.call_spelling`.
        """
        return self._door.template.shows_tools

    @property
    def adapters(self) -> tuple[AdapterStatus, ...]:
        """The adapters that are loaded."""
        # Walk a copy, since `LLM` and `creche.aio` read this from another thread while adapters come and go.
        return tuple(describe_adapter(*item) for item in self._adapters.by_name.copy().items())

    @property
    def is_paused(self) -> bool:
        return self._entrance.is_paused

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
        adapter: str | None = None,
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
            adapter=adapter,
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
        adapter: str | None = None,
    ) -> AsyncIterator[Stream]:
        """Start a request. Leaving the block by any route ends it and frees what it holds.

        `prompt` is text, token ids or chat messages, or a list of those. `sampling` may then be a list too.
        A lower `priority` goes first.
        `timeout` is in seconds and covers queueing. `request_id` is a label, and need not be unique.
        Only requests with the same `cache_salt` share cached prefixes.
        Each `tenant`, a name or a `Tenant`, gets a fair share of the device and of the queue.
        `adapter` is the name of one that has been loaded.

        A request that is invalid, or finds the queue full, raises on entry.
        """
        terms = Terms(
            request_id=request_id,
            priority=priority,
            timeout=timeout,
            cache_salt=cache_salt,
            tenant=tenant,
            adapter=adapter,
        )
        if self.pooler is not None:
            raise InvalidRequestError(
                f"this model does not generate: it is served to {self.pooler.task}", "model"
            )
        prompts = split_prompts(prompt)
        samplings = one_for_each(sampling, len(prompts))
        self._register.check_n(max(own.n for own in samplings), terms.tenant)
        take_in = partial(self._intake.to_generate, prompts, samplings, self._seeds.getrandbits(63))
        async with self._starter.living(take_in, sum(own.n for own in samplings), terms) as life:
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
        return await vectors.of_texts(texts, lambda given: self.pool(given, pooling, **terms))

    async def classify(
        self, texts: Prompt, pooling: Pooling | None = None, **terms: Unpack[TermKeywords]
    ) -> Vectors:
        """Like `embed`, with a number for each of `pooler.labels`."""
        self.pooler_for("classify")
        return await vectors.of_texts(texts, lambda given: self.pool(given, pooling, **terms))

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
        """A vector for each prompt, and the token usage. `embed`, `classify` and `score` all call this."""
        parsed = Terms(**terms)

        async def run(prompts: Sequence[object], pooling: Pooling) -> Life:
            take_in = partial(self._intake.to_pool, prompts, pooling)
            async with self._starter.living(take_in, len(prompts), parsed) as life:
                while await life.outbox.take():
                    pass
            return life

        return await vectors.pool(prompts, pooling or Pooling(), self.pooler, run)

    def pooler_for(self, use: vectors.Use) -> Pooler:
        """The `pooler`. Raises `InvalidRequestError` if the model cannot be used in this way."""
        return vectors.pooler_for(use, self.pooler)

    def abort(self, request_ids: str | Iterable[str] | None = None, *, serial: int | None = None) -> int:
        """End the requests with these ids, or all of them, with `AbortedError`. Returns how many there were.

        Ids may repeat. A `serial` from `status` narrows the choice to that one request.
        """
        if isinstance(request_ids, str):
            request_ids = [request_ids]
        return self._register.abort(None if request_ids is None else frozenset(request_ids), serial)

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Running requests keep their blocks, and share none of them again."""
        for loop in self._loops:
            loop.planner.roster.reset_prefix_cache()

    async def pause(self, mode: PauseMode = "abort") -> None:
        """Hold new requests until `resume`. Those already here are aborted, waited for, or kept where they are.

        Returns when the device is idle, or when a later `pause` or `resume` takes over. Timeouts still run.
        """
        await self._entrance.pause(mode)

    def resume(self) -> None:
        self._entrance.resume()

    async def load_adapter(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """Read a LoRA adapter from a folder or the hub. If it is refused, nothing has changed."""
        await self._adapters.load(name, os.fspath(path), replace=replace)

    def unload_adapter(self, name: str) -> None:
        """Forget an adapter. Requests that already have it finish with it."""
        self._adapters.unload(name)

    async def update_weights(self, weight_dir: str | os.PathLike[str]) -> WeightsId:
        """Serve another checkpoint of the same architecture. If it is refused, nothing has changed.

        Once it has been checked, new requests wait while the running ones finish on the old weights.
        """
        return await self._updater.update(os.fspath(weight_dir))

    async def drain_replica(self, replica: int) -> None:
        """Send a replica nothing more, and move its waiting requests to the others.

        Returns once its running requests have ended, or it has been resumed.
        """
        await self._replicas.drain(self._replica(replica))

    def resume_replica(self, replica: int) -> None:
        """Bring back a replica that was drained, or that has used up its restarts."""
        self._replicas.restore(self._replica(replica))

    async def tokenize(self, prompt: OnePrompt, *, tenant: str | Tenant | None = None) -> list[int]:
        """The ids that the model would be given. They need not fit in the context.

        While it works, it takes one of `tenant`'s places in the queue. So does `detokenize`.
        """
        with self._register.at_door(request_id="", num_choices=1, tenant=as_tenant(tenant)):
            return await self._intake.tokenize(prompt)

    async def detokenize(self, token_ids: Sequence[int], *, tenant: str | Tenant | None = None) -> str:
        with self._register.at_door(request_id="", num_choices=1, tenant=as_tenant(tenant)):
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
            requests=describe_requests(
                self._register.lives, self._replicas.all, entrance_holdup=self._entrance.holdup
            ),
            tree=self._supervisor.tree(),
            replicas=replicas,
            weights=self._entrance.weights,
            system_fingerprint=self._fingerprints(self._entrance.weights, self._adapters.default),
            adapters=self.adapters,
        )

    def pool_map(self, max_parts: int = 512) -> tuple[BlockCounts, ...]:
        """A map of the KV blocks: each pool is cut into equal parts, and each part's blocks are counted."""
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
        """Wait until the engine fails for good, and return the cause. Its requests have ended by then."""
        return await self._supervisor.wait_for_failure()

    def _replica(self, number: int) -> Replica:
        if type(number) is not int or not 0 <= number < len(self._loops):
            raise InvalidRequestError(f"replica must be an integer from 0 to {len(self._loops) - 1}", "replica")
        return self._replicas.all[number]
