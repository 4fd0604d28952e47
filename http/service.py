"""What the routes share: the engine once it has loaded, and whether the server is draining."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

import creche
from creche.http.errors import RETRY_SOON, ApiError
from creche.http.metrics import Metrics
from creche.http.options import ServerOptions


class Service:
    def __init__(self, model: str, options: ServerOptions) -> None:
        self.options = options
        self.model_name = options.served_model_name or model
        self.metrics = Metrics(self.model_name)
        self.engine: creche.Engine | None = None
        self.draining = False
        self.on_loopback = False  # whether every listening socket is
        self._loaded = trio.Event()
        self._num_replies = 0
        self._quiet = trio.lowlevel.ParkingLot()

    @contextmanager
    def attach(self, engine: creche.Engine) -> Iterator[None]:
        self.engine = engine
        self._loaded.set()
        with engine.observe(self.metrics.observe):
            yield

    def why_not_ready(self) -> str | None:
        if self.draining:
            return "draining"
        if self.engine is None:
            return "loading"
        if self.engine.is_paused:
            return "paused"
        return None if self.engine.is_ready else "restarting"

    async def loaded_engine(self) -> creche.Engine:
        """A request that comes while the model is loading waits for it."""
        if self.engine is None:
            await self._loaded.wait()
        assert self.engine is not None
        return self.engine

    @contextmanager
    def replying(self) -> Iterator[None]:
        """Marks a generation that a drain waits for, up to the last byte of its reply."""
        if self.draining:
            raise ApiError(503, "the server is shutting down", code="draining", headers=RETRY_SOON)
        self._num_replies += 1
        try:
            yield
        finally:
            self._num_replies -= 1
            self._quiet.unpark_all()

    async def drain(self) -> None:
        self.draining = True
        while self._num_replies:
            await self._quiet.park()
