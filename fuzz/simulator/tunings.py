"""The toy model's weights and adapters. Each is a number, and is loaded from a path such as "weights/3"."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial

import trio

from creche.engine.control.updates import Staged
from creche.engine.errors import InvalidRequestError
from creche.engine.tuning import Adapter

NUM_PIECES = 3
READ_S = 1 / 256


def tuning_of(weights: int, pieces: Iterable[bytes] = ()) -> int:
    """What the toy model adds to each token. It is 0 for the first weights with no adapter."""
    return (weights << 10) + sum(piece[0] << 8 * place for place, piece in enumerate(pieces, 3))


def pieces_of(adapter: int) -> tuple[bytes, ...]:
    return (bytes([adapter]),) * NUM_PIECES


async def read_adapter(path: str) -> Adapter:
    number = await _read("adapter", path)
    return Adapter(source=path, digest=str(number), rank=1, pieces=pieces_of(number))


@asynccontextmanager
async def stage_weights(install: Callable[[int], None], path: str) -> AsyncIterator[Staged]:
    number = await _read("weights", path)
    yield Staged(str(number), partial(install, number))


async def _read(kind: str, path: str) -> int:
    await trio.sleep(READ_S)
    if path not in (f"{kind}/{number}" for number in range(256)):
        raise InvalidRequestError(f"the simulated engine takes a path from {kind}/0 to {kind}/255")
    return int(path.partition("/")[2])
