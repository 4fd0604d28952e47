"""The engine for programs on asyncio."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from functools import partial, wraps
from typing import Any, Concatenate, Self

from creche.engine import api, startup
from creche.engine.events import Event, Observer
from creche.engine.facades.face import AnyStream, Arguments, Face, Part, StreamFace, Value, Whole
from creche.engine.facades.portal import Portal, Task


@asynccontextmanager
async def _holding(task: Task[Value]) -> AsyncIterator[Value]:
    """The task's value. Leaving the block, or being cancelled before it, ends the task."""
    try:
        yield await asyncio.wrap_future(task.value)
    finally:
        task.cancel()  # this holds even if the wait below is cancelled too, as it is under Starlette
        await asyncio.wrap_future(task.over)


class Stream(StreamFace[Part, Whole]):
    """Iterates over deltas, as `creche.Stream` does."""

    # A read outlasts a waiter that is cancelled, so that `asyncio.wait_for(anext(stream), ...)` loses no delta.
    _reading: Task[Part | None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Part:
        self._reading = self._reading or self._read_next()
        delta = await asyncio.wrap_future(self._reading.value)
        self._reading = None
        if delta is None:
            raise StopAsyncIteration
        return delta

    async def result(self) -> Whole:
        """Read to the end, and merge each choice's remaining deltas into one."""
        if self._reading:
            await asyncio.wrap_future(self._reading.value)  # which raises if the request has failed
            raise RuntimeError("a read of this stream was cancelled: take its delta with `anext` first")
        async with _holding(self._read_rest()) as result:
            return result


def _awaits(
    method: Callable[Concatenate[api.Engine, Arguments], Awaitable[Value]],
) -> Callable[Concatenate["Engine", Arguments], Coroutine[Any, Any, Value]]:
    @wraps(method)
    async def call(self: "Engine", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        async with _holding(self._portal.call(partial(method, self._engine, *args, **kwargs))) as value:
            return value

    return call


def _streams(
    method: Callable[Concatenate[api.Engine, Arguments], AbstractAsyncContextManager[AnyStream[Part, Whole]]],
) -> Callable[Concatenate["Engine", Arguments], AbstractAsyncContextManager[Stream[Part, Whole]]]:
    @wraps(method)
    @asynccontextmanager
    async def start(
        self: "Engine", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> AsyncIterator[Stream[Part, Whole]]:
        async with _holding(self._portal.hold(method(self._engine, *args, **kwargs))) as stream:
            yield Stream(self, stream)

    return start


class Engine(Face):
    """Made by `open_engine`. It has the methods of `creche.Engine`, and cancelling a task frees its request."""

    generate = _awaits(api.Engine.generate)
    stream = _streams(api.Engine.stream)
    chat = _awaits(api.Engine.chat)
    stream_chat = _streams(api.Engine.stream_chat)
    embed = _awaits(api.Engine.embed)
    classify = _awaits(api.Engine.classify)
    score = _awaits(api.Engine.score)
    pool = _awaits(api.Engine.pool)
    tokenize = _awaits(api.Engine.tokenize)
    detokenize = _awaits(api.Engine.detokenize)
    pause = _awaits(api.Engine.pause)
    drain_replica = _awaits(api.Engine.drain_replica)
    load_adapter = _awaits(api.Engine.load_adapter)
    update_weights = _awaits(api.Engine.update_weights)
    wait_for_failure = _awaits(api.Engine.wait_for_failure)

    def observe(
        self, observer: Observer, only: Sequence[type[Event]] | None = None
    ) -> AbstractContextManager[None]:
        """As `creche.Engine.observe`. The observer is called on the event loop that calls this."""
        loop = asyncio.get_running_loop()

        def relay(event: Event) -> None:
            loop.call_soon_threadsafe(observer, event)

        return super().observe(relay, only)


@asynccontextmanager
async def open_engine(model: str | os.PathLike[str], **options: Any) -> AsyncIterator[Engine]:
    """Load a model, by hub name or from a folder, and serve it until the block is left.

    The keywords are the fields of `Options`. Raises `StartupError` if the model cannot be served.
    """
    portal = Portal(startup.open_engine(model, **options))
    async with _holding(portal.engine) as engine:
        yield Engine(portal, engine)
