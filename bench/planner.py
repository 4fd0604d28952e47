"""The cost of planning and applying a step of 256 rows, with no task to wake: python bench/planner.py"""

import time
from collections import deque
from statistics import mean, median

import trio

from creche.engine.device.protocol import DeviceInfo, Opening, Recipe, RowResult, Speed, Step, StepResult
from creche.engine.options import Options
from creche.engine.scheduling.planner import Planner
from creche.engine.scheduling.residency import Ticket

NUM_ROWS = 256
NUM_STEPS = 500


class Scene:
    def __init__(self, num_waiting: int) -> None:
        device = DeviceInfo("none", (), 100_000, 0, Speed(0.01, 1e-5, 1e-4, 0.25))
        self.planner = Planner(Options(max_num_seqs=NUM_ROWS), device, lambda event: None)
        self.steps: deque[Step] = deque()
        self.times_ms: list[float] = []
        recipe = Recipe(0, 0, 0.0, 0, 1.0, 0.0, (2,), 4096, None, None)
        for number in range(NUM_ROWS + num_waiting):
            ticket = Ticket(str(number), (0.0, number), 0, b"", trio.CancelScope())
            opening = Opening(number, (number,) * (200 + number % 16), recipe, (0, 0))
            self.planner.join(ticket, opening, trio.CancelScope(), lambda result: None)
        self.steps.extend(self.planner.plan())

    def step(self) -> None:
        rows = self.steps.popleft().rows
        sampled = [row.stop >= 200 + row.residency_id % 16 for row in rows]
        results = [
            RowResult(r.residency_id, r.stop, 7 if s else None) for r, s in zip(rows, sampled, strict=True)
        ]
        result = StepResult(tuple(results), 0.02)
        began = time.perf_counter()
        self.planner.apply(result)
        self.steps.extend(self.planner.plan())
        if len(rows) == NUM_ROWS:
            self.times_ms.append(1000 * (time.perf_counter() - began))


async def main() -> None:
    scenes = {num_waiting: Scene(num_waiting) for num_waiting in (0, 10_000)}
    for _ in range(NUM_STEPS):
        for scene in scenes.values():
            scene.step()
    for num_waiting, scene in scenes.items():
        times = scene.times_ms
        print(f"{num_waiting:>6} waiting: median {median(times):.2f} ms, mean {mean(times):.2f} ms")


if __name__ == "__main__":
    trio.run(main)
