"""The process that drives Ray for an engine. Each rank is an actor (actor.py) that starts loaders on its node.

When this process ends, Ray ends its actors. Each takes its loaders with it, and a loader takes its worker.
"""

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from creche.engine.errors import StartupError, first_line
from creche.engine.ipc import wire
from creche.engine.ipc.children import EXIT_TIMEOUT_S
from creche.engine.machine.resources import available_cores
from creche.engine.processes.ray.actor import Rank
from creche.engine.processes.ray.messages import Connect, Connected, Place, Placed, Seat

CPUS_PER_RANK = 0.5  # only what a CPU rank reserves with Ray: the ranks on a node share all of its cores
OBJECT_STORE_BYTES = 80 << 20  # the least that Ray allows; nothing is put there
RETRY_S = 0.5


class Placer:
    def __init__(self, connect: Connect) -> None:
        if not os.environ.get("RAY_ADDRESS"):  # a cluster of our own stays on loopback, and reports to nobody
            os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        address = os.environ.get("RAY_ADDRESS") or connect.address
        local: dict[str, Any] = {}
        if not address:
            cpus = max(available_cores(), math.ceil(connect.num_workers * CPUS_PER_RANK))
            local = {"num_cpus": cpus, "object_store_memory": OBJECT_STORE_BYTES, "include_dashboard": False}
        import ray  # reads the environment as it is imported

        self._ray: Any = ray
        try:
            ray.init(address or "local", logging_level=logging.ERROR, **local)
        except Exception as error:
            verb = f"reach the Ray cluster at {address}" if address else "start Ray"
            raise StartupError(f"cannot {verb}: {first_line(error)}") from error
        self._connect = connect
        self.address: str = self._ray.get_runtime_context().gcs_address
        has_gpus = bool(self._ray.cluster_resources().get("GPU"))
        self.on_gpu = has_gpus if connect.on_gpu is None else connect.on_gpu
        # GPUs on one node have the fastest links. CPU ranks gain cores and memory only by spreading out.
        self._kind, strategy = ("GPU", "PACK") if self.on_gpu else ("CPU", "SPREAD")
        self._amount = 1.0 if self.on_gpu else CPUS_PER_RANK
        self._group = ray.util.placement_group([{self._kind: self._amount}] * connect.size, strategy)
        self._actors: dict[int, Any] = {}

    def place(self, ranks: Sequence[int]) -> tuple[Seat, ...]:
        """Ray moves a lost node's part of the placement group, so a new actor starts wherever there is room."""
        deadline = time.monotonic() + self._connect.timeout_s
        launches = {rank: self._launch(rank) for rank in ranks}
        return tuple(self._wait_for_seat(rank, launch, deadline) for rank, launch in launches.items())

    def _wait_for_seat(self, rank: int, launch: Any, deadline: float) -> Seat:
        ray = self._ray
        while True:
            try:
                seat: Seat | wire.Refused = ray.get(launch, timeout=max(deadline - time.monotonic(), 0.01))
                break
            except ray.exceptions.GetTimeoutError:
                raise StartupError(self._shortage()) from None
            except ray.exceptions.RayError as error:  # such as a dead node that Ray had not yet noticed
                if time.monotonic() > deadline:
                    reason = str(error).strip().splitlines()[-1]
                    raise StartupError(f"Ray could not start rank {rank}: {reason}") from error
                time.sleep(RETRY_S)
                launch = self._launch(rank)
        if isinstance(seat, wire.Refused):
            raise StartupError(seat.reason)
        return seat

    def _launch(self, rank: int) -> Any:
        ray = self._ray
        if rank in self._actors:
            ray.kill(self._actors[rank])
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, rank)
        needs = {"num_cpus": 0, f"num_{self._kind.lower()}s": self._amount}
        self._actors[rank] = ray.remote(scheduling_strategy=strategy, **needs)(Rank).remote()
        return self._actors[rank].open.remote(self._connect, self.on_gpu)

    def _shortage(self) -> str:
        connect, total = self._connect, self._ray.cluster_resources().get(self._kind, 0)
        return (
            f"Ray could not place {connect.size} ranks within {connect.timeout_s:g} s (--placement-timeout): "
            f"they need {connect.size * self._amount:g} free {self._kind}s, and the cluster has {total:g} in "
            "all. Add nodes, free some or lower --tensor-parallel-size"
        )


def main() -> None:
    engine = wire.BlockingChannel(int(sys.argv[-1]))
    threading.Thread(target=_end_after_engine, args=(engine,), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        placer = None
        while True:
            (message,) = engine.receive(wait=True)
            try:
                if isinstance(message, Connect):
                    placer = Placer(message)
                    engine.send(Connected(placer.on_gpu, placer.address))
                else:
                    assert placer is not None and isinstance(message, Place)
                    engine.send(Placed(placer.place(message.ranks)))
            except StartupError as error:
                engine.send(wire.Refused(str(error)))


def _end_after_engine(engine: wire.BlockingChannel) -> None:
    """However long Ray would block or take to shut down, this process does not outlast its engine by much."""
    engine.wait_for_close()
    time.sleep(EXIT_TIMEOUT_S / 2)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
