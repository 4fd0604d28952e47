"""Real faults of CUDA, which surface later than the call that caused them."""

from functools import partial

import pytest

import creche
from creche import Sampling, events
from support import ON_GPU
from support.faults import open_poisoned_engine
from support.simulated import gather, settled

pytestmark = [
    pytest.mark.triton,
    pytest.mark.model,
    pytest.mark.restarts,
    pytest.mark.skipif(not ON_GPU, reason="needs CUDA"),
]


@pytest.mark.parametrize(
    "effect, kind", [("stray", "crash"), ("allocate", "out of memory"), ("stall", "timeout")]
)
async def test_a_request_that_breaks_the_gpu_fails_alone(tiny_llama, effect, kind):
    async def poison():
        with pytest.raises(creche.GenerationError):
            await engine.generate([262, 1, 2], Sampling(max_tokens=30, ignore_eos=True))

    options = creche.Options(
        device="cuda", num_gpu_blocks_override=64, step_timeout=2 if effect == "stall" else 60
    )
    async with open_poisoned_engine(tiny_llama, options, effect) as engine:
        sampling, failures = Sampling(max_tokens=60, seed=1, ignore_eos=True, logprobs=1), []
        others = [partial(engine.generate, [i] * 5, sampling) for i in range(3)]
        expected = await gather(*others)
        with engine.observe(failures.append, only=[events.DeviceFailed]):
            *results, _ = await gather(*others, poison)
        await settled(engine)
    assert results == expected
    assert {failure.kind for failure in failures} == {kind}
