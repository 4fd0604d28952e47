"""creche fuzz"""

import itertools
import signal
import time
from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING

import click
from rich.console import Console

from creche.engine.machine.resources import available_cores
from creche.fuzz.simulator.incidents import SCENARIOS

if TYPE_CHECKING:
    from creche.fuzz.simulator.campaign import Case, Tally


@click.command()
@click.option("--seeds", type=click.IntRange(1), help="How many seeds to run.  [default: 100, or until --time]")
@click.option("--time", "time_s", type=click.FloatRange(0, min_open=True), help="Stop after this many seconds.")
@click.option("--start", type=int, default=0, show_default=True, help="The first seed.")
@click.option("--jobs", type=click.IntRange(1, 1024), help="Processes to use.  [default: one per core]")
@click.option("--scenario", type=click.Choice(list(SCENARIOS)), help="Run this one instead of the random mix.")
@click.option(
    "--checkpoints", is_flag=True, help="Cancel small scenarios at each of their checkpoints in turn."
)
@click.option("--replay", type=int, metavar="SEED", help="Run one seed and print its timeline.")
@click.option("--only", metavar="NAMES", help="With --replay: keep only these clients and events.")
@click.option("--cancel", type=(str, int), metavar="NAME TURN", help="With --replay: cancel NAME at this turn.")
def fuzz(
    seeds: int | None,
    time_s: float | None,
    start: int,
    jobs: int | None,
    scenario: str | None,
    checkpoints: bool,
    replay: int | None,
    only: str | None,
    cancel: tuple[str, int] | None,
) -> None:
    """Test the real engine in a simulated world, with faults. One seed replays any failure."""
    from creche.fuzz.simulator.campaign import Case, Tally

    if scenario and checkpoints:
        raise click.UsageError("--checkpoints runs scenarios of its own: leave out --scenario")
    if replay is not None:
        names = None if only is None else tuple(filter(None, only.split(",")))
        return _replay(Case(seed=replay, incident=scenario, small=checkpoints, only=names, cancel=cancel))
    if only is not None or cancel:
        raise click.UsageError("--only and --cancel go with --replay")

    seeds = seeds or (None if time_s else 4 if checkpoints else 100)
    numbers = itertools.islice(itertools.count(start), seeds)
    cases = (Case(seed, incident=scenario, small=checkpoints) for seed in numbers)
    total = Tally()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(cases, jobs or available_cores(), time_s, total)
    except* KeyboardInterrupt:
        if total.num_seeds:
            _summarize(total)
        raise click.Abort from None
    return _summarize(total)


def _run(cases: Iterable["Case"], num_jobs: int, time_s: float | None, total: "Tally") -> None:
    from creche.fuzz.simulator.campaign import run_cases

    reported = began = time.monotonic()
    console = Console(stderr=True)
    with console.status("Starting") as status, closing(run_cases(cases, num_jobs)) as tallies:
        for tally in tallies:
            total.add(tally)
            now = time.monotonic()
            progress = f"{total.num_seeds:,} seeds, {total.num_requests:,} requests, {now - began:.0f} s"
            status.update(progress)
            if not console.is_terminal and now > reported + 10:
                console.print(progress, highlight=False)
                reported = now
            if total.failure or (time_s and now > began + time_s):
                break


def _summarize(total: "Tally") -> None:
    from creche.fuzz.simulator.campaign import shrink
    from creche.fuzz.simulator.journal import SITUATIONS

    for situation in SITUATIONS:
        click.echo(f"{total.reached[situation] or 'never':>9}  {situation}")
    click.echo(
        f"{total.num_seeds:,} seeds, {total.num_runs:,} runs, {total.num_requests:,} requests and "
        f"{total.num_steps:,} steps. On each core: {60 * total.num_requests / total.cpu_s:,.0f} requests a "
        f"minute, {total.num_steps / total.cpu_s:,.0f} steps a second."
    )
    if total.failure is None:
        click.echo("No violation.")
        return
    click.echo(f"VIOLATION in seed {total.failure[0].seed}: {total.failure[1].rule}. Shrinking it...")
    case, violation = shrink(*total.failure)
    scenario = case.scenario()
    click.echo(
        f"{violation.detail}\nIt takes {len(scenario.clients)} clients and {len(scenario.events)} events:"
    )
    click.echo(f"  {case.command()}")
    raise SystemExit(1)


def _replay(case: "Case") -> None:
    from creche.fuzz.simulator.campaign import ENGINE
    from creche.fuzz.simulator.world import run_scenario

    scenario = case.scenario()
    unknown = set(case.only or ()) - set(scenario.names)
    if case.cancel and case.cancel[0] not in (ENGINE, *(client.name for client in scenario.clients)):
        unknown.add(case.cancel[0])
    if unknown:
        raise click.UsageError(f"seed {case.seed} has no {', '.join(sorted(unknown))}")
    outcome = run_scenario(scenario, timeline=True)
    click.echo(", ".join(f"{name}={value}" for name, value in (scenario.options | scenario.hardware).items()))
    click.echo("\n".join(["  tick", *(outcome.timeline or ())]))
    verdict = f"VIOLATION: {outcome.violation.rule}" if outcome.violation else "No violation."
    click.echo(f"Trace {outcome.trace_hash:08x}, {outcome.num_turns} turns. {verdict}")
    if outcome.violation:
        raise SystemExit(1)
