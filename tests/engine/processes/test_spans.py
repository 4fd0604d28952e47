"""Windows and recurrent states on real workers, through all that can happen to a request."""

import os
import signal
from functools import partial

import pytest
import torch

import creche
from creche import Sampling, events
from support.checkpoints import GEMMA4, expected_logprobs, save_tiny
from support.qwen3_5 import MOE, save_qwen3_5
from support.simulated import gather, settled, until

pytestmark = pytest.mark.model

MODELS = {
    "gemma4": partial(save_tiny, model_type="gemma4_text", **GEMMA4),
    "qwen3_5": save_qwen3_5,
    "qwen3_5_moe": partial(save_qwen3_5, model_type=MOE),
}
SHARED = torch.randint(256, (100,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [[*SHARED, *[n, 5, 6] * 7] for n in range(3)]
# With so few tokens to choose from, an answer repeats itself in part, so drafts are both kept and rejected.
SAMPLING = Sampling(max_tokens=300, seed=0, logprobs=0, ignore_eos=True, logit_bias={5: 13, 6: 9})


@pytest.mark.parametrize("name, ranks", [("gemma4", 2), ("qwen3_5", 1), ("qwen3_5_moe", 2)])
@pytest.mark.usefixtures("preloaded")
@pytest.mark.restarts
async def test_no_bit_changes_with_drafts_cache_hits_a_swap_or_a_restart(tmp_path, name, ranks):
    folder, seen = MODELS[name](tmp_path), []

    def of_kind(kind):
        return [event for event in seen if isinstance(event, kind)]

    async def generated(count):
        await until(lambda: sum(event.num_tokens for event in of_kind(events.Generated)) > count)

    async def make_trouble():
        await until(lambda: len(engine.status().requests) == len(PROMPTS))
        engine.resume()
        await generated(150)
        await engine.pause("keep")
        async with engine.stream([1], Sampling(max_tokens=1), priority=-1) as urgent:
            engine.resume()
            engine.reset_prefix_cache()  # so that the victim must come back from the swap space
            await urgent.result()
        await generated(450)
        os.kill(engine.status().workers[-1].pid, signal.SIGKILL)

    options = {"max_num_seqs": 3, "max_num_batched_tokens": 37, "scheduling_policy": "priority"}
    options |= {"preemption_mode": "swap", "swap_space": 0.01, "tensor_parallel_size": ranks}
    async with creche.open_engine(folder, dtype="float32", **options) as engine:
        await engine.pause()  # so that they start together
        with engine.observe(seen.append):
            *results, _ = await gather(*(partial(engine.generate, p, SAMPLING) for p in PROMPTS), make_trouble)
        # Scoring a text takes no draft and nothing from the cache.
        texts = [[*prompt, *result.token_ids] for prompt, result in zip(PROMPTS, results, strict=True)]
        scored = [await engine.generate(text, Sampling(max_tokens=1, prompt_logprobs=0)) for text in texts]
        await settled(engine)

    for text, result, scores in zip(texts, results, scored, strict=True):
        ours = [entry.logprob for entry in result.logprobs]
        assert ours == [entry.logprob for entry in scores.prompt_logprobs[-300:]]
        theirs = expected_logprobs(folder, text)[range(len(text) - 1), text[1:]][-300:]
        torch.testing.assert_close(torch.tensor(ours), theirs, atol=1e-3, rtol=0)
    drafts = [draft for event in of_kind(events.Stepped) for draft in event.drafts]
    assert any(0 < accepted < drafted for drafted, accepted in drafts)
    assert any(event.num_cached_tokens for event in of_kind(events.Admitted))
    assert any(event.num_restored_tokens for event in of_kind(events.Admitted))
    assert [event.kept_kv for event in of_kind(events.DeviceFailed)] == [True]
