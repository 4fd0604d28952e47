"""An engine on a trio loop in a thread of its own, and the tasks that other threads start there.

Starting or cancelling a task never waits, so a finalizer may do it. Each face waits for a task's futures in its
own way.
"""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Generic, TypeVar

import trio

from creche.engine.api import Engine
from creche.engine.errors import EngineStoppedError

Value = TypeVar("Value")


class Task(Generic[Value]):
    """Work on the engine's thread. `value` is what it gives, and `over` is set once it has cleaned up."""

    def __init__(self, token: trio.lowlevel.TrioToken) -> None:
        self.value: Future[Value] = _promise()
        self.over: Future[None] = _promise()
        self._token = token
        self._scope = trio.CancelScope()

    def cancel(self) -> None:
        with suppress(trio.RunFinishedError):
            # The lambda looks the scope up late, since `hold` may have replaced it by the time that this runs.
            self._token.run_sync_soon(lambda: self._scope.cancel())

    async def call(self, function: Callable[[], Awaitable[Value]]) -> None:
        with self._scope:
            self.value.set_result(await function())

    async def hold(self, opening: AbstractAsyncContextManager[Value]) -> None:
        """Give the block's value, and stay inside it until cancelled."""
        with self._scope:
            async with opening as value:
                # From here on only the wait is cancelled, so the block is left as it would be by a `return`.
                with trio.CancelScope() as self._scope:
                    self.value.set_result(value)
                    await trio.sleep_forever()

    async def run(self, work: Callable[[], Awaitable[None]]) -> None:
        """Settle both futures, however `work` ends."""
        error: BaseException | None = None
        try:
            await work()
        except trio.Cancelled:  # the loop is ending
            raise
        except BaseException as raised:
            error = raised
        finally:
            self.end(error)

    def end(self, error: BaseException | None = None) -> None:
        """An error goes to `value` if that is still unset. One from the clean-up after that goes to `over`."""
        if not self.value.done():
            self.value.set_exception(error or EngineStoppedError("the engine is closed"))
            error = None
        self.over.set_exception(error) if error else self.over.set_result(None)


class Portal:
    """Starts to open the engine, which is `engine.value`. Cancelling `engine` closes it and ends the thread."""

    def __init__(self, opening: AbstractAsyncContextManager[Engine]) -> None:
        started: Future[trio.lowlevel.TrioToken] = Future()
        # `atexit` is what ends this thread, so it is a daemon: Python waits for the others before `atexit`.
        self._thread = threading.Thread(
            target=trio.run, args=(self._serve, started), name="creche", daemon=True
        )
        self._thread.start()
        self._pid = os.getpid()
        self._token = started.result()
        self.engine = self.hold(opening)
        atexit.register(self.close)
        self.engine.over.add_done_callback(self._stop)

    @property
    def can_wait(self) -> bool:
        """Whether this thread may wait for the engine's.

        A forked process may not, since it has no such thread. Nor may the engine's own thread, which gets here
        when the garbage collector happens to run a stream's clean-up on it.
        """
        return os.getpid() == self._pid and not self._is_own_thread

    def call(self, function: Callable[[], Awaitable[Value]]) -> Task[Value]:
        task = Task[Value](self._token)
        return self._start(task, lambda: task.call(function))

    def hold(self, opening: AbstractAsyncContextManager[Value]) -> Task[Value]:
        task = Task[Value](self._token)
        return self._start(task, lambda: task.hold(opening))

    def ask(self, function: Callable[[], Value]) -> Value:
        """Run a function that never waits. This blocks for a turn of the engine's loop."""

        async def asking() -> Value:
            return function()

        return function() if self._is_own_thread else self.call(asking).value.result()

    def close(self) -> None:
        """Return once the engine's processes have ended."""
        self.engine.cancel()
        if self.can_wait:
            self._thread.join()
            self.engine.over.result()

    @property
    def _is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    async def _serve(self, started: Future[trio.lowlevel.TrioToken]) -> None:
        self._stopped = trio.Event()
        started.set_result(trio.lowlevel.current_trio_token())
        await self._stopped.wait()  # and then trio cancels the tasks that are left

    def _stop(self, _: object) -> None:
        atexit.unregister(self.close)
        self._token.run_sync_soon(self._stopped.set)

    def _start(self, task: Task[Value], work: Callable[[], Awaitable[None]]) -> Task[Value]:
        def spawn() -> None:
            try:
                trio.lowlevel.spawn_system_task(task.run, work)
            except RuntimeError:  # the loop is ending, and takes no more tasks
                task.end()

        if self._is_own_thread:
            raise RuntimeError("an observer runs on the engine's thread, so it cannot wait for the engine")
        if os.getpid() != self._pid:  # a fork has no such thread, so its caller would wait for ever
            raise EngineStoppedError("the engine belongs to the process that this one was forked from")
        try:
            self._token.run_sync_soon(spawn)
        except trio.RunFinishedError:
            task.end()
        return task


def _promise() -> Future[Any]:
    """A future that only its task can settle. asyncio would otherwise cancel it along with its waiter."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
