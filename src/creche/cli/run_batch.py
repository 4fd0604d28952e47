"""creche run-batch"""

import re
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import click
import trio

import creche
from creche.batch.errors import BatchError
from creche.batch.input import open_input
from creche.batch.options import BatchOptions
from creche.batch.origin import Origin, model_digest, settings_digest
from creche.batch.output import open_output
from creche.cli.flags import GROUPS, Dialect, model_command, values_for
from creche.cli.process import open_own_engine, run_and_exit
from creche.cli.signals import until_signal
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.http.options import ServerOptions

ALL_FAILED = 3  # an exit status
SERVER_FLAGS = (
    *("--host", "--port", "--url", "--root-path", "--allowed-origins", "--api-key", "--admin-key", "--tenants"),
    *("--ssl-certfile", "--ssl-keyfile", "--shutdown-timeout", "--read-timeout", "--write-timeout"),
    "--max-stored-bytes",
)
DIALECT = Dialect(
    groups=(BatchOptions, *GROUPS),
    aliases={"-i": "--input-file", "-o": "--output-file", "--output": "--output-file"},
    idle=dict.fromkeys(SERVER_FLAGS, "a batch has no clients")
    | {"--output-tmp-dir": "rows go straight to the output file"},
    lacking={"--enable-metrics": "a metrics server during a batch"},
    defaults={"disable_log_requests": True},
)


@partial(model_command, dialect=DIALECT)
def run_batch(model: str, **values: Any) -> None:
    """Answer a file of requests in OpenAI's batch format with MODEL.

    If it is stopped in any way, run it again, and it goes on where it was.
    """
    files = BatchOptions(**values_for(BatchOptions, values))
    paths = _path("-i", files.input_file), _path("-o", files.output_file)
    try:
        run_and_exit(partial(_run_batch, model, *paths), values)
    except KeyboardInterrupt:  # before the event loop has taken the signals over
        sys.exit(128 + signal.SIGINT)


def _path(flag: str, given: str | None) -> Path:
    if not given:
        raise click.UsageError("name both files, as in: -i requests.jsonl -o answers.jsonl")
    if given == "-" or re.match(r"\w+://", given):
        raise click.UsageError(f"{flag} takes a file on this machine, not a URL or a stream")
    return Path(given).expanduser()


def _run_batch(model: str, input_path: Path, output_path: Path, values: dict[str, Any]) -> int:
    from creche.batch.run import run_lines
    from creche.cli.progress import Progress
    from creche.http.garbage import settle_collector
    from creche.http.service import Service
    from creche.http.tracing import open_tracing

    options = creche.Options(**values_for(creche.Options, values))
    # No line can know the id of another's response, so storing them would only take memory.
    server = attrs.evolve(ServerOptions(**values_for(ServerOptions, values)), max_stored_bytes=0)
    service = Service(model, server)

    async def run() -> None:
        async with (
            open_tracing(server.otlp_traces_endpoint) as service.tracing,
            open_own_engine(model, options) as engine,
        ):
            settle_collector()
            with progress.watching(engine, may_draw=server.log_format == "text") as on_row:
                await run_lines(service, engine, source, output, origin, on_row)

    with open_input(input_path, server.max_body_bytes) as source, open_output(output_path, source) as output:
        origin = Origin(
            source.digest,
            model_digest(find_checkpoint(model, options), options),
            settings_digest(service.model_names, options, server),
        )
        output.resume(origin)
        progress = Progress(output, source.num_requests)
        try:
            signum = trio.run(until_signal, run) if output.num_rows < source.num_requests else None
        except BatchError:
            progress.summarize()
            raise
        progress.summarize()
    if signum:
        return 128 + signum
    return ALL_FAILED if 0 < output.num_failed == output.num_rows else 0
