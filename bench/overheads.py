"""What serving costs beyond the model's arithmetic: python bench/overheads.py [MODEL] [FLAG]..."""

import sys
from pathlib import Path
from statistics import median

import attrs
import trio
from compare import spread
from peers import creche_command, folder_of
from prometheus_client.parser import text_string_to_metric_families
from race import MODELS
from servers import open_server

from creche.bench.presets import fresh, single, together
from creche.engine.models.recognition import read_model_config


async def step_seconds(client):
    families = text_string_to_metric_families((await client.http.get("/metrics")).text)
    return next(family.samples[0].value for family in families if family.name == "creche:step_seconds")


async def streams(client, count, max_tokens=64):
    return await together(client, [fresh(16) for _ in range(count)], max_tokens)


async def outside_steps(client, count):
    """The share of the time, from the first request to the last token, in which the worker is in no step."""
    before = await step_seconds(client)
    run = await streams(client, count, 256 if count == 1 else 64)
    elapsed_s = max(t.chunks[-1] for t in run.timings) - min(t.sent for t in run.timings)
    return 1 - (await step_seconds(client) - before) / elapsed_s


async def top_p_cost(client, preset, num_pairs):
    sampled = attrs.evolve(client, sampling={"temperature": 1, "top_p": 0.9})
    pairs = [[(await preset(c)).tokens_per_s for c in (client, sampled)] for _ in range(num_pairs)]
    return spread([100 * (greedy / ours - 1) for greedy, ours in pairs], 1)


async def idle_share(server, seconds=10):
    def used_s():
        return sum(sum(process.cpu_times()[:2]) for process in server.family())

    before = used_s()
    await trio.sleep(seconds)
    return (used_s() - before) / seconds


async def memory(server, block_bytes):
    """Resident bytes, each page counted once; and how many of them are KV."""
    blocks = (await server.client.http.get("/status")).json()["blocks"]
    resident = sum(process.memory_full_info().pss for process in server.family())
    return resident, (blocks["held"] + blocks["cached"]) * block_bytes


async def crowd(server, count, block_bytes):
    samples = []

    async def watch():
        while True:
            await trio.sleep(1)
            samples.append(await memory(server, block_bytes))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        run = await streams(server.client, count)
        nursery.cancel_scope.cancel()
    resident, kv = map(max, zip(*samples, strict=True))
    print(f"{count} clients: {run.tokens_per_s:.0f} tokens/s, {resident >> 20} MiB resident, {kv >> 20} of KV")


async def main(model=MODELS[0], *flags):
    config = read_model_config(Path(folder_of(model)))
    block_bytes = 2 * config.num_layers * config.num_kv_heads * config.head_dim * 16 * 2
    async with open_server(creche_command(model, *flags)) as server:
        client = server.client
        print(f"Cold start to the first answer: {server.start_s:.1f} s")
        resident, _ = await memory(server, block_bytes)
        print(f"Idle: {await idle_share(server):.1%} of a core, {resident >> 20} MiB resident")
        for count in (32, 320):
            await crowd(server, count, block_bytes)
        for count in (1, 32):
            shares = [await outside_steps(client, count) for _ in range(3)]
            print(f"Outside the step, {count} streams: {median(shares):.1%}")
        print(f"top-p over greedy, %, 1 stream: {await top_p_cost(client, single, 15)}")
        print(f"top-p over greedy, %, 32 streams: {await top_p_cost(client, lambda c: streams(c, 32, 24), 9)}")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
