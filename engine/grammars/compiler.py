"""Compiling with llguidance. A grammar can crash it or keep it busy for minutes: see checker.py."""

import os
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

import attrs
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from creche.engine.grammars import translation

LIMITS = LLParserLimits(verbose_errors=False)
# The CPU time allowed for a matcher to consume a token, which usually takes a tenth of that. Time over the
# allowance adds to a request's debt and time under it pays that off. The request fails past MAX_DEBT_S.
TOKEN_ALLOWANCE_S, MAX_DEBT_S = 0.00025, 0.1
# The most text that a grammar may force in a row. For every token, llguidance goes through all that remains.
MAX_FORCED_BYTES = 32 << 10


@attrs.frozen
class Vocabulary:
    """The tokens, in a form that can be sent to a child process. Later changes to the file have no effect."""

    tokenizer_json: bytes = attrs.field(repr=False)  # empty if the model has none
    size: int  # the model's, which may be padded beyond the tokenizer's
    eos_token_ids: tuple[int, ...]

    @classmethod
    def read(cls, folder: Path, size: int, eos_token_ids: tuple[int, ...]) -> "Vocabulary":
        file = folder / "tokenizer.json"
        return cls(file.read_bytes() if os.access(file, os.R_OK) else b"", size, eos_token_ids)

    def load(self) -> LLTokenizer:
        if not self.tokenizer_json:
            raise ValueError("this one has none")
        text = self.tokenizer_json.decode("utf-8-sig")
        return LLTokenizer(text, n_vocab=self.size, eos_token=list(self.eos_token_ids) or None)


@attrs.frozen
class Source:
    kind: str
    text: str
    schemas: tuple[tuple[str, str], ...] = ()  # the label and the JSON of each schema that a grammar refers to

    @property
    def num_characters(self) -> int:
        return len(self.text) + sum(len(text) for _, text in self.schemas)


@attrs.frozen
class Verdict:
    grammar: str = ""  # in llguidance's own form
    problem: str | None = None
    num_bytes: int = 0  # the memory that it takes once compiled
    schema: str | None = None  # the label of the schema that has the problem, if one does


def check(source: Source, tokens: LLTokenizer, memory: Callable[[], int] = lambda: 0) -> Verdict:
    """Compile a grammar and compute its first mask. `memory` gives the bytes that this process holds."""
    before = memory()
    try:
        grammar = _translate(source)
        matcher = _compile(grammar, tokens)
    except ValueError as error:
        return _blame(source, tokens) or Verdict(problem=_explain(error))
    verdict = Verdict(grammar, num_bytes=max(memory() - before, 0))
    del matcher  # held until now so that its memory is counted
    return verdict


def _translate(source: Source) -> str:
    if source.kind == "json_schema":
        return translation.from_schema(translation.prepare(source.text))
    schemas = [translation.prepare(text) for _, text in source.schemas]
    return translation.from_text(source.kind, source.text, schemas)


def _compile(grammar: str, tokens: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(tokens, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def _blame(source: Source, tokens: LLTokenizer) -> Verdict | None:
    """The verdict on the first schema that fails alone, since llguidance does not say which it was reading."""
    for label, text in source.schemas:
        try:
            _compile(_translate(Source("json_schema", text)), tokens)
        except ValueError as error:
            return Verdict(problem=f"in {label}, {_explain(error)}", schema=label)
    return None


def _explain(error: ValueError) -> str:
    return summary(translation.reworded(str(error)))


def summary(error: str) -> str:
    """Shorten an error to its start and its end, since the reason may follow a long quote of the grammar."""
    words = " ".join(error.partition("<backtrace>")[0].split())
    return words if len(words) <= 400 else f"{words[:200]} ... {words[-200:]}"


@attrs.define(eq=False)
class RequestGrammar:
    """A grammar compiled for one request.

    Copies of a matcher share its lexer, with its lock, its limits and its errors. So only siblings get copies.
    """

    _matcher: LLMatcher
    _clock: Callable[[], float]
    _debt_s: float = 0.0
    problem: str | None = None  # shared, since one choice's problem ends the whole request

    def new_matcher(self) -> LLMatcher:
        return self._matcher.deep_copy()

    def forced_tokens(self, matcher: LLMatcher) -> list[int]:
        """Call this just before `compute_mask`, which needs the same work and then reuses it."""
        return matcher.compute_ff_tokens() if self.problem is None else []

    def compute_mask(self, matcher: LLMatcher) -> bytes:
        """A bit for each token that may come next. The mask is meaningless once `problem` is set."""
        if self.problem is not None:
            return b""
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            self.problem = f"the grammar cannot go on: {summary(matcher.get_error())}"
        # Forced text allows one token, so look for it only if the mask has a single non-zero byte.
        elif mask.count(0) == len(mask) - 1 and len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            self.problem = f"the grammar forces over {MAX_FORCED_BYTES} bytes in a row; simplify it"
        return mask

    def consume(self, matcher: LLMatcher, token_id: int) -> None:
        """Advance the matcher by a token, and set `problem` if that keeps taking too long.

        It is timed because it cannot be deferred as a mask can, and an ambiguous grammar makes it slower with
        every token.
        """
        if self.problem is None:
            began = self._clock()
            matcher.consume_token(token_id)
            self._debt_s = max(self._debt_s + self._clock() - began - TOKEN_ALLOWANCE_S, 0.0)
            if self._debt_s > MAX_DEBT_S:
                self.problem = "the grammar is too ambiguous to follow in time; simplify it"


class Matchers:
    def __init__(self, tokens: LLTokenizer, clock: Callable[[], float] = lambda: 0.0) -> None:
        """`clock` gives the calling thread's CPU time. A simulation has none."""
        self.tokens = tokens
        self._clock = clock
        self._in_use: WeakValueDictionary[tuple[int, str], RequestGrammar] = WeakValueDictionary()

    def compile(self, grammar: str, request_number: int) -> RequestGrammar:
        """The request's compiled grammar, which is cached for as long as one of its choices holds it."""
        if (compiled := self._in_use.get((request_number, grammar))) is None:
            matcher = LLMatcher(self.tokens, grammar, log_level=0, limits=LIMITS)
            matcher.compute_bitmask()  # the first mask is often the slowest, and every copy reuses its work
            compiled = self._in_use[request_number, grammar] = RequestGrammar(matcher, self._clock)
        return compiled
