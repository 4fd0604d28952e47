"""Groups of real worker processes, which meet in shared memory. Those on Ray and the GPU path use gloo."""

import os
import signal
import sys
from functools import partial

import psutil
import pytest
import torch
import trio

import creche
from creche import Sampling, events
from creche.engine.ipc import links
from creche.engine.machine import gpus
from creche.fuzz.live.spawn import is_alive
from support.checkpoints import save_tiny
from support.faults import open_poisoned_engine
from support.ports import listening_addresses
from support.simulated import gather, settled, until

pytestmark = pytest.mark.model

PROMPTS = [list(range(10 + 9 * row, 15 + 12 * row)) for row in range(6)]
SAMPLING = Sampling(max_tokens=8, temperature=0, logprobs=2, prompt_logprobs=0, ignore_eos=True)
ANSWERS_AT_SIZE_1 = {}


def logprobs_of(result):
    return torch.tensor([entry.logprob for entry in (*result.prompt_logprobs[1:], *result.logprobs)])


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", ["real", "tiny_mixtral", "tiny_awq_llama"])
@pytest.mark.usefixtures("preloaded")
async def test_a_group_matches_one_worker_and_is_bit_identical_in_a_crowd(
    name, size, shallow_model, tiny_mixtral, tiny_awq_llama
):
    model = {"real": shallow_model, "tiny_mixtral": tiny_mixtral, "tiny_awq_llama": tiny_awq_llama}[name]
    if name not in ANSWERS_AT_SIZE_1:
        async with creche.open_engine(model, dtype="float32") as engine:
            ANSWERS_AT_SIZE_1[name] = [await engine.generate(prompt, SAMPLING) for prompt in PROMPTS]

    async def hang_up():
        async with engine.stream([1, 2, 3], Sampling(max_tokens=50, ignore_eos=True)) as stream:
            await anext(stream)

    async def start_together():
        await until(lambda: len(engine.status().requests) == len(PROMPTS) + 1)
        engine.resume()

    options = {"num_scheduler_steps": 8, "max_num_batched_tokens": 24, "enable_prefix_caching": False}
    async with creche.open_engine(model, dtype="float32", tensor_parallel_size=size, **options) as engine:
        requests = [partial(engine.generate, prompt, SAMPLING) for prompt in PROMPTS]
        alone = [await request() for request in requests[:2]]
        await engine.pause()
        *crowded, _, _ = await gather(*requests, hang_up, start_together)
        workers = engine.status().workers
        assert [(worker.rank, worker.restarts) for worker in workers] == [(rank, 0) for rank in range(size)]
        assert listening_addresses(workers) == set()
    assert [result.choices for result in crowded[:2]] == [result.choices for result in alone]
    for ours, expected in zip(crowded, ANSWERS_AT_SIZE_1[name], strict=True):
        assert ours.token_ids == expected.token_ids
        torch.testing.assert_close(logprobs_of(ours), logprobs_of(expected), atol=3e-4, rtol=0)


@pytest.mark.restarts
async def test_streams_are_identical_whichever_rank_is_killed_or_frozen(tiny_mixtral):
    async def hurt(signum, pid):
        await until(lambda: sum(r.num_output_tokens for r in engine.status().requests) > 20)
        os.kill(pid, signum)

    before, seen = set(psutil.Process().children(recursive=True)), []
    options = {"num_gpu_blocks_override": 12, "preemption_mode": "swap", "swap_space": 0.01, "max_restarts": 99}
    async with creche.open_engine(tiny_mixtral, tensor_parallel_size=3, step_timeout=2, **options) as engine:
        sampling = Sampling(max_tokens=40, seed=1, logprobs=1, ignore_eos=True)
        requests = [partial(engine.generate, prompt, sampling) for prompt in PROMPTS]
        undisturbed = [(await request()).choices for request in requests]
        ours = set(psutil.Process().children(recursive=True)) - before
        blows = [(signum, rank, False) for signum in (signal.SIGKILL, signal.SIGSTOP) for rank in range(3)]
        for count, (signum, rank, loader) in enumerate([*blows, (signal.SIGKILL, 1, True)], 1):
            old = [psutil.Process(worker.pid) for worker in engine.status().workers]
            with engine.observe(seen.append):
                *results, _ = await gather(
                    *requests, partial(hurt, signum, old[rank].ppid() if loader else old[rank].pid)
                )
            assert [result.choices for result in results] == undisturbed
            assert {worker.restarts for worker in engine.status().workers} == {count}
            assert not any(map(is_alive, old))

        os.kill(engine.status().workers[2].pid, signal.SIGKILL)  # an idle rank is missed too
        await until(lambda: engine.status().workers[2].restarts == count + 1)
        await settled(engine)
        assert len(set(psutil.Process().children(recursive=True)) - before) == len(ours)
        ours |= set(psutil.Process().children(recursive=True)) - before
    assert not any(map(is_alive, ours))
    assert any(event.swapped for event in seen if isinstance(event, events.Preempted))
    failures = [event.detail for event in seen if isinstance(event, events.DeviceFailed)]
    assert failures[:3] == [f"the worker of rank {rank} died of signal 9 (Killed)" for rank in range(3)]


@pytest.mark.usefixtures("preloaded")
@pytest.mark.restarts
async def test_a_request_that_crashes_a_later_rank_fails_alone(tiny_llama):
    async def poison():
        with pytest.raises(creche.GenerationError):
            await engine.generate([1, 262, 2], Sampling(max_tokens=5))

    options, seen = creche.Options(tensor_parallel_size=2), []
    async with open_poisoned_engine(tiny_llama, options, "follower") as engine:
        others = [partial(engine.generate, prompt, SAMPLING) for prompt in PROMPTS]
        expected = await gather(*others)
        with engine.observe(seen.append):
            *results, _ = await gather(*others, poison)
    assert [result.choices for result in results] == [result.choices for result in expected]
    assert {event.kind for event in seen if isinstance(event, events.DeviceFailed)} == {"out of memory"}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"tensor_parallel_size": 7}, "at most 6 ways"),
        ({"tensor_parallel_size": 4}, "needs 4 GPUs, and this machine shows 2"),
        ({"tensor_parallel_size": 2, "distributed_executor_backend": "uni"}, "uni runs one rank"),
        ({"worker_use_ray": True, "distributed_executor_backend": "mp"}, "cannot be combined"),
        ({"worker_use_ray": True}, r"pip install 'creche\[ray\]'"),
        ({"tensor_parallel_size": 2, "device": "cpu", "num_gpu_blocks_override": 10**11}, "not enough memory"),
    ],
)
async def test_a_group_that_cannot_run_is_refused(tiny_llama, monkeypatch, options, message):
    monkeypatch.setattr(gpus, "find_gpus", lambda limit: [gpus.Gpu("card", 9, 0, 0)] * 2)
    monkeypatch.setitem(sys.modules, "ray", None)
    before = psutil.Process().children(recursive=True)
    with trio.fail_after(120), pytest.raises(creche.StartupError, match=message):
        async with creche.open_engine(tiny_llama, **options):
            pass
    assert psutil.Process().children(recursive=True) == before


async def test_a_model_on_its_own_code_cannot_be_split(tmp_path):
    with pytest.raises(creche.StartupError, match="needs --tensor-parallel-size 1"):
        async with creche.open_engine(save_tiny(tmp_path, "gemma2"), tensor_parallel_size=2):
            pass


def test_a_link_drops_a_stranger_and_admits_who_knows_the_secret():
    with links.listen(links.LOOPBACK) as door:
        address = links.LOOPBACK, links.port_of(door)
        with links.dial(*address, "wrong") as stranger, links.dial(*address, "right") as friend:
            with links.admit(door, "right", 5) as admitted:
                assert (admitted.getpeername(), stranger.recv(1)) == (friend.getsockname(), b"")
            with pytest.raises(TimeoutError):
                links.admit(door, "right", 0.01)
