"""Helpers for tests of the engine on the simulated device."""

import trio
import trio.testing

from creche.engine.device.protocol import Recipe, Step
from creche.fuzz import solo_tokens
from creche.fuzz.simulator.model import EOS
from creche.fuzz.simulator.tunings import pieces_of, tuning_of


def solo(prompt, sampling, choice=0, *, weights=0, adapter=None):
    """The tokens that this request must get, worked out without the engine."""
    prompt = list(prompt.encode()) if isinstance(prompt, str) else prompt
    stops = () if sampling.ignore_eos else (EOS,)
    temperature = 1.0 if sampling.temperature is None else sampling.temperature
    length = len(prompt) + sampling.max_tokens
    recipe = Recipe(
        seed=sampling.seed, choice=choice, temperature=temperature, stop_token_ids=stops, max_length=length
    )
    return tuple(solo_tokens(prompt, recipe, tuning_of(weights, pieces_of(adapter) if adapter else ())))


class Tap:
    """Wraps a device to record its traffic, and to hold back its answers while `gate` is unset."""

    def __init__(self):
        self.commands = []
        self.answers = []
        self.gate = trio.Event()
        self.gate.set()

    def __call__(self, device):
        self.device, self.info = device, device.info
        return self

    @property
    def steps(self):
        return [command for command in self.commands if isinstance(command, Step)]

    async def send(self, command):
        self.commands.append(command)
        await self.device.send(command)

    async def receive(self):
        answer = await self.device.receive()
        await self.gate.wait()
        self.answers.append(answer)
        return answer


async def until(condition, patience_s=60):
    """Looks at every tick of virtual time. In real time, a long wait looks less often."""
    began, is_virtual = trio.current_time(), isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock)
    with trio.fail_after(patience_s):
        while not condition():
            slack_s = 0 if is_virtual else min((trio.current_time() - began) / 200, 0.01)
            await trio.sleep(1 / 1024 + slack_s)


async def settled(engine):
    """Wait until the engine holds nothing, which fails if something has leaked."""

    def empty():
        status = engine.status()
        return not (status.requests or status.blocks.held or status.swap_blocks.held)

    await until(empty)


async def gather(*calls):
    results = [None] * len(calls)

    async def run(index):
        results[index] = await calls[index]()

    async with trio.open_nursery() as nursery:
        for index in range(len(calls)):
            nursery.start_soon(run, index)
    return results
