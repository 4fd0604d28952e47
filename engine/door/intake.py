"""Taking a request through the door: each piece of work is sized first, and then run where that is safe."""

import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from hashlib import sha256
from itertools import count
from operator import methodcaller
from typing import TypeVar

import attrs
import numpy as np

from creche.engine.device.protocol import Readout, Recipe
from creche.engine.door.door import Door
from creche.engine.door.framing import read_for_pooling
from creche.engine.door.offload import CLASSES, MAX_THREAD_SIZE, Offload
from creche.engine.door.recipes import for_prompt
from creche.engine.door.sizes import VALUE_SIZE, size_of
from creche.engine.errors import InvalidRequestError, naming_prompt
from creche.engine.grammars.compiler import Source, Verdict
from creche.engine.grammars.structured import refusal, source_of
from creche.engine.requests.pooling import Pooling
from creche.engine.requests.request import Choice
from creche.engine.requests.sampling import Sampling
from creche.engine.scheduling.input import Fingerprint, Input
from creche.engine.text.reasoning import continues_reasoning, thinking_after
from creche.nursery import Pace, Sliced

Value = TypeVar("Value")
CheckGrammar = Callable[[Source, str | None], Awaitable[Verdict]]  # given the request's cache salt

BATCH_SIZE = CLASSES[0]  # small prompts share a job, up to this total size
CHOICE_COST = 64  # starting a choice and sampling its first token is about as much work as this many tokens
IDS_IN_A_SLICE = 1 << 15


@attrs.define
class _Settings:
    """What the prompts that have one `Sampling` share."""

    sampling: Sampling
    recipe: Recipe
    digest: bytes
    grammar_bytes: int  # the grammar's memory. The first choice is charged for it, and sets this to 0


class Intake:
    """Turns what a caller sent into choices.

    Its methods take a `blank`: an `Input` with the request's cache salt and adapter, and no tokens yet. Each
    prompt's `Input` is a copy of that.
    """

    def __init__(self, door: Door, offload: Offload, check_grammar: CheckGrammar) -> None:
        self._door = door
        self._offload = offload
        self._check_grammar = check_grammar
        self._numbers = count(1)
        # One int object for each token id. All prompts share them, and so take only 8 bytes a token.
        self._ids = list(range(door.vocab_size))

    async def to_generate(
        self, prompts: Sequence[object], samplings: Sequence[Sampling], seed: int, blank: Input
    ) -> tuple[Choice, ...]:
        door, pace = self._door, Pace()
        by_identity: dict[int, _Settings] = {}  # prompts usually share one `Sampling`, so check it only once
        is_shared = all(sampling is samplings[0] for sampling in samplings)
        for index, sampling in enumerate(samplings):
            if id(sampling) not in by_identity:
                with naming_prompt(None if is_shared else index):
                    by_identity[id(sampling)] = await self._settings(sampling, seed, blank, pace)

        def reader(index: int) -> Callable[[Door], Sequence[int]]:
            sampling = samplings[index]
            return methodcaller("read", prompts[index], door.kept(sampling), door.room_needed(sampling))

        read = await self._read(prompts, reader, door.max_characters, pace)
        settings = [by_identity[id(sampling)] for sampling in samplings]
        return await pace.run(self._answers(prompts, read, settings, blank))

    async def to_pool(self, prompts: Sequence[object], pooling: Pooling, blank: Input) -> tuple[Choice, ...]:
        pace = Pace()
        read = await self._read(
            prompts, lambda i: partial(read_for_pooling, prompts[i], pooling), math.inf, pace
        )
        return await pace.run(self._readouts(read, pooling, blank))

    async def tokenize(self, prompt: object) -> list[int]:
        pace = Pace()
        size = await pace.run(size_of(prompt, self._door.max_characters))
        return await pace.run(self._unpack(await self._offload(methodcaller("encode", prompt), size)))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        if len(token_ids) > self._door.max_characters:
            raise InvalidRequestError(f"tokens may hold at most {self._door.max_characters} ids", "tokens")
        size = VALUE_SIZE * len(token_ids)
        text: str = await self._offload(
            methodcaller("decode", token_ids), size if type(token_ids) is list else min(size, MAX_THREAD_SIZE)
        )
        return text

    async def _settings(self, sampling: Sampling, seed: int, blank: Input, pace: Pace) -> _Settings:
        grammar, grammar_bytes = None, 0
        if sampling.structured is not None:
            verdict = await self._check_grammar(source_of(sampling.structured), blank.salt)
            if verdict.problem is not None:
                raise refusal(f"cannot be used: {verdict.problem}", verdict.schema)
            grammar, grammar_bytes = verdict.grammar, verdict.num_bytes
        if size := sum(VALUE_SIZE + 8 * len(word) for word in sampling.bad_words):
            job = methodcaller("recipe", sampling, seed, grammar)
            recipe: Recipe = await self._offload(job, min(size, MAX_THREAD_SIZE))
        else:
            async with pace:
                recipe = self._door.recipe(sampling, seed, grammar)
        async with pace:
            digest = _digest(attrs.evolve(recipe, seed=0), sampling.stop, sampling.reasoning)
        if recipe.steering and recipe.steering.grammar:
            steering = attrs.evolve(recipe.steering, request_number=next(self._numbers))
            recipe = attrs.evolve(recipe, steering=steering)
        return _Settings(sampling, recipe, digest, grammar_bytes)

    async def _read(
        self,
        prompts: Sequence[object],
        reader: Callable[[int], Callable[[Door], Value]],
        max_characters: float,
        pace: Pace,
    ) -> list[Value]:
        """Tokenize the prompts, a batch at a time. `reader` gives the job for the prompt at an index.

        Each batch queues for a lane anew, so requests take turns, and one that has ended starts no more work.
        """
        batches: list[dict[int | None, Callable[[Door], Value]]] = []
        sizes: list[int] = []
        for index, prompt in enumerate(prompts):
            with naming_prompt(name := _name(index, prompts)):
                size = await pace.run(size_of(prompt, max_characters))
            if not batches or sizes[-1] + size > BATCH_SIZE:
                batches.append({})
                sizes.append(0)
            batches[-1][name] = reader(index)
            sizes[-1] += size
        read: list[Value] = []
        for batch, size in zip(batches, sizes, strict=True):
            read += await self._offload(partial(_read_each, batch), size)
        return read

    def _unpack(self, token_ids: Sequence[int]) -> Sliced[list[int]]:
        """The door's array of ids as a list of the shared int objects."""
        unpacked: list[int] = []
        for start in range(0, len(token_ids), IDS_IN_A_SLICE):
            unpacked += map(self._ids.__getitem__, token_ids[start : start + IDS_IN_A_SLICE])
            yield
        return unpacked

    def _answers(
        self,
        prompts: Sequence[object],
        read: Sequence[Sequence[int]],
        settings: Sequence[_Settings],
        blank: Input,
    ) -> Sliced[tuple[Choice, ...]]:
        """The `n` choices of each prompt. `read` has the prompts' tokens."""
        choices: list[Choice] = []
        for index, (prompt, token_ids, own) in enumerate(zip(prompts, read, settings, strict=True)):
            sampling, length = own.sampling, len(token_ids)
            input = yield from self._input(token_ids, blank)
            tags = sampling.reasoning_tags
            thinking = sampling.reasoning and (
                continues_reasoning(prompt, tags) or thinking_after(input.token_ids, self._door.tokenizer, tags)
            )
            with naming_prompt(_name(index, prompts)):
                recipe = for_prompt(own.recipe, length, self._door.length_limit(length, sampling), thinking)
            # With no seed of their own, copies of a prompt must not all get the same answer.
            seed = recipe.seed + index if sampling.seed is None else recipe.seed
            of_prompt = _digest(input.digest(token_ids), own.digest, recipe.max_length)
            steering_cost = recipe.steering.num_bytes // 256 if recipe.steering else 0
            for number in range(sampling.n):
                # A prefix shared with the choice before is a cache hit, unless prompt logprobs are wanted.
                num_shared = length if number else _num_shared(read[index - 1] if index else (), token_ids)
                num_new = length - num_shared if sampling.prompt_logprobs is None else length
                # A greedy answer is the same under any seed, so a poison's fingerprint must not depend on one.
                draws = (seed, number) if recipe.temperature else ()
                choices.append(
                    Choice(
                        index=len(choices),
                        prompt_index=_name(index, prompts),
                        task=sampling,
                        input=input,
                        recipe=attrs.evolve(recipe, seed=seed, choice=number),
                        fingerprint=Fingerprint(of_prompt, _digest(of_prompt, draws), num_prompt_tokens=length),
                        starts_thinking=bool(thinking),
                        grammar_bytes=own.grammar_bytes,
                        admission_cost=CHOICE_COST + num_new + length // 16 + steering_cost,
                    )
                )
                own.grammar_bytes = 0
            yield
        return tuple(choices)

    def _readouts(
        self, read: Sequence[tuple[Sequence[int], Readout]], pooling: Pooling, blank: Input
    ) -> Sliced[tuple[Choice, ...]]:
        """The one choice of each prompt to pool."""
        choices = []
        for index, (token_ids, readout) in enumerate(read):
            input, length = (yield from self._input(token_ids, blank)), len(token_ids)
            digest = _digest(input.digest(token_ids), readout)
            choices.append(
                Choice(
                    index=index,
                    prompt_index=_name(index, read),
                    task=pooling,
                    input=input,
                    recipe=Recipe(max_length=length + 1, readout=readout),
                    fingerprint=Fingerprint(digest, digest, num_prompt_tokens=length),
                    admission_cost=CHOICE_COST + length,
                )
            )
        return tuple(choices)

    def _input(self, token_ids: Sequence[int], blank: Input) -> Sliced[Input]:
        return attrs.evolve(blank, token_ids=tuple((yield from self._unpack(token_ids))))


def _name(index: int, prompts: Sequence[object]) -> int | None:
    """The index by which an error names a prompt, or None if the request has only that one."""
    return index if len(prompts) > 1 else None


def _read_each(jobs: dict[int | None, Callable[[Door], Value]], door: Door) -> list[Value]:
    read = []
    for name, job in jobs.items():
        with naming_prompt(name):
            read.append(job(door))
    return read


def _num_shared(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of their common prefix."""
    length = min(len(a), len(b))
    # `argmax` finds the first difference. The True at the end stands for one, if there is none.
    return int(np.append(np.not_equal(a[:length], b[:length]), True).argmax())


def _digest(*parts: object) -> bytes:
    return sha256(repr(parts).encode()).digest()
