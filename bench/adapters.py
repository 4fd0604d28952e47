"""What LoRA adapters cost: python bench/adapters.py [MODEL] [DTYPE]

One engine serves the same prompts with adapters and without, in turns. The adapters are random, of rank 16, on
every projection. Then a stream runs beside the loading and first use of another.
"""

import sys
import tempfile
from functools import partial
from itertools import cycle, pairwise
from pathlib import Path
from statistics import median

import torch
import trio
from compare import spread
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import creche
from creche.bench.presets import fresh

NUM_ADAPTERS, NUM_LOADS = 8, 5


def save_adapters(model, root):
    config = LoraConfig(r=16, target_modules="all-linear")
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for number in range(NUM_ADAPTERS + NUM_LOADS):
        for name, weight in tuned.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.01)
        tuned.save_pretrained(root / str(number), save_embedding_layers=False)
        yield root / str(number)


async def follow(engine, prompt, max_tokens, adapter, times):
    async with engine.stream(
        prompt, creche.Sampling(max_tokens=max_tokens, ignore_eos=True), adapter=adapter
    ) as stream:
        async for _ in stream:
            times.append(trio.current_time())


async def single(engine, names):
    """The decode rate of one stream."""
    await follow(engine, fresh(64), 96, names[0], times := [])
    return 95 / (times[-1] - times[0])


async def prefill(engine, names):
    began = trio.current_time()
    await follow(engine, fresh(1024), 1, names[0], times := [])
    return 1024 / (times[0] - began)


async def batch32(engine, names):
    """Output tokens a second, prompts included."""
    began = trio.current_time()
    async with trio.open_nursery() as nursery:
        for _, name in zip(range(32), cycle(names)):
            nursery.start_soon(follow, engine, fresh(64), 64, name, [])
    return 32 * 64 / (trio.current_time() - began)


async def beside(engine, work):
    """In ms: a stream's longest pause while `work` runs, its usual pause, and the time that `work` took."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(follow, engine, fresh(64), 2000, None, times := [])
        await trio.sleep(0.5)
        num_before, began = len(times), trio.current_time()
        await work()
        took_s = trio.current_time() - began
        await trio.sleep(0.05)
        nursery.cancel_scope.cancel()
    pauses = [1000 * (b - a) for a, b in pairwise(times)]
    return max(pauses[num_before - 1 :]), median(pauses[: num_before - 1]), 1000 * took_s


async def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", dtype="auto"):
    async def load_and_use(folder):
        await engine.load_adapter("new", folder, replace=True)
        await follow(engine, fresh(1), 1, "new", [])

    with tempfile.TemporaryDirectory() as root:
        folders = list(save_adapters(model, Path(root)))
        named = {f"adapter-{number}": folders.pop() for number in range(NUM_ADAPTERS)}
        options = {"enable_lora": True, "lora_modules": named, "max_loras": NUM_ADAPTERS, "dtype": dtype}
        async with creche.open_engine(model, use_tqdm_on_load=False, speculation=False, **options) as engine:
            await batch32(engine, list(named))  # fills the slots
            for workload, num_rounds in (single, 9), (prefill, 5), (batch32, 5):
                rounds = [
                    [await workload(engine, names) for names in (list(named), [None])]
                    for _ in range(num_rounds)
                ]
                tuned, plain = (median(rates) for rates in zip(*rounds, strict=True))
                ratios = spread([a / b for a, b in rounds], 2)
                print(
                    f"{workload.__name__}: {ratios} of the base model; {tuned:.0f} and {plain:.0f} tokens/s",
                    flush=True,
                )
            loads = [await beside(engine, partial(load_and_use, folder)) for folder in folders]
            longest, usual, took = (spread(values, 0) for values in zip(*loads, strict=True))
            print(
                f"loading to first token: {took} ms; a bystander's longest pause {longest} ms, usually {usual}"
            )


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
