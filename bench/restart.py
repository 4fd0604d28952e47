"""The longest pause in a lone stream whose worker is killed: python bench/restart.py [MODEL]"""

import os
import signal
import sys
from itertools import pairwise

import trio

import creche
from creche.bench.presets import fresh


async def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    began = trio.current_time()
    async with creche.open_engine(model, use_tqdm_on_load=False) as engine:
        print(f"cold start: {trio.current_time() - began:.2f} s")
        for _ in range(5):
            times = []
            async with engine.stream(fresh(64), creche.Sampling(max_tokens=128, ignore_eos=True)) as stream:
                async for _ in stream:
                    times.append(trio.current_time())
                    if len(times) == 64:
                        os.kill(engine.status().workers[0].pid, signal.SIGKILL)
            print(f"longest pause: {max(b - a for a, b in pairwise(times)):.2f} s")
            await trio.sleep(10)  # restarts closer together than this back off


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
