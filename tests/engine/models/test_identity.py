"""One answer comes from one model."""

import os
import shutil
import signal

import psutil
import pytest

import creche
from creche import Sampling
from creche.engine.models.checkpoints import identity
from creche.engine.models.checkpoints.identity import unchanged

ANSWER = Sampling(max_tokens=400, temperature=0, ignore_eos=True)


def flip_a_bit(file, at=-100):
    """In place, and keeping its size and time, as `cp -p` would."""
    stat, data = file.stat(), bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_any_change_of_content_shows_and_a_faithful_copy_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "PART_BYTES", 2 * identity.READ_BYTES)
    (file := tmp_path / "weights").write_bytes(os.urandom(5 * identity.READ_BYTES + 3))
    with unchanged([str(file)], None) as known:
        pass
    for at in 0, 3 * identity.READ_BYTES, -1:
        flip_a_bit(file, at)
        with pytest.raises(creche.StartupError, match="weights has changed"), unchanged([str(file)], known):
            pass
        flip_a_bit(file, at)
    os.replace(shutil.copy(file, tmp_path / "copy"), file)
    with pytest.raises(creche.StartupError, match="while the model was loading"), unchanged([str(file)], known):
        os.replace(shutil.copy(file, tmp_path / "copy"), file)


@pytest.mark.model
@pytest.mark.restarts
@pytest.mark.parametrize("changed", [True, False])
async def test_a_stream_goes_on_after_the_loss_of_the_loader_only_on_the_same_weights(
    tiny_llama, tmp_path, changed
):
    folder, received = shutil.copytree(tiny_llama, tmp_path / "model"), []
    weights = folder / "model.safetensors"
    async with creche.open_engine(folder, max_restarts=1) as engine:
        expected = (await engine.generate("a", ANSWER)).token_ids
        os.replace(shutil.copy(weights, folder / "new"), weights)
        if changed:
            flip_a_bit(weights)
        async with engine.stream("a", ANSWER) as stream:
            received += (await anext(stream)).token_ids
            os.kill(psutil.Process(engine.status().workers[0].pid).ppid(), signal.SIGKILL)
            if changed:
                with pytest.raises(creche.EngineStoppedError):
                    await stream.result()
                assert "model.safetensors has changed" in str(await engine.wait_for_failure())
            else:
                assert (*received, *(await stream.result()).token_ids) == expected
