"""creche bench"""

from typing import IO

import attrs
import click
import httpx
import msgspec
import trio
from rich.console import Console
from rich.table import Table

from creche.bench.client import BenchError
from creche.bench.presets import PRESETS
from creche.bench.report import Percentiles, Summary, open_client, summarize

DEFAULT_PRESETS = ("single", "prefill", "batch32", "shared16")


@click.command()
@click.argument("url")
@click.option(
    "--preset",
    "presets",
    type=click.Choice(list(PRESETS)),
    multiple=True,
    default=DEFAULT_PRESETS,
    show_default=True,
    help="A workload to run. May be repeated.",
)
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="Runs of each workload.")
@click.option("--model", help="The model's name. By default, the first that the server lists.")
@click.option("--api-key", help="Sent as a bearer token.")
@click.option(
    "--json",
    "json_file",
    type=click.File("w", lazy=False),
    is_flag=False,
    flag_value="-",
    help="Also write the results as JSON: to this file, or with none to standard output.",
)
def bench(
    url: str,
    presets: tuple[str, ...],
    runs: int,
    model: str | None,
    api_key: str | None,
    json_file: IO[str] | None,
) -> None:
    """Measure the speed and latency of the OpenAI-compatible server at URL."""
    progress = Console(stderr=True)

    async def measure() -> tuple[str, list[Summary]]:
        summaries = []
        async with open_client(url, model, api_key) as client:
            for preset in presets:
                with progress.status(f"Running {preset}"):
                    summaries.append(summarize(preset, [await PRESETS[preset](client) for _ in range(runs)]))
        return client.model, summaries

    try:
        name, summaries = trio.run(measure)
    except* (BenchError, httpx.HTTPError, httpx.InvalidURL) as group:
        error = group.exceptions[0]
        raise click.ClickException(f"{url}: {str(error) or type(error).__name__}") from None

    json_on_stdout = json_file is not None and json_file.name == "<stdout>"
    (progress if json_on_stdout else Console()).print(_table(summaries))
    if json_file is not None:
        report = msgspec.json.encode({"url": url, "model": name, "presets": summaries})
        click.echo(msgspec.json.format(report).decode(), json_file)


def _table(summaries: list[Summary]) -> Table:
    def spell(times: Percentiles | None) -> str:
        return (
            " / ".join(f"{ms:.0f}" if ms >= 100 else f"{ms:.1f}" for ms in attrs.astuple(times))
            if times
            else ""
        )

    notes = [f"{s.preset}: {name} {value:.3g}" for s in summaries for name, value in s.details.items()]
    table = Table("preset", box=None, caption="\n".join(notes), caption_justify="left")
    for title in (
        "tokens/s",
        "range",
        "first token, ms\np50 / p90 / p99",
        "between tokens, ms\np50 / p90 / p99",
    ):
        table.add_column(title, justify="right")
    for s in summaries:
        spread = f"{min(s.runs):.0f}-{max(s.runs):.0f}"
        table.add_row(
            s.preset, f"{s.tokens_per_s:.1f}", spread, spell(s.first_token_ms), spell(s.between_tokens_ms)
        )
    return table
