"""Replacing the weights while the engine runs."""

import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import attrs
import trio

from creche.engine.control.entrance import Entrance
from creche.engine.requests.register import Register
from creche.engine.scheduling.replicas import Replicas
from creche.engine.tuning import WeightsId

log = logging.getLogger(__name__)

POLL_S = 1 / 64


@attrs.frozen
class Staged:
    """New weights that have been checked in full, and that no device has yet."""

    digest: str
    # Gives them to every device that starts from then on. If it raises `InvalidRequestError`, nothing changed.
    commit: Callable[[], None]


StageWeights = Callable[[str], AbstractAsyncContextManager[Staged]]
"""Raises `InvalidRequestError` if the folder will not do. Leaving the block frees what was not committed."""


@attrs.frozen
class Updater:
    _stage: StageWeights
    _entrance: Entrance
    _register: Register
    _replicas: Replicas
    _check_running: Callable[[], None]
    _one_at_a_time: trio.Lock = attrs.field(factory=trio.Lock, init=False)

    async def update(self, folder: str) -> WeightsId:
        async with self._one_at_a_time:
            self._check_running()
            async with self._stage(folder) as staged, self._entrance.cleared():
                self._check_running()
                weights = self._switch(folder, staged)
            while not any(replica.loop.device.is_up for replica in self._replicas.all):
                self._check_running()
                await trio.sleep(POLL_S)
        return weights

    def _switch(self, folder: str, staged: Staged) -> WeightsId:
        """This never waits, so a cancellation cannot leave an update half done."""
        staged.commit()
        for replica in self._replicas.all:
            replica.loop.device.recall()
        self._register.forget_poisons()
        weights = self._entrance.weights = WeightsId(folder, staged.digest, self._entrance.weights.version + 1)
        log.info("The weights are now %s, from %r", weights.digest, folder)
        return weights
