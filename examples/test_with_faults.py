"""Test your own trio code against the simulated engine: python examples/test_with_faults.py, or pytest."""

import trio

import creche
from creche.fuzz import Faults, open_simulated_engine, run_seeded


async def summarize(engine: creche.Engine, text: str) -> str:
    """The code under test. It promises an answer within 30 s, whatever happens."""
    try:
        return (await engine.generate(text, creche.Sampling(max_tokens=100, temperature=0), timeout=30)).text
    except creche.CrecheError:
        return "(no summary)"


async def scenario() -> None:
    faults = Faults()
    async with open_simulated_engine(wrap=faults, step_timeout=5) as engine:
        undisturbed = await summarize(engine, "some text")

        async def kill_soon() -> None:
            await trio.sleep(0.1)
            faults.kill_worker()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(kill_soon)
            assert await summarize(engine, "some text") == undisturbed
        assert engine.status().workers[0].restarts == 1

        faults.poison("bad text", "hang")
        assert await summarize(engine, "bad text") == "(no summary)"


def test_summaries_survive_faults() -> None:
    for seed in range(10):  # each seed is one order of tasks; virtual time makes the hangs free
        run_seeded(scenario, seed)


if __name__ == "__main__":
    test_summaries_survive_faults()
    print("Passed.")
