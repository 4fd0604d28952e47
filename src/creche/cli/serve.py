"""creche serve"""

import gc
import logging
import os
import signal
import sys
from typing import Any

import click
import trio

import creche
from creche.cli import vllm_flags
from creche.cli.flags import model_command, values_for
from creche.cli.logs import start_logging
from creche.http.options import ServerOptions

log = logging.getLogger(__name__)


@model_command
def serve(model: str, **values: Any) -> None:
    """Serve MODEL, a Hugging Face name or a folder, through an OpenAI-compatible API."""
    in_json, code = values["log_format"] == "json", 0
    start_logging(values["log_format"])
    if in_json:
        values["use_tqdm_on_load"] = False
    for name in vllm_flags.accepted():
        log.info("%s makes no difference in creche", name)
    try:
        options = ServerOptions(**values_for(ServerOptions, values))
        trio.run(_serve, model, options, values_for(creche.Options, values))
    except creche.CrecheError as error:
        if in_json:
            log.critical("%s", error)
        else:
            click.ClickException(str(error)).show()
        code = 1
    # Everything of ours has stopped. A normal exit would wait for a download or an import in its thread.
    sys.stderr.flush()
    os._exit(code)


async def _serve(model: str, options: ServerOptions, engine_options: dict[str, Any]) -> None:
    from creche.http import server
    from creche.http.service import Service

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        await server.serve(
            Service(model, options),
            creche.open_engine(model, **engine_options),
            signals.__anext__,
            # Otherwise each full collection walks all that transformers imported, and every stream pauses.
            on_ready=lambda url: gc.freeze(),
        )
