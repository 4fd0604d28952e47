"""Ranks on a real Ray cluster, whose nodes are all on this machine."""

import os
import shutil
import signal
from contextlib import contextmanager

import attrs
import psutil
import pytest
import trio

import creche
from creche import Sampling
from creche.engine.processes.ray import launcher
from creche.fuzz.live.spawn import is_alive
from support.isolation import isolated
from support.retraining import retrained
from support.simulated import until

pytestmark = pytest.mark.model

NODE = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}


@contextmanager
def ray_cluster():
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
    try:
        yield cluster
    finally:
        cluster.shutdown()


def raylets_of(engine):
    """The pid of the node that each rank is on."""
    lines = (psutil.Process(worker.pid).parents() for worker in engine.status().workers)
    return [next(parent.pid for parent in line if parent.name() == "raylet") for line in lines]


def raylet_of(node):
    return node.all_processes["raylet"][0].process.pid


@isolated
@pytest.mark.restarts
async def test_new_weights_and_a_stream_outlive_a_frozen_rank_and_the_replacement_of_a_node(
    tiny_llama, tmp_path, monkeypatch
):
    sampling = Sampling(max_tokens=120, seed=1, ignore_eos=True, logprobs=0)
    options = {"tensor_parallel_size": 3, "distributed_executor_backend": "ray", "step_timeout": 3}
    with ray_cluster() as cluster:
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        with pytest.raises(creche.StartupError, match=r"could not place 3 ranks within 2 s.*has 1 in all"):
            async with creche.open_engine(tiny_llama, placement_timeout=2, **options):
                pass

        second = cluster.add_node(**NODE)
        first = retrained(tiny_llama, tmp_path / "first", 1)
        async with creche.open_engine(first, placement_timeout=120, **options) as engine:
            old = await engine.generate([1, 2, 3], attrs.evolve(sampling, max_tokens=40))
            retired = [psutil.Process(worker.pid).parent() for worker in engine.status().workers]
            await engine.update_weights(tiny_llama)
            shutil.rmtree(first)
            await until(lambda: not any(loader.is_running() for loader in retired))

            assert set(raylets_of(engine)) == {raylet_of(cluster.head_node), raylet_of(second)}
            expected, token_ids = await engine.generate([1, 2, 3], sampling), []
            workers = [psutil.Process(worker.pid) for worker in engine.status().workers]
            ours = {*workers, *(worker.parent() for worker in workers)}

            async with engine.stream([1, 2, 3], sampling) as stream:
                token_ids += (await anext(stream)).token_ids
                os.kill(workers[1].pid, signal.SIGSTOP)
                await until(lambda: engine.status().workers[0].restarts == 1)

                await engine.pause(mode="keep")
                cluster.remove_node(second, allow_graceful=False)
                assert 0 < engine.status().requests[0].num_output_tokens < 120
                engine.resume()
                await until(lambda: not engine.is_ready)
                await trio.sleep(1)  # there is now no room for the lost ranks
                third = cluster.add_node(**NODE)
                token_ids += [token_id async for chunk in stream for token_id in chunk.token_ids]

            assert tuple(token_ids) == expected.token_ids and expected.token_ids[:40] != old.token_ids
            assert set(raylets_of(engine)) == {raylet_of(cluster.head_node), raylet_of(third)}
            workers = [psutil.Process(worker.pid) for worker in engine.status().workers]
            ours |= {*workers, *(parent for worker in workers for parent in worker.parents()[:2])}
        await until(lambda: not any(map(is_alive, ours)))


@isolated
@pytest.mark.restarts
async def test_streams_move_to_another_replica_when_a_whole_node_is_lost(tiny_llama, monkeypatch):
    sampling, prompts = Sampling(max_tokens=300, seed=1, ignore_eos=True, logprobs=0), [[1, 2], [3, 4]]
    with ray_cluster() as cluster:
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        second = cluster.add_node(**NODE)
        async with creche.open_engine(tiny_llama, data_parallel_size=2, worker_use_ray=True) as engine:
            assert set(raylets_of(engine)) == {raylet_of(cluster.head_node), raylet_of(second)}
            lost, expected = (
                raylets_of(engine).index(raylet_of(second)),
                await engine.generate(prompts, sampling),
            )
            async with engine.stream(prompts, sampling) as stream:
                await until(lambda: engine.status().requests[0].num_output_tokens > 20)
                await engine.pause(mode="keep")
                assert [replica.num_choices for replica in engine.status().replicas] == [1, 1]
                cluster.remove_node(second, allow_graceful=False)
                await until(lambda: engine.status().replicas[1 - lost].num_choices == 2)
                engine.resume()
                assert (await stream.result()).choices == expected.choices
            await until(lambda: engine.status().replicas[lost].state == "serving", patience_s=120)
            assert set(raylets_of(engine)) == {raylet_of(cluster.head_node)}


@isolated
async def test_a_cluster_that_is_not_there_is_an_error_in_bounded_time(tiny_llama, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setattr(launcher, "SLACK_S", 4)
    with trio.fail_after(30), pytest.raises(creche.StartupError, match=r"RAY_ADDRESS|127\.0\.0\.1:1"):
        async with creche.open_engine(tiny_llama, worker_use_ray=True, placement_timeout=1):
            pass
    assert not psutil.Process().children()
