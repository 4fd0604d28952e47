import contextlib
import itertools
import queue
import random
import threading

import numpy as np
import pytest
import torch
from llguidance import LLParserLimits
from transformers import RepetitionPenaltyLogitsProcessor

import creche
from creche import Sampling, Structured
from creche.engine.device.protocol import Compile, Opening, Recipe, Steering
from creche.engine.grammars import compiler
from creche.engine.grammars.compiler import Matchers
from creche.engine.worker.masking import Masker
from creche.engine.worker.steering import DeadEndError, Steerer
from creche.fuzz import SimulatedHardware, open_simulated_engine
from creche.fuzz.simulator.model import EOS, byte_matchers
from support.simulated import Tap


def steerer(prompt, output, **rules):
    recipe = Recipe(
        stop_token_ids=(EOS,), max_length=99, steering=Steering(num_prompt_tokens=len(prompt), **rules)
    )
    made = Steerer(Opening(0, (*prompt, *output), recipe))
    made.compile(byte_matchers())
    return made


def steered(made, logits=None):
    logits = np.zeros(257, np.float32) if logits is None else logits.copy()
    made.steer(logits)
    return logits


def test_repetition_counts_the_prompt_and_the_other_penalties_do_not():
    logits = np.linspace(-3, 3, 257, dtype=np.float32)
    expected = RepetitionPenaltyLogitsProcessor(1.3)(
        torch.tensor([[1, 250, 7, 7, 200]]), torch.tensor(logits[None])
    )
    np.testing.assert_allclose(
        steered(steerer([1, 250], [7, 7, 200], repetition_penalty=1.3), logits), expected[0], rtol=1e-6
    )
    changed = steered(steerer([1, 250], [7, 7, 200], presence_penalty=0.5, frequency_penalty=0.25))
    assert {int(i): changed[i] for i in changed.nonzero()[0]} == {7: -1.0, 200: -0.75}


@pytest.mark.parametrize(
    "output, allowed",
    [([], [9, 97]), ([9], range(256)), ([9, 97, 10], range(256)), ([9, 97, 10, 11], [97]), ([97], [97, EOS])],
)
def test_a_grammar_starts_after_the_reasoning_whether_it_is_fed_or_rebuilt(output, allowed):
    rules = {"grammar": "start: /a+/", "think_open": (9,), "think_close": (10, 11)}
    fed = steerer([1], [], **rules)
    for token_id in output:
        fed.accept(token_id)
    for made in (fed, steerer([1], output, **rules)):
        assert np.isfinite(steered(made)).nonzero()[0].tolist() == list(allowed)


async def test_bans_and_bounds(autojump_clock):
    async def answer(**settings):
        result = await engine.generate("x", Sampling(max_tokens=12, temperature=0, **settings))
        return result.text, result.finish_reason

    a, b = b"ab"
    async with open_simulated_engine(num_scheduler_steps=8) as engine:
        assert await answer(logit_bias={EOS: 100, a: 50}, min_tokens=3) == ("aaa", "stop")
        assert await answer(logit_bias={a: 100}, min_tokens=3, stop="a") == ("aaa", "stop")
        assert await answer(logit_bias={a: 100, b: 50}, bad_words=["aa"]) == ("ab" * 6, "length")
        assert await answer(allowed_token_ids=[b]) == ("b" * 12, "length")
        assert await answer(structured=Structured(regex="ab"), ignore_eos=True, min_tokens=9) == ("ab", "stop")
        with pytest.raises(creche.InvalidRequestError, match="no next token"):
            await answer(allowed_token_ids=[EOS], min_tokens=1)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("depth", [1, 8])
@pytest.mark.slow
async def test_masks_that_miss_their_steps_change_no_answer(autojump_clock, overlaps, depth):
    async def answer(late_masks):
        tap, hardware = Tap(), SimulatedHardware(overlaps=overlaps, late_masks=late_masks)
        sampling = Sampling(n=4, seed=1, max_tokens=30, structured=Structured(regex="[a-m]{20}[n-z]+"))
        async with open_simulated_engine(hardware, wrap=tap, num_scheduler_steps=depth) as engine:
            result = await engine.generate("x", sampling)
        return result, any(getattr(answer, "deferred", ()) for answer in tap.answers)

    on_time, _ = await answer(0)
    assert await answer(0.5) == await answer(1) == (on_time, True)


class Stuck(Steerer):
    """Its masks wait for an event."""

    def __init__(self, released):
        vars(self).update(vars(steerer([1], [], grammar="start: /b+/")))
        self.released = released

    def prepare_mask(self):
        self.released.wait()
        super().prepare_mask()


def test_a_mask_that_takes_for_ever_holds_up_neither_the_step_nor_another_grammar():
    ready, released = queue.Queue(), threading.Event()
    masker, stuck = Masker(byte_matchers(), ready.put), [Stuck(released) for _ in range(100)]
    plain = steerer([1], [], grammar="start: /a+/")
    sibling = steerer([1], [], grammar="start: /b+/")
    sibling.prepare_mask()
    for each, token_id in [(plain, 97), *((each, 98) for each in stuck)]:
        each.accept(token_id)
    try:
        assert masker.prepare([*stuck, plain, sibling]) >= {*stuck, sibling}
        for number, each in enumerate([*stuck, plain]):
            masker.finish(number, each)
        assert ready.get(timeout=60) == 100 and not plain.needs_mask and stuck[0].needs_mask
        assert masker.prepare([plain, sibling]) == {sibling}
    finally:
        released.set()
        threading.stack_size(0)
    assert sorted(ready.get(timeout=60) for _ in stuck) == list(range(100))


def test_a_request_that_wears_out_its_grammar_leaves_it_whole_for_another(monkeypatch):
    def runs(request_number, seed):
        rules = {"grammar": "start: /[ab]*a[ab]{14}/", "request_number": request_number}
        held.append(made := steerer([1], [], **rules))
        try:
            for token_id in random.Random(seed).choices(b"ab", k=20):
                steered(made)
                made.accept(token_id)
        except DeadEndError:
            return False
        return True

    held = []
    monkeypatch.setattr(compiler, "LIMITS", LLParserLimits(max_lexer_states=300))
    assert not all(runs(1, seed) for seed in range(100))
    assert all(runs(2 + seed, seed) for seed in range(100))


async def test_each_request_compiles_its_grammar_once_for_all_its_choices(autojump_clock):
    tap, sampling = Tap(), Sampling(n=3, max_tokens=2, structured=Structured(regex="a+"))
    async with open_simulated_engine(wrap=tap) as engine:
        for _ in range(2):
            await engine.generate("x", sampling)
    compiles = [command for command in tap.commands if isinstance(command, Compile)]
    assert [command.opening.recipe.steering.request_number for command in compiles] == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("token_s, num_tokens", [(0.0002, 5000), (0.03, 4)])
def test_a_grammar_that_is_slow_to_follow_ends_its_request(token_s, num_tokens):
    clock, count = itertools.count(step=token_s), 0
    made = steerer([1], [], grammar="start: /a+/")
    made.compile(Matchers(byte_matchers().tokens, clock.__next__))
    with contextlib.suppress(DeadEndError):
        while count < 5000:
            steered(made)
            made.accept(97)
            count += 1
    assert count == num_tokens
