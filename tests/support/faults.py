"""What the tests of a failing device share."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path

import creche
from creche import Sampling
from creche.engine.startup import assemble, open_parts

POISONED_LOADER = sys.executable, "-P", str(Path(__file__).with_name("poisoned_loader.py"))
ANSWER = Sampling(max_tokens=40, temperature=0, ignore_eos=True)
LONG = Sampling(max_tokens=200, temperature=0, ignore_eos=True)


async def attempt(engine, prompt, sampling=ANSWER, **terms):
    try:
        return (await engine.generate(prompt, sampling, **terms)).token_ids
    except creche.CrecheError as error:
        return type(error)


def restarts(engine):
    return engine.status().workers[0].restarts


@asynccontextmanager
async def open_poisoned_engine(model, options, effect):
    """An engine on real workers, in which a poison request has this effect of poisoned_loader.py."""
    async with (
        open_parts(str(model), options, (*POISONED_LOADER, effect)) as parts,
        assemble(parts, options) as engine,
    ):
        yield engine
