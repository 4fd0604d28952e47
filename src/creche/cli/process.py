"""Setting up and ending a process whose one job is to run an engine."""

import logging
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import click

import creche
from creche.cli.findings import current_findings
from creche.cli.logs import start_logging
from creche.engine.machine.resources import return_large_blocks_when_freed
from creche.engine.startup import assemble, open_parts

log = logging.getLogger(__name__)

# How long a busy thread may keep the interpreter lock. While one renders a template, the event loop waits this
# long after each system call. Python's default is 5 ms.
SWITCH_INTERVAL_S = 0.0003


def run_and_exit(main: Callable[[dict[str, Any]], int], values: dict[str, Any]) -> NoReturn:
    """Call `main` with the flags' values, and exit with the status that it returns."""
    in_json = values["log_format"] == "json"
    start_logging(values["log_format"])
    for notice in current_findings().notices:
        log.info("%s", notice)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    return_large_blocks_when_freed()
    try:
        code = main(values | {"use_tqdm_on_load": False} if in_json else values)
    except creche.CrecheError as error:
        if in_json:
            log.critical("%s", error)
        else:
            click.ClickException(str(error)).show()
        code = 1
    # Exit at once, since everything of ours has stopped. A normal exit would wait for any thread that is still
    # in a download or an import.
    sys.stderr.flush()
    os._exit(code)


@asynccontextmanager
async def open_own_engine(model: str, options: creche.Options) -> AsyncIterator[creche.Engine]:
    async with open_parts(model, options) as parts:
        if not (options.trust_remote_code or options.tokenizer):  # a custom tokenizer's code may need torch
            _hide_torch()
        async with assemble(parts, options) as engine:
            yield engine


def _hide_torch() -> None:
    """Make `import torch` fail in this process.

    transformers imports it, if it can, to load a tokenizer. That costs seconds and most of our memory.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it says that torch is missing
