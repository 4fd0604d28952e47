"""How long abandoned prompts delay the next request: python bench/abandon.py URL

Four clients send 1,900-token prompts and hang up after 0.4 s. A 16-token prompt follows at once.
"""

import sys

import trio

from creche.bench.presets import fresh
from creche.bench.report import open_client


async def main(url: str) -> None:
    async with open_client(url) as client:
        for _ in range(5):
            with trio.move_on_after(0.4):
                async with trio.open_nursery() as nursery:
                    for _ in range(4):
                        nursery.start_soon(client.complete, fresh(1900), 16)
            timing = await client.complete(fresh(16), 4)
            print(f"first token after {timing.chunks[0] - timing.sent:.2f} s")


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
