"""What splitting a model costs on one CPU: python bench/ranks.py [MODEL]"""

import sys
from contextlib import AsyncExitStack

import trio
from compare import spread
from peers import creche_command
from servers import open_server

from creche.bench.presets import prefill, single

SIZES = 1, 2, 4


async def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    async with AsyncExitStack() as stack:
        servers = [
            await stack.enter_async_context(open_server(creche_command(model, "-tp", size))) for size in SIZES
        ]
        for preset in single, prefill:
            rounds = [[await server.turn(preset) for server in servers] for _ in range(3)]
            for index, size in enumerate(SIZES[1:], 1):
                ratios = [rates[index] / rates[0] for rates in rounds]
                print(f"{preset.__name__}, {size} ranks over 1: {spread(ratios, 2)}")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
