"""What the two faces share: the parts of `Engine` and of a stream that never wait.

A face takes each member from `Engine` in one line, with its signature and its docstring.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Concatenate, Generic, ParamSpec, Protocol, TypeVar

from creche.engine.api import Engine
from creche.engine.errors import EngineStoppedError
from creche.engine.events import Event, Observer
from creche.engine.facades.portal import Portal, Task
from creche.engine.options import Options
from creche.engine.pooler import Pooler
from creche.engine.reporting.status import AdapterStatus
from creche.engine.requests.results import Usage

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
Part = TypeVar("Part", covariant=True)
Whole = TypeVar("Whole", covariant=True)


def _asks(
    method: Callable[Concatenate[Engine, Arguments], Value],
) -> Callable[Concatenate["Face", Arguments], Value]:
    """Wrap a method of `Engine` that never waits, so that it runs on the engine's thread."""

    @wraps(method)
    def ask(self: "Face", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        return self._portal.ask(partial(method, self._engine, *args, **kwargs))

    return ask


class _Reads(Generic[Value]):
    """An attribute of the engine. Reading one changes nothing, so any thread may."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, face: "Face | None", owner: type) -> Value:
        return self if face is None else getattr(face._engine, self._name)  # type: ignore[return-value]


class Face:
    def __init__(self, portal: Portal, engine: Engine) -> None:
        self._portal = portal
        self._engine = engine

    model = _Reads[str]()
    options = _Reads[Options]()
    max_model_len = _Reads[int]()
    chat_template = _Reads[str]()
    reasoning_tags = _Reads[tuple[str, str]]()
    template_shows_tools = _Reads[bool]()
    pooler = _Reads[Pooler | None]()
    adapters = _Reads[tuple[AdapterStatus, ...]]()
    is_paused = _Reads[bool]()
    is_ready = _Reads[bool]()

    abort = _asks(Engine.abort)
    reset_prefix_cache = _asks(Engine.reset_prefix_cache)
    resume = _asks(Engine.resume)
    resume_replica = _asks(Engine.resume_replica)
    unload_adapter = _asks(Engine.unload_adapter)
    token_bytes = _asks(Engine.token_bytes)
    find_token = _asks(Engine.find_token)
    is_special_token = _asks(Engine.is_special_token)
    status = _asks(Engine.status)
    pooler_for = _asks(Engine.pooler_for)
    pool_map = _asks(Engine.pool_map)

    def observe(
        self, observer: Observer, only: Sequence[type[Event]] | None = None
    ) -> AbstractContextManager[None]:
        """As `Engine.observe`. The observer is called on the engine's thread, and must not block."""
        return _entered_in(self._portal, self._engine.observe(observer, only))


@contextmanager
def _entered_in(portal: Portal, block: AbstractContextManager[None]) -> Iterator[None]:
    """Enter and leave `block` on the engine's thread, around a block on this one."""
    exits = ExitStack()
    portal.ask(lambda: exits.enter_context(block))
    try:
        yield
    finally:
        with suppress(EngineStoppedError):
            portal.ask(exits.close)


class AnyStream(Protocol[Part, Whole]):
    """A `Stream` or a `ChatStream`."""

    @property
    def id(self) -> str: ...

    @property
    def prompts(self) -> list[tuple[int, ...]]: ...

    @property
    def usage(self) -> Usage: ...

    @property
    def system_fingerprint(self) -> str | None: ...

    async def __anext__(self) -> Part: ...

    async def result(self) -> Whole: ...


class StreamFace(Generic[Part, Whole]):
    def __init__(self, face: Face, stream: AnyStream[Part, Whole]) -> None:
        self._face = face  # keeps an `LLM` alive, since dropping the last reference to one closes its engine
        self._stream = stream

    @property
    def id(self) -> str:
        return self._stream.id

    @property
    def prompts(self) -> list[tuple[int, ...]]:
        """The token ids of each choice's prompt, by the choice's index."""
        return self._stream.prompts

    @property
    def usage(self) -> Usage:
        """The token counts for what has been read so far."""
        return self._face._portal.ask(lambda: self._stream.usage)

    @property
    def system_fingerprint(self) -> str | None:
        return self._stream.system_fingerprint

    def _read_next(self) -> Task[Part | None]:
        return self._face._portal.call(lambda: anext(self._stream, None))

    def _read_rest(self) -> Task[Whole]:
        return self._face._portal.call(self._stream.result)
