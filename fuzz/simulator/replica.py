"""One replica of a scenario: its hardware, and the monitor that watches it."""

import random

import attrs
import trio

from creche.engine.options import Options
from creche.fuzz.simulator.device import TICK_S, SimulatedHardware
from creche.fuzz.simulator.engine import simulated_replica
from creche.fuzz.simulator.faults import Faults
from creche.fuzz.simulator.invariants.monitor import Monitor
from creche.fuzz.simulator.invariants.order import QueueOrder
from creche.fuzz.simulator.invariants.shadow import ShadowCache
from creche.fuzz.simulator.invariants.withdrawals import Withdrawals
from creche.fuzz.simulator.journal import Journal
from creche.fuzz.simulator.scenario import Scenario


class WatchedReplica:
    def __init__(
        self,
        number: int,
        scenario: Scenario,
        options: Options,
        faults: Faults,
        order: QueueOrder,
        journal: Journal,
    ) -> None:
        seed = scenario.seed
        withdrawals = Withdrawals(journal, overlaps=seed % 3 == 2)
        self.hardware = SimulatedHardware(
            **scenario.hardware,
            rng=random.Random(seed + number),
            overlaps=seed % 3 == 2,
            late_masks=0.2 * (seed % 2),
            on_step=withdrawals.step_began,
            max_draft_lines=(0, 64, 64, 8, 64)[seed % 5],
            hunches=(0, 0, 0.7, 0.9, 1)[seed % 5],
        )
        cache = ShadowCache(options, self.hardware.spans, {c.name: c.cache_salt for c in scenario.clients})
        self.monitor = Monitor(options, order=order, cache=cache, withdrawals=withdrawals, journal=journal)
        self.num_outages = 0  # no worker starts while there are any
        parts = simulated_replica(self.hardware, faults, options, number)
        self.parts = attrs.evolve(parts, prepare_device=self._prepare, watcher=self.monitor)

    @property
    def num_residencies(self) -> int:
        """That its worker remembers."""
        return self.hardware.backlog.num_residencies + self.hardware.speculator.num_residencies

    async def _prepare(self) -> None:
        await trio.lowlevel.checkpoint()
        while self.num_outages:  # noqa: ASYNC110
            await trio.sleep(64 * TICK_S)
