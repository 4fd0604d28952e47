"""creche chaos"""

from contextlib import AsyncExitStack
from typing import BinaryIO

import click
import httpx
import trio
from rich.console import Console

import creche
from creche.bench.client import BenchError
from creche.cli.signals import until_signal
from creche.fuzz.live.chaos import KILL_INTERVAL_S, Chaos, Check
from creche.fuzz.live.everything import Extras, everything_for
from creche.fuzz.live.spawn import spawn_server
from creche.fuzz.live.target import open_target


@click.command(options_metavar="[OPTIONS]")
@click.argument("words", nargs=-1, metavar="URL | --spawn MODEL [-- SERVE_FLAGS]")
@click.option(
    "--spawn", metavar="MODEL", help="Start creche on this model, and also kill and freeze its workers."
)
@click.option(
    "--time",
    "time_s",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=60,
    show_default=True,
    help="Seconds of traffic.",
)
@click.option(
    "--kill-interval",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=KILL_INTERVAL_S,
    show_default=True,
    help="With --spawn, the mean seconds between blows to a worker.",
)
@click.option("--clients", type=click.IntRange(1, 1000), default=8, show_default=True, help="Clients at once.")
@click.option("--seed", default=0, show_default=True, help="Seeds the traffic; timing still varies.")
@click.option("--model", help="The model's name. By default, the first that the server lists.")
@click.option("--api-key", help="Sent as a bearer token.")
@click.option(
    "--hogs",
    is_flag=True,
    help="First send requests that grab time or memory, a kind at a time, and time a bystander beside each.",
)
@click.option(
    "--everything",
    is_flag=True,
    help="With --spawn, also use two replicas, tenants, adapters that come and go, and a small pool and queue.",
)
@click.option(
    "--server-log",
    type=click.File("wb", lazy=False),
    help="With --spawn, write the server's log to this file, or with - to standard output.",
)
def chaos(
    words: tuple[str, ...],
    spawn: str | None,
    time_s: float,
    kill_interval: float,
    clients: int,
    seed: int,
    model: str | None,
    api_key: str | None,
    hogs: bool,
    everything: bool,
    server_log: BinaryIO | None,
) -> None:
    """Send rude traffic to an OpenAI-compatible server that you run, and check that nobody else notices."""
    if spawn is None and len(words) != 1:
        raise click.UsageError("give the URL of your server, or --spawn MODEL")
    if spawn is None and (everything or server_log):
        raise click.UsageError(f"{'--everything' if everything else '--server-log'} needs --spawn MODEL")
    console, verdicts = Console(stderr=True), list[Check]()

    async def run() -> None:
        async with AsyncExitStack() as stack:
            status = stack.enter_context(console.status("Starting"))
            extras, spawned = Extras(api_key=api_key), None
            if spawn is not None:
                if everything:
                    extras = stack.enter_context(everything_for(spawn, api_key))
                flags = [*extras.flags, *words]
                spawned = await stack.enter_async_context(spawn_server(spawn, flags, server_log))
            target = await stack.enter_async_context(
                open_target(spawned.url if spawned else words[0], model, extras.api_key)
            )
            done = Chaos(target, spawned, seed, kill_interval, extras)
            if hogs:
                status.update("Sending hogs")
                await done.send_hogs(click.echo)
            status.update(f"Sending traffic for {time_s:g} s")
            await done.run(time_s, clients)
        _report(done, everything)
        verdicts.extend(done.checks)

    try:
        # A signal must not leave our server running.
        signum = trio.run(until_signal, run) if spawn else trio.run(run)
    except (creche.StartupError, BenchError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise click.ClickException(f"{spawn or words[0]}: {str(error) or type(error).__name__}") from None
    if signum:
        raise SystemExit(128 + signum)
    if any(check.num_failures for check in verdicts):
        raise SystemExit(1)


def _report(done: Chaos, everything: bool) -> None:
    harm = f"{done.num_hang_ups} hang-ups, {done.num_kills} workers killed, {done.num_freezes} frozen"
    click.echo(f"{harm}, over {' '.join(done.routes)}")
    if everything:
        click.echo(", ".join(f"{count:.0f} {name}" for name, count in done.reached.items()))
    if trends := done.vitals.trends():
        click.echo(", ".join(f"{name} {early:.0f} -> {late:.0f}" for name, (early, late) in trends.items()))
    for check in done.checks:
        if check.num_failures:
            click.echo(
                f"FAIL  {check.name}: {check.num_failures} of {check.num_tries} did not; {check.first_failure}"
            )
        else:
            click.echo(f"PASS  {check.name} ({check.num_tries})" if check.num_tries else f"SKIP  {check.name}")
