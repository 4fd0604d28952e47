"""The answer that each client must get, worked out from its `Sampling` alone.

It shares only the toy model and llguidance with the engine. Recipes, steering and the stop rule are written
again here, slowly and plainly, so that a bug in the engine's own cannot hide by being on both sides.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

import creche
from creche.engine.grammars.structured import source_of
from creche.fuzz.simulator import model
from creche.fuzz.simulator.clients import Received
from creche.fuzz.simulator.scenario import EMBEDDINGS, POOLERS, Client


def check_answer(client: Client, received: Received, tuning: int = 0) -> str | None:
    """Say what is wrong, or return None if the client got its solo answer, or the beginning of it."""
    if client.route == EMBEDDINGS:
        return _check_vectors(client, received, tuning)
    by_choice: defaultdict[int, list[creche.Delta]] = defaultdict(list)
    for delta in received.deltas:
        by_choice[delta.index].append(delta)
    if received.ending == "finished" and sorted(by_choice) != list(range(client.sampling.n)):
        return f"finished with choices {sorted(by_choice)}"
    for index, deltas in by_choice.items():
        tokens, text, reason = solo_answer(client.prompt, client.sampling, index, tuning)
        got_tokens = tuple(token_id for delta in deltas for token_id in delta.token_ids)
        got_text = "".join(delta.text for delta in deltas)
        reasons = [delta.finish_reason for delta in deltas]
        if got_tokens != tokens[: len(got_tokens)] or not text.startswith(got_text):
            return f"choice {index} got {got_text!r}, but alone it gets {text!r}"
        if received.ending == "finished" or any(reasons):
            whole = got_text == text and (client.over_http or got_tokens == tokens)
            if not whole or reasons != [None] * (len(deltas) - 1) + [reason]:
                return f"choice {index} ended {reasons[-1]} at {got_text!r}, but alone {reason} at {text!r}"
        num_top = None if client.over_http else client.sampling.prompt_logprobs
        if num_top is not None and deltas[0].prompt_logprobs != _prompt_logprobs(
            client.prompt, num_top, tuning
        ):
            return f"choice {index} got the wrong prompt logprobs"
    return None


def _check_vectors(client: Client, received: Received, tuning: int = 0) -> str | None:
    solo = [
        model.vector_of(model.entries_of(prompt, tuning), None, POOLERS[0].width).tolist()
        for prompt in client.inputs
    ]
    is_due = received.ending == "finished" or received.vectors
    return f"got {received.vectors}, but alone it gets {solo}" if is_due and received.vectors != solo else None


@lru_cache(maxsize=1024)
def solo_answer(
    prompt: tuple[int, ...], sampling: creche.Sampling, choice: int, tuning: int = 0
) -> tuple[tuple[int, ...], str, str]:
    """Tokens, text and finish reason. A scenario's stop strings are single ASCII characters."""
    assert sampling.max_tokens is not None and sampling.seed is not None
    noise = () if sampling.temperature == 0 else (sampling.seed, choice)
    entries, matcher = model.entries_of(prompt, tuning), _matcher(sampling)
    tokens: list[int] = []
    is_stopped = is_complete = False
    while len(tokens) < sampling.max_tokens and not (is_stopped or is_complete):
        state = model.state_after(entries, noise)
        if (forced := _closing_token(prompt, tokens, sampling)) is not None:
            token = forced
        elif not _is_steered(sampling):
            token = model.plain_token(state)
        elif (logits := _steer(model.logits_of(state), prompt, tokens, sampling, matcher)).max() > -np.inf:
            token = int(logits.argmax())
        else:  # the grammar allows only the end, despite ignore_eos
            token, is_complete = model.EOS, True
        tokens.append(token)
        entries.append(model.entry(token, entries[-1], tuning))
        is_stopped = chr(token) in sampling.stop or (token == model.EOS and not sampling.ignore_eos)
        if matcher is not None and token != model.EOS:
            matcher.consume_token(token)
            is_complete = matcher.is_stopped()
    shown = bytes(token for token in (tokens[:-1] if is_stopped else tokens) if token != model.EOS)
    return tuple(tokens), shown.decode(errors="replace"), "stop" if is_stopped or is_complete else "length"


def _prompt_logprobs(prompt: Sequence[int], num_top: int, tuning: int) -> tuple[creche.Logprob | None, ...]:
    entries = model.entries_of(prompt, tuning)
    return None, *(model.score(entries[:at], prompt[at], num_top) for at in range(1, len(prompt)))


def _matcher(sampling: creche.Sampling) -> LLMatcher | None:
    if sampling.structured is None:
        return None
    grammar = model.check_grammar(source_of(sampling.structured)).grammar
    return LLMatcher(model.byte_matchers().tokens, grammar)


def _is_steered(sampling: creche.Sampling) -> bool:
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    return any((*penalties, sampling.logit_bias, sampling.bad_words, sampling.structured, sampling.reasoning))


def _closing_token(prompt: Sequence[int], output: Sequence[int], sampling: creche.Sampling) -> int | None:
    """The token that reasoning gets once it has spent its budget. The opener has one token, the closer two."""
    if (budget := sampling.thinking_token_budget) is None:
        return None
    opener, closer = (tag.encode() for tag in sampling.reasoning_tags)
    ending, reasoning = bytes(prompt).rstrip(), bytes(min(token, 255) for token in output)
    if not ending.endswith(opener):
        if ending.endswith(closer) or opener not in reasoning[:3]:
            return None
        reasoning = reasoning.partition(opener)[2]
    if closer in reasoning or len(reasoning) < budget:
        return None
    return closer[1] if reasoning.endswith(closer[:1]) else closer[0]


def _steer(
    logits: NDArray[np.float32],
    prompt: Sequence[int],
    output: Sequence[int],
    sampling: creche.Sampling,
    matcher: LLMatcher | None,
) -> NDArray[np.float32]:
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    if penalty := sampling.repetition_penalty:
        for token in {*prompt, *output}:
            logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    for token in set(output):
        logits[token] -= output.count(token) * sampling.frequency_penalty + sampling.presence_penalty
    for word in sampling.bad_words:
        for *before, last in (word.encode(), b" " + word.encode()):
            if output[max(len(output) - len(before), 0) :] == before:
                logits[last] = -np.inf
    if matcher is not None:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: model.VOCAB_SIZE] > 0
        allowed[model.EOS] = matcher.is_accepting() and not sampling.ignore_eos
        logits[~allowed] = -np.inf
    return logits
