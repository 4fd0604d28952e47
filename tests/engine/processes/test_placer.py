"""The two ends of placing ranks, each with a stand-in for Ray."""

import sys
from contextlib import aclosing
from types import SimpleNamespace

import psutil
import pytest
import trio

import creche
from creche.engine.processes.ray import launcher as on_ray
from creche.engine.processes.ray.actor import Rank
from creche.engine.processes.ray.messages import Connect
from creche.engine.worker.messages import Assignment
from support.simulated import until

pytestmark = pytest.mark.slow

PLACER = """
import sys
from creche.engine.ipc import wire
from creche.engine.processes.ray.messages import Connect, Connected, Place

engine = wire.BlockingChannel(int(sys.argv[-1]))
engine.expect(Connect)
if sys.argv[1] == "down":
    engine.send(wire.Refused("no cluster"))
    engine.receive(wait=True)
    sys.exit("asked to place with no cluster")
engine.send(Connected(False))
while True:
    ranks = engine.expect(Place).ranks
    if ranks == (0,):
        engine.receive(wait=True)  # so that the answer comes late
    engine.send(wire.Refused(f"no room for {ranks}"))
"""


def launcher_for(monkeypatch, cluster):
    monkeypatch.setattr(on_ray, "python_module", lambda name: (sys.executable, "-P", "-c", PLACER, cluster))
    return aclosing(on_ray.RayLauncher(Assignment(None, (), creche.Options(), None), (), False))


async def test_each_launch_tries_again_to_reach_a_cluster_that_was_down(monkeypatch):
    async with launcher_for(monkeypatch, "down") as launcher:
        for _ in range(2):
            with pytest.raises(creche.StartupError, match="no cluster"):
                await launcher.launch([0], {}, ())


async def test_a_launch_never_gets_the_answer_to_one_that_was_given_up(monkeypatch):
    async with launcher_for(monkeypatch, "up") as launcher:
        await launcher.connect()
        with trio.move_on_after(0.1):
            await launcher.launch([0], {}, ())
        with pytest.raises(creche.StartupError, match=r"no room for \(1,\)"):
            await launcher.launch([1], {}, ())


@pytest.fixture
def rank(monkeypatch):
    """On a node that Ray knows by its name."""
    monkeypatch.setitem(
        sys.modules, "ray", SimpleNamespace(util=SimpleNamespace(get_node_ip_address=lambda: "localhost"))
    )
    return Rank()


async def hire(rank, loader, files):
    seat = rank.open(Connect(1, False, ("-c", loader), "secret", 1), on_gpu=False)
    return await on_ray._hire(seat, "secret", files)


async def test_a_node_that_is_known_by_name_is_reached_at_its_address(rank):
    script = "import socket, sys; socket.socket(fileno=int(sys.argv[-1])).accept()[0].recv(9); sys.exit(7)"
    async with aclosing(await hire(rank, script, [__file__])) as loader:
        assert loader.host in ("127.0.0.1", "::1")
        assert await loader.wait() == 7


async def test_closing_a_loader_ends_it_even_if_it_is_frozen(rank):
    before = set(psutil.Process().children())
    async with aclosing(await hire(rank, "import time; time.sleep(1000)", [])):
        (process,) = set(psutil.Process().children()) - before
        process.suspend()
    await until(lambda: not process.is_running())


async def test_a_node_without_the_model_says_which_file_it_lacks(rank, tmp_path):
    with pytest.raises(creche.StartupError, match=f"has no {tmp_path}/gone: every node needs the model"):
        await hire(rank, "", [__file__, f"{tmp_path}/gone"])
