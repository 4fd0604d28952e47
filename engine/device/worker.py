"""The worker's loop. It reads its socket between steps, so a command waits for at most the one running."""

import time
from collections.abc import Callable
from typing import NoReturn, cast

from creche.engine.device import wire
from creche.engine.device.backlog import Backlog
from creche.engine.device.protocol import Command, Copied, Copy, StepResult
from creche.engine.device.runner import Runner


def serve(engine: wire.BlockingChannel, make_runner: Callable[[], Runner]) -> NoReturn:
    runner = make_runner()
    engine.send(runner.warm_up())
    backlog = Backlog()
    while True:
        for command in engine.receive(wait=not backlog):
            backlog.accept(cast(Command, command))
        if not backlog:
            continue
        job = backlog.take()
        if isinstance(job, Copy):
            runner.copy(job)
            engine.send(Copied())
        else:
            began = time.perf_counter()
            results = runner.run(job) if job else []
            backlog.record(results)
            engine.send(StepResult(tuple(results), time.perf_counter() - began))
