"""An actor whose children are short-lived and independent: requests, or connections."""

import logging
from collections.abc import Awaitable, Callable

import trio

from creche.nursery.supervisor import Started

log = logging.getLogger(__name__)


class Brood:
    """Runs each task behind its own error boundary: one that raises is logged and disturbs no other."""

    def __init__(self) -> None:
        self._nursery: trio.Nursery | None = None

    @property
    def is_open(self) -> bool:
        return self._nursery is not None

    async def run(self, started: Started) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                started()
                await trio.sleep_forever()
            finally:
                self._nursery = None

    def spawn(self, name: str, task: Callable[[], Awaitable[None]]) -> None:
        if self._nursery is None:
            raise RuntimeError("this brood is not running")
        self._nursery.start_soon(_contain, name, task, name=name)


async def _contain(name: str, task: Callable[[], Awaitable[None]]) -> None:
    try:
        await task()
    except* Exception:
        log.exception("%r failed", name)
