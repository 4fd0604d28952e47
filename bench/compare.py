"""Compare running servers: python bench/compare.py creche=URL llama.cpp=URL [--runs N] [--preset NAME]...

The servers take turns within each round, so that the machine's moods fall on all alike. A ratio is the
first server's speed over another's in the same round.
"""

from contextlib import AsyncExitStack
from statistics import median

import click
import trio

from creche.bench.presets import PRESETS
from creche.bench.report import open_client


def spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


async def compare(urls: dict[str, str], presets: list[str], runs: int) -> None:
    ours, *peers = urls
    print("| preset |", " | ".join([*urls, *(f"{ours} / {peer}" for peer in peers)]), "|")
    print("|---" * (len(urls) + len(peers) + 1) + "|")
    async with AsyncExitStack() as stack:
        clients = {name: await stack.enter_async_context(open_client(url)) for name, url in urls.items()}
        for preset in presets:
            rates: dict[str, list[float]] = {name: [] for name in urls}
            for _ in range(runs):
                for name, client in clients.items():
                    rates[name].append((await PRESETS[preset](client)).tokens_per_s)
            ratios = [[a / b for a, b in zip(rates[ours], rates[peer], strict=True)] for peer in peers]
            cells = [spread(some, 0) for some in rates.values()] + [spread(some, 2) for some in ratios]
            print(f"| {preset} |", " | ".join(cells), "|", flush=True)


@click.command(help=__doc__)
@click.argument("servers", nargs=-1, required=True)
@click.option("--preset", "presets", multiple=True, default=["single", "prefill", "batch32", "shared16"])
@click.option("--runs", default=5)
def main(servers: list[str], presets: list[str], runs: int) -> None:
    trio.run(compare, dict(server.split("=", 1) for server in servers), presets, runs)


if __name__ == "__main__":
    main()
