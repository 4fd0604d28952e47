"""What an update of the weights costs a server's clients: python bench/update.py [MODEL [FLAG ...]]

It pushes noisy copies of the model, each into the same folder, while streams of 32 to 96 tokens come and go.
"""

import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from random import randint

import httpx
import torch
import trio
from compare import spread
from safetensors.torch import load_file, save_file
from servers import open_server

import creche
from creche.bench.presets import fresh
from creche.engine.models.checkpoints.checkpoint import find_checkpoint

NUM_UPDATES, NUM_STREAMS, QUIET_S = 5, 4, 4


def save_noisy(checkpoint, folder):
    shutil.copytree(
        checkpoint.folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    for file in checkpoint.files:
        tensors = {
            name: tensor * (1 + 0.02 * torch.randn_like(tensor)) if tensor.is_floating_point() else tensor
            for name, tensor in load_file(file).items()
        }
        save_file(tensors, folder / file.name, {"format": "pt"})


async def keep_streaming(http, streams):
    """Adds to `streams` a list for each: when it was sent, and then when each chunk came."""
    while True:
        body = {"prompt": fresh(16), "max_tokens": randint(32, 96), "ignore_eos": True, "stream": True}
        streams.append(times := [trio.current_time()])
        async with http.stream("POST", "/v1/completions", json=body) as reply:
            async for line in reply.raise_for_status().aiter_lines():
                assert not line.startswith('data: {"error"'), line
                times += [trio.current_time()] * bool(line)


def rate(streams, start, stop):
    return sum(start <= at < stop for times in streams for at in times[1:]) / (stop - start)


async def update_under_load(http, folder):
    streams = []
    async with trio.open_nursery() as nursery:
        for _ in range(NUM_STREAMS):
            nursery.start_soon(keep_streaming, http, streams)
        await trio.sleep(1 + QUIET_S)
        asked = trio.current_time()
        (await http.post("/update_weights", json={"weight_dir": str(folder)})).raise_for_status()
        done = trio.current_time()
        await trio.sleep(1)
        nursery.cancel_scope.cancel()
    held = [times for times in streams if len(times) > 1 and times[0] < done < times[1] + 0.1]
    last_old = max(times[-1] for times in streams if times not in held and times[0] < done and len(times) > 1)
    staged = min(times[0] for times in held)
    return {
        "the update takes, s": done - asked,
        "streams' speed while it is checked, as a share": rate(streams, asked, staged)
        / rate(streams, asked - QUIET_S, asked),
        "the longest wait for a first token, s": max(times[1] - times[0] for times in held),
        "from the last old token to the first new one, s": min(times[1] for times in held) - last_old,
    }


async def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", *flags):
    checkpoint, figures = find_checkpoint(model, creche.Options()), defaultdict(list)
    command = [sys.executable, "-m", "creche", "serve", model, "--no-speculation", *flags]
    async with (
        open_server(command) as server,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{server.port}", trust_env=False, timeout=None) as http,
    ):
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(NUM_UPDATES):
                save_noisy(checkpoint, Path(folder))
                for name, value in (await update_under_load(http, folder)).items():
                    figures[name].append(value)
                size = sum(process.memory_full_info().pss for process in server.family())
                print(f"{len(server.family())} processes, {size >> 20} MiB", flush=True)
    for name, values in figures.items():
        print(f"{name}: {spread(values, 2)}")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
