"""`LLM`: the engine for plain scripts, threads and notebooks."""

import inspect
import os
import weakref
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial, wraps
from types import GenericAlias
from typing import Any, Concatenate, Self, TypeVar

from creche.engine import startup
from creche.engine.api import Engine
from creche.engine.errors import GenerationError
from creche.engine.facades.face import AnyStream, Arguments, Face, Part, StreamFace, Value, Whole
from creche.engine.facades.portal import Portal, Task
from creche.engine.requests.results import Result

Answer = TypeVar("Answer", bound=Result)


def _wait(task: Task[Value]) -> Value:
    """The task's value. If Ctrl-C comes first, the task ends before that is raised."""
    try:
        return task.value.result()
    except BaseException:
        task.cancel()
        task.over.result()
        raise


class BlockingStream(StreamFace[Part, Whole]):
    """Iterates over deltas. Closing it, leaving its `with` block or dropping it ends the request."""

    def __init__(self, llm: "LLM", held: Task[AnyStream[Part, Whole]]) -> None:
        super().__init__(llm, _wait(held))
        self._held = held
        self._release = weakref.finalize(self, held.cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Part:
        if (delta := self._read(self._read_next)) is None:
            raise StopIteration
        return delta

    def result(self) -> Whole:
        """Read to the end, and merge each choice's remaining deltas into one."""
        return self._read(self._read_rest)

    def close(self) -> None:
        self._release.detach()
        self._held.cancel()
        if self._face._portal.can_wait:
            self._held.over.result()

    def _read(self, start: Callable[[], Task[Value]]) -> Value:
        if not self._release.alive:
            raise GenerationError("the stream was read after it was closed")
        try:
            return _wait(start())
        except BaseException:  # after Ctrl-C, a delta may have been taken that nobody got
            self.close()
            raise


def _waits(
    method: Callable[Concatenate[Engine, Arguments], Awaitable[Value]],
) -> Callable[Concatenate["LLM", Arguments], Value]:
    @wraps(method)
    def wait(self: "LLM", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        return _wait(self._portal.call(partial(method, self._engine, *args, **kwargs)))

    return wait


def _waits_for_each(
    method: Callable[Concatenate[Engine, Arguments], Awaitable[Answer]],
) -> Callable[Concatenate["LLM", Arguments], list[Answer]]:
    """Like `_waits`, but splits the result by prompt, and says so in the signature and the docstring."""
    wait = _waits(method)

    @wraps(method)
    def split(self: "LLM", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> list[Answer]:
        return wait(self, *args, **kwargs).by_prompt()

    whole = inspect.signature(method)
    split.__signature__ = whole.replace(return_annotation=GenericAlias(list, whole.return_annotation))  # type: ignore[attr-defined]
    split.__doc__ = (
        f"{method.__doc__}\n\nReturns a list with a result for each prompt, even if there is only one."
    )
    return split


def _streams(
    method: Callable[Concatenate[Engine, Arguments], AbstractAsyncContextManager[AnyStream[Part, Whole]]],
) -> Callable[Concatenate["LLM", Arguments], BlockingStream[Part, Whole]]:
    @wraps(method)
    def start(self: "LLM", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> BlockingStream[Part, Whole]:
        return BlockingStream(self, self._portal.hold(method(self._engine, *args, **kwargs)))

    return start


class LLM(Face):
    """Load a model, by hub name or from a folder. The keywords are the fields of `Options`.

    It has the methods of `Engine`, which block here, and any number of threads may share it. Its processes end
    with `close`, with its `with` block, when it is dropped, or with the program.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        portal = Portal(startup.open_engine(model, **options))
        super().__init__(portal, _wait(portal.engine))
        weakref.finalize(self, portal.engine.cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the engine. Calls that are under way, and later ones, raise `EngineStoppedError`."""
        self._portal.close()

    generate = _waits_for_each(Engine.generate)
    stream = _streams(Engine.stream)
    chat = _waits_for_each(Engine.chat)
    stream_chat = _streams(Engine.stream_chat)
    embed = _waits(Engine.embed)
    classify = _waits(Engine.classify)
    score = _waits(Engine.score)
    pool = _waits(Engine.pool)
    tokenize = _waits(Engine.tokenize)
    detokenize = _waits(Engine.detokenize)
    pause = _waits(Engine.pause)
    drain_replica = _waits(Engine.drain_replica)
    load_adapter = _waits(Engine.load_adapter)
    update_weights = _waits(Engine.update_weights)
    wait_for_failure = _waits(Engine.wait_for_failure)
