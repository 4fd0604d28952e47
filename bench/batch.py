"""`creche run-batch`, for docs/batch.md.

python bench/batch.py speed [MODEL]: its output tokens a second, over those of `creche bench`'s `batch32`.
python bench/batch.py memory [LINES]: its resident memory as a long file goes by, on the simulated engine.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import psutil
import trio
import trio.testing
from compare import spread
from peers import creche_command
from servers import open_server

from creche.batch.input import open_input
from creche.batch.origin import Origin
from creche.batch.output import open_output
from creche.batch.run import run_lines
from creche.bench.presets import batch32, fresh
from creche.fuzz import open_simulated_engine
from creche.http.garbage import settle_collector
from creche.http.options import ServerOptions
from creche.http.service import Service

NUM_RUNS = 5


def save(path, bodies):
    with path.open("w") as file:
        for number, body in enumerate(bodies):
            line = {"custom_id": str(number), "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)


async def run_batch32(model):
    """The rate in the command's summary, which counts from when the model has loaded."""
    sampling = {"max_tokens": 64, "temperature": 0, "ignore_eos": True}
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, "in"), ({"prompt": fresh(64), **sampling} for _ in range(32)))
        command = creche_command(model, "-i", f"{folder}/in", "-o", f"{folder}/out", "--log-format", "json")
        command[command.index("serve")] = "run-batch"
        summary = json.loads((await trio.run_process(command, capture_stderr=True)).stderr.splitlines()[-1])
    return summary["num_tokens"] / summary["duration_s"]


async def speed(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    ratios = []
    async with open_server(creche_command(model)) as server:
        await server.turn(batch32)  # to warm it up
        for seed in range(NUM_RUNS):
            random.seed(seed)
            served = await server.turn(batch32)
            random.seed(seed)
            ratios.append((batched := await run_batch32(model)) / served)
            print(f"{batched:.0f} tokens/s in a batch, and {served:.0f} from the server", flush=True)
    print(spread(ratios, 2))


async def memory(num_lines=1_000_000):
    def report():
        if output.num_rows % (int(num_lines) // 10) == 0:
            print(
                f"{output.num_rows:,} lines: {psutil.Process().memory_info().rss / 2**20:.1f} MiB", flush=True
            )

    service = Service("m", ServerOptions(disable_log_requests=True))
    with tempfile.TemporaryDirectory() as folder:
        # Nine lines in ten are refused for streaming, or a million would take most of an hour.
        bodies = ({"prompt": str(n), "max_tokens": 1, "stream": n % 10 > 0} for n in range(int(num_lines)))
        save(Path(folder, "in"), bodies)
        with open_input(Path(folder, "in"), 1024) as source, open_output(Path(folder, "out"), source) as output:
            async with open_simulated_engine() as engine:
                settle_collector()
                await run_lines(service, engine, source, output, Origin(source.digest, "", ""), report)
    print(f"{output.num_rows:,} rows, of which {output.num_failed} failed")


if __name__ == "__main__":
    if sys.argv[1:2] == ["memory"]:
        trio.run(memory, *sys.argv[2:], clock=trio.testing.MockClock(autojump_threshold=0))
    else:
        trio.run(speed, *sys.argv[2:])
