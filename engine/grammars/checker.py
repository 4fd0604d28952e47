"""The engine's side of the sandbox, which starts when the first grammar arrives."""

import socket
from collections import OrderedDict

import trio

from creche.engine.device import wire
from creche.engine.device.children import Channel, Child, ClosedError, python_module
from creche.engine.errors import StartupError
from creche.engine.grammars.compiler import Source, Verdict, Vocabulary

COMPILE_TIMEOUT_S = 5.0
START_TIMEOUT_S = 120.0
MAX_AT_ONCE = 4
MAX_CACHED = 128


class Checker:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._sandbox: Child | None = None
        self._loaded = False
        self._closed = False
        self._talking = trio.Lock()
        self._room = trio.Semaphore(MAX_AT_ONCE)
        self._verdicts: OrderedDict[Source, Verdict] = OrderedDict()

    async def check(self, source: Source) -> Verdict:
        if source not in self._verdicts:
            async with self._room:
                verdict = self._verdicts.get(source) or await self._ask(source)
            if verdict.problem is not None:  # not kept, since a busy machine may be why
                return verdict
            self._verdicts[source] = verdict
            if len(self._verdicts) > MAX_CACHED:
                self._verdicts.popitem(last=False)
        self._verdicts.move_to_end(source)
        return self._verdicts[source]

    async def aclose(self) -> None:
        self._closed = True
        if self._sandbox is not None:
            await self._sandbox.aclose()

    async def _ask(self, source: Source) -> Verdict:
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        try:
            with theirs, trio.fail_after(START_TIMEOUT_S):
                async with self._talking:
                    await (await self._ensure_sandbox()).send(wire.FORK, attach=theirs)
            with trio.fail_after(COMPILE_TIMEOUT_S):
                verdict: Verdict = await channel.ask(source)
                return verdict
        except trio.TooSlowError:
            return Verdict(problem=f"it takes over {COMPILE_TIMEOUT_S:g} s to compile; simplify it")
        except ClosedError:
            return Verdict(problem="it is too deeply nested or too large to compile; simplify it")
        except StartupError as error:
            return Verdict(problem=f"it {error}")
        finally:
            channel.close()

    async def _ensure_sandbox(self) -> Channel:
        """A caller that is cancelled leaves it loading for the next."""
        if self._sandbox is None or not self._sandbox.is_alive:
            if self._sandbox is not None:
                await self._sandbox.aclose()
            with trio.CancelScope(shield=True):
                self._sandbox, self._loaded = await Child.spawn(python_module("grammars.sandbox")), False
                await self._sandbox.channel.send(wire.encode(self._vocabulary))
                if self._closed:
                    await self._sandbox.aclose()
        assert self._sandbox is not None
        if not self._loaded:
            await self._sandbox.channel.receive()
            self._loaded = True
        return self._sandbox.channel
