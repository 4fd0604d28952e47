"""Stopping a command cleanly on Ctrl-C or SIGTERM."""

import signal
from collections.abc import Awaitable, Callable

import trio

from creche.nursery import open_plain_nursery


async def until_signal(work: Callable[[], Awaitable[None]]) -> int | None:
    """Returns the signal that stopped the work, if one did."""

    async def work_and_stop() -> None:
        await work()
        nursery.cancel_scope.cancel()

    signum = None
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(work_and_stop)
            signum = await anext(signals)
            nursery.cancel_scope.cancel()
    return signum
