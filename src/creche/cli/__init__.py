"""The command line. Each command imports what is slow only when it runs, so that --help is quick."""

import click

from creche.cli.bench import bench
from creche.cli.chaos import chaos
from creche.cli.chat import chat
from creche.cli.doctor import doctor
from creche.cli.fuzz import fuzz
from creche.cli.run_batch import run_batch
from creche.cli.serve import serve
from creche.engine.version import VERSION


@click.group(name="creche", context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION)
def main() -> None:
    """An LLM serving engine that no request can leak, hang or kill."""


main.add_command(serve)
main.add_command(run_batch)
main.add_command(chat)
main.add_command(doctor)
main.add_command(bench)
main.add_command(fuzz)
main.add_command(chaos)
