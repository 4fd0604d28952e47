"""The adapters that are loaded, by name. A request keeps its own, even if that is replaced or unloaded."""

import logging
from collections.abc import Awaitable, Callable

import trio

from creche.engine import checks
from creche.engine.errors import InvalidRequestError
from creche.engine.options import Options
from creche.engine.tuning import Adapter

log = logging.getLogger(__name__)

ReadAdapter = Callable[[str], Awaitable[Adapter]]
"""Reads an adapter from a folder or a hub name. Raises `InvalidRequestError` if it does not suit the model."""

MAX_ADAPTERS = 1024
# Metrics list the names with commas between them.
NAME = checks.Check(
    "printable text with no comma", lambda x: checks.text(256).accepts(x) and x.isprintable() and "," not in x
)


class Adapters:
    def __init__(self, options: Options, read: ReadAdapter, default: Adapter | None) -> None:
        """`default` is for requests that name none."""
        self.by_name: dict[str, Adapter] = {}
        self.default = default
        self._is_enabled = options.enable_lora
        self._read = read
        self._one_at_a_time = trio.Lock()

    def find(self, name: str | None) -> Adapter | None:
        if name is not None and name not in self.by_name:
            raise InvalidRequestError(f"no adapter is loaded as {checks.show(name)}", "adapter")
        return self.default if name is None else self.by_name[name]

    async def load(self, name: str, source: str, *, replace: bool) -> None:
        if not self._is_enabled:
            raise InvalidRequestError("adapters are off: start with --enable-lora", "adapter")
        if not NAME.accepts(name):
            problem = f"must be up to 256 characters of {NAME.allowed}, not {checks.show(name)}"
            raise InvalidRequestError(f"an adapter's name {problem}", "name")
        async with self._one_at_a_time:
            if name in self.by_name and not replace:
                remedy = "unload it, or ask to replace it (load_inplace, or in Python replace=True)"
                raise InvalidRequestError(f"an adapter is already loaded as {name!r}: {remedy}", "name")
            if name not in self.by_name and len(self.by_name) >= MAX_ADAPTERS:
                raise InvalidRequestError(f"{MAX_ADAPTERS} adapters are loaded, which is the most: unload one")
            adapter = self.by_name[name] = await self._read(source)
        log.info("The adapter %r is now %s, of rank %d, from %r", name, adapter.digest, adapter.rank, source)

    def unload(self, name: str) -> None:
        self.find(name)
        del self.by_name[name]
        log.info("The adapter %r is unloaded", name)
