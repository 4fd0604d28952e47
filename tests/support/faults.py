"""What the tests of a failing device share."""

import creche
from creche import Sampling

ANSWER = Sampling(max_tokens=40, temperature=0, ignore_eos=True)
LONG = Sampling(max_tokens=200, temperature=0, ignore_eos=True)


async def attempt(engine, prompt, sampling=ANSWER, **terms):
    try:
        return (await engine.generate(prompt, sampling, **terms)).token_ids
    except creche.CrecheError as error:
        return type(error)


def restarts(engine):
    return engine.status().workers[0].restarts
