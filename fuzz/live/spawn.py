"""A creche server of the harness's own, whose workers it may kill and freeze."""

import os
import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import BinaryIO

import attrs
import psutil
import trio

from creche.engine.errors import StartupError
from creche.nursery import open_plain_nursery

DEFAULT_ARGS = (
    *("--step-timeout", "3"),  # so that a freeze is over in seconds
    *("--max-restarts", "100000"),  # more than the kills can use up
    *("--max-stored-bytes", "262144"),  # the default takes hours to fill, and would look like a leak until then
    *("--shutdown-timeout", "1"),
)


@attrs.define
class Spawned:
    process: trio.Process
    url: str = ""
    log: deque[str] = attrs.Factory(lambda: deque(maxlen=20))
    num_tracebacks: int = 0
    num_restarts: int = 0

    def signal_worker(self, pid: int, signum: signal.Signals, *, with_loader: bool = False) -> bool:
        """Does nothing unless `pid` is still one of this server's descendants."""
        with suppress(psutil.Error):
            for child in (family := psutil.Process(self.process.pid).children(recursive=True)):
                if child.pid == pid:
                    victims = [own for own in family if own.pid == (child.ppid() if with_loader else pid)]
                    for victim in victims:
                        victim.send_signal(signum)
                    return bool(victims)
        return False

    async def stop(self) -> str | None:
        """Shut the server down with SIGTERM. Returns what went wrong, or None if it stopped cleanly."""
        if self.process.poll() is not None:
            return f"it had already exited with code {self.process.returncode}: {self.log[-1]}"
        children = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        with trio.move_on_after(60):
            await self.process.wait()
        if self.process.returncode != 0:
            return f"its exit code after SIGTERM was {self.process.returncode}"
        alive = [child.pid for child in children if is_alive(child)]
        return f"processes {alive} outlived it" if alive else None


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@asynccontextmanager
async def spawn_server(model: str, args: Sequence[str], log: BinaryIO | None = None) -> AsyncIterator[Spawned]:
    command = [sys.executable, "-P", "-m", "creche", "serve", model, "--port", "0", *DEFAULT_ARGS, *args]
    env = {
        name: value for name, value in os.environ.items() if name not in ("VLLM_API_KEY", "CRECHE_ADMIN_KEY")
    }
    server = Spawned(await trio.lowlevel.open_process(command, stderr=subprocess.PIPE, env=env))
    settled = trio.Event()

    async def read_log() -> None:
        assert server.process.stderr is not None
        pending = b""
        async for data in server.process.stderr:
            if log is not None:
                log.write(data)
                log.flush()
            *lines, pending = (pending + data).split(b"\n")
            for line in (raw.decode(errors="replace") for raw in lines):
                server.log.append(line)
                server.num_tracebacks += "Traceback (most recent call last)" in line
                server.num_restarts += "Device lost" in line
                if not server.url and (ready := re.search(r'Serving .* at (http[^\s"]+)', line)):
                    server.url = ready[1]
                    settled.set()
        settled.set()

    try:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(read_log)
            await settled.wait()
            if not server.url:
                raise StartupError(f"the server did not start: {server.log[-1] if server.log else 'no output'}")
            yield server
            nursery.cancel_scope.cancel()
    finally:
        server.process.kill()
        with trio.CancelScope(shield=True):
            await server.process.wait()
