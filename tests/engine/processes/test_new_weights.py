"""Updates of the weights on real processes. What a folder must be is in models/test_succession.py."""

import shutil
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import trio

import creche
from creche import Sampling, events
from creche.engine.processes import staging
from creche.engine.startup import assemble, open_parts
from support.checkpoints import edit_tensors, expected_logprobs, logprob_errors
from support.pooling import save_tiny_pooler
from support.retraining import retrained
from support.simulated import gather, until

pytestmark = [pytest.mark.model, pytest.mark.usefixtures("preloaded")]

SAMPLING = Sampling(max_tokens=20, seed=1, ignore_eos=True, logprobs=1)
LONG = Sampling(max_tokens=300, seed=1, ignore_eos=True, logprobs=1)
PROMPT = list(range(5, 45))


def loader_of(engine, number=0):
    return psutil.Process(engine.status().workers[number].pid).parent()


def family_of(engine):
    """The loaders and their workers. Under `preloaded` nothing else descends from the loaders' parent."""
    return set(loader_of(engine).parent().children(recursive=True))


def footprint_of(engine):
    loader = loader_of(engine)
    oom_score = Path(f"/proc/{loader.pid}/oom_score_adj").read_text()
    return len(family_of(engine)), psutil.Process().num_fds(), loader.num_threads(), oom_score


async def answer(engine, sampling=SAMPLING):
    result = await (engine.embed("some text") if engine.pooler else engine.generate(PROMPT, sampling))
    return result.tolist() if engine.pooler else result.choices, engine.status().system_fingerprint


async def fresh_answer(folder, sampling=SAMPLING, **options):
    async with creche.open_engine(folder, **options) as engine:
        return await answer(engine, sampling)


async def kill(engine, process, number=0):
    restarts = engine.status().workers[number].restarts
    process.kill()
    await until(lambda: engine.status().workers[number].restarts > restarts)


@pytest.mark.restarts
async def test_weights_pushed_into_one_folder_outlive_kills_and_leave_nothing_behind(tiny_llama, tmp_path):
    options = {
        "tensor_parallel_size": 2,
        "data_parallel_size": 2,
        "preemption_mode": "swap",
        "swap_space": 0.01,
    }
    folder, admissions = shutil.copytree(tiny_llama, tmp_path / "model"), []
    expected = await fresh_answer(retrained(tiny_llama, tmp_path / "last", 2), LONG, **options)
    async with creche.open_engine(folder, **options) as engine:
        old, _ = await answer(engine, LONG)
        before = footprint_of(engine)
        during, _ = await gather(
            partial(answer, engine, LONG), partial(engine.update_weights, retrained(tiny_llama, folder, 1))
        )
        assert during[0] == old != expected[0]
        await engine.update_weights(retrained(tiny_llama, folder, 2))
        await until(lambda: all(replica.state == "serving" for replica in engine.status().replicas))
        assert await answer(engine, LONG) == expected
        assert footprint_of(engine) == before

        await engine.drain_replica(1)
        with engine.observe(admissions.append, only=[events.Admitted]):
            async with engine.stream(PROMPT, LONG) as stream:
                await anext(stream)
                await engine.pause("keep")
                await kill(engine, psutil.Process(engine.status().workers[0].pid))
                engine.resume()
                rest = (await stream.result()).token_ids
        assert len(admissions) == 1 and rest == expected[0][0].token_ids[-len(rest) :]  # the KV was kept
        await kill(engine, loader_of(engine, 1))
        assert await answer(engine, LONG) == expected


@pytest.mark.restarts
async def test_a_replica_that_is_down_through_two_updates_comes_back_with_the_last(tiny_llama, tmp_path):
    async with creche.open_engine(tiny_llama, data_parallel_size=3, max_restarts=0) as engine:
        psutil.Process(engine.status().workers[1].pid).kill()
        loader_of(engine, 2).kill()
        await until(lambda: all(replica.state == "failed" for replica in engine.status().replicas[1:]))
        for seed in 1, 2:
            await engine.update_weights(retrained(tiny_llama, tmp_path / str(seed), seed))
        expected = await answer(engine)
        for number in 1, 2:
            engine.resume_replica(number)
            await until(lambda: engine.status().replicas[number].state == "serving")  # noqa: B023
            await engine.drain_replica(number - 1)
            assert await answer(engine) == expected
        assert len(family_of(engine)) == 6


@pytest.mark.restarts
async def test_whatever_befalls_a_standby_the_old_weights_go_on(tiny_llama, tmp_path, monkeypatch):
    async def update_with(mishap):
        """It strikes between the standby's checks and its load."""

        async def load(self, *args):
            monkeypatch.setattr(staging.Loaders, "load", real_load)
            mishap(*family_of(engine) - before)
            await self.load(*args)

        monkeypatch.setattr(staging.Loaders, "load", load)
        await engine.update_weights(folder)

    folder, real_load = retrained(tiny_llama, tmp_path / "new", 1), staging.Loaders.load
    options = creche.Options()
    async with open_parts(str(tiny_llama), options) as parts, assemble(parts, options) as engine:
        old, before = await answer(engine), family_of(engine)
        mishaps = {
            "died of signal 9.*out of memory": psutil.Process.kill,
            r"died of signal 15 \(Terminated\) as it read the weights$": psutil.Process.terminate,
            "model.safetensors changed while it was checked": lambda _: retrained(tiny_llama, folder, 2),
        }
        for message, mishap in mishaps.items():
            with pytest.raises(creche.InvalidRequestError, match=message):
                await update_with(mishap)
        with trio.CancelScope() as scope:
            await update_with(lambda standby: (standby.suspend(), scope.cancel()))
        assert scope.cancelled_caught and family_of(engine) == before

        async with parts.stage_weights(str(folder)) as staged:
            (standby,) = family_of(engine) - before
            await kill(engine, psutil.Process(engine.status().workers[0].pid))
            assert await answer(engine) == old
            standby.kill()
            await until(lambda: not standby.is_running())
            with pytest.raises(creche.InvalidRequestError, match="has died since"):
                staged.commit()
        edit_tensors(folder, **{"model.norm.weight": None})
        with pytest.raises(creche.InvalidRequestError, match=r"no tensor model\.norm\.weight"):
            await engine.update_weights(folder)
        assert await answer(engine) == old and len(family_of(engine)) == 2


async def test_a_standby_that_hangs_is_given_up_at_the_load_timeout(tiny_llama, tmp_path):
    (script := tmp_path / "loader.py").write_text("import time; time.sleep(1000)")
    command = sys.executable, "-P", str(script)
    async with open_parts(str(tiny_llama), creche.Options(load_timeout=0.5), command) as parts:
        with pytest.raises(creche.InvalidRequestError, match=r"took over 0\.5 s \(--load-timeout\)"):
            async with parts.stage_weights(str(tiny_llama)):
                pass


async def test_a_loader_that_exits_is_not_said_to_have_run_out_of_memory(tiny_llama, tmp_path):
    (script := tmp_path / "loader.py").write_text("raise SystemExit(3)")
    async with open_parts(str(tiny_llama), creche.Options(), (sys.executable, "-P", str(script))) as parts:
        with pytest.raises(
            creche.StartupError, match=r"^the loader exited with code 3 as it read the weights$"
        ):
            await parts.replicas[0].prepare_device()


@pytest.mark.parametrize("kind", ["awq", "int8", "encoder", "dummy"])
async def test_each_kind_of_model_answers_as_if_started_on_the_new_weights(
    kind, tiny_llama, tiny_awq_llama, tmp_path
):
    served = {"awq": tiny_awq_llama, "encoder": tmp_path}.get(kind, tiny_llama)
    if kind == "encoder":
        save_tiny_pooler(served)
    options = {"int8": {"quantization": "int8"}, "dummy": {"dtype": "bfloat16"}}.get(kind, {})
    folder, load_format = retrained(served, tmp_path / "new", 1), "dummy" if kind == "dummy" else "auto"
    async with creche.open_engine(served, load_format=load_format, **options) as engine:
        old, first = await answer(engine), engine.status().weights
        assert len(first.digest) == 64 and (await engine.update_weights(folder)).digest != first.digest
        new = await answer(engine)
    fresh = await fresh_answer(folder, **options)
    assert old[0] != new[0] == fresh[0]
    assert new[1] == fresh[1] or kind == "dummy"  # `--load-format` is a part of the fingerprint


async def test_a_model_on_its_code_in_transformers_matches_it_on_the_new_weights(tiny_llama, tmp_path):
    folder, prompt = retrained(tiny_llama, tmp_path / "new", 1), PROMPT[:4]
    async with creche.open_engine(tiny_llama, model_impl="transformers") as engine:
        await engine.update_weights(folder)
        result = await engine.generate(prompt, Sampling(max_tokens=1, logprobs=0, prompt_logprobs=0))
    assert logprob_errors(result, prompt, expected_logprobs(folder, prompt)).max() < 1e-3


@pytest.mark.triton
async def test_for_a_gpu_the_files_must_stay_as_they_were_checked_until_the_switch(tiny_llama, tmp_path):
    folder = retrained(tiny_llama, tmp_path / "new", 1)
    async with open_parts(str(tiny_llama), creche.Options(kernels="triton")) as parts:
        await parts.replicas[0].prepare_device()
        async with parts.stage_weights(str(folder)) as staged:
            retrained(tiny_llama, folder, 2)
            with pytest.raises(creche.InvalidRequestError, match="changed while it was checked"):
                staged.commit()
