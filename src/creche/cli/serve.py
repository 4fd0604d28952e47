"""creche serve"""

import signal
from typing import Any

import trio

import creche
from creche.cli.flags import model_command, values_for
from creche.cli.process import open_own_engine, run_and_exit
from creche.http.options import ServerOptions


@model_command
def serve(model: str, **values: Any) -> None:
    """Serve MODEL, a Hugging Face name or a folder, through an OpenAI-compatible API."""
    run_and_exit(lambda settled: trio.run(_serve, model, settled), values)


async def _serve(model: str, values: dict[str, Any]) -> int:
    from creche.http import server
    from creche.http.garbage import settle_collector
    from creche.http.service import Service

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        await server.serve(
            Service(model, ServerOptions(**values_for(ServerOptions, values))),
            open_own_engine(model, creche.Options(**values_for(creche.Options, values))),
            signals.__anext__,
            on_ready=lambda url: settle_collector(),
        )
    return 0
