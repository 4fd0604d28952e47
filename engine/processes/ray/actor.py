"""The Ray actor for one rank. It starts a loader on its node whenever the engine dials it.

That connection is the loader's *leash*: when it closes, the loader is killed, even if it is frozen. So one
loader comes and goes beside another with no call to Ray, and no second place in the cluster.
"""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from msgspec.structs import replace

from creche.engine.ipc import links, wire
from creche.engine.ipc.children import EXIT_TIMEOUT_S, child_environment
from creche.engine.machine.gpus import find_gpu
from creche.engine.processes.ray.messages import Connect, Hire, Inquire, Seat

ROUND_S = 3600.0  # of waiting to be dialled


class Rank:
    def open(self, connect: Connect, on_gpu: bool) -> Seat | wire.Refused:
        import ray

        name = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        host = str(socket.getaddrinfo(name, None)[0][4][0])  # a node may have been given a name instead
        gpu = find_gpu() if on_gpu else None
        if isinstance(gpu, str):
            return wire.Refused(f"node {host} has no GPU to use: {gpu}")
        door = links.listen(host)
        seat = Seat(host, links.port_of(door), gpu)
        threading.Thread(target=_answer, args=(door, connect, seat), daemon=True).start()
        return seat


def _answer(door: socket.socket, connect: Connect, seat: Seat) -> None:
    while True:
        with suppress(TimeoutError, ConnectionError):
            leash = wire.BlockingChannel(links.admit(door, connect.secret, ROUND_S).detach())
            threading.Thread(target=_keep_loader, args=(leash, connect, seat), daemon=True).start()


def _keep_loader(leash: wire.BlockingChannel, connect: Connect, seat: Seat) -> None:
    """This thread outlasts its loader, which Linux kills when the thread that started it ends."""
    with leash.socket, suppress(EOFError, ConnectionError, TimeoutError, subprocess.TimeoutExpired):
        if missing := next((path for path in leash.expect(Hire).files if not os.path.isfile(path)), None):
            leash.send(
                wire.Refused(f"node {seat.host} has no {missing}: every node needs the model at the same path")
            )
            return
        with links.listen(seat.host) as listener:
            own = replace(seat, port=links.port_of(listener))
            loader = subprocess.Popen(
                [sys.executable, *connect.arguments, str(listener.fileno())],
                pass_fds=[listener.fileno()],
                env=child_environment() | {links.SECRET_VARIABLE: connect.secret},
            )
        try:
            leash.send(own)
            leash.expect(Inquire)
            leash.send(wire.Reaped(loader.wait(EXIT_TIMEOUT_S)))
        finally:
            loader.kill()
            loader.wait()
