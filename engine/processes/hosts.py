"""Which machine each rank of each replica is on."""

import trio


class Hosts:
    def __init__(self, num_replicas: int) -> None:
        self._hosts: list[list[str]] = [[] for _ in range(num_replicas)]
        self._placed = trio.Event()

    async def place(self, replica: int, hosts: list[str]) -> None:
        """Note where a replica's ranks are. The first time, wait to hear of all, since they divide memory."""
        self._hosts[replica] = hosts
        if all(self._hosts):
            self._placed.set()
        await self._placed.wait()

    def num_ranks_on(self, host: str) -> int:
        return sum(hosts.count(host) for hosts in self._hosts)
