"""A toy model in which every wrong KV entry shows, and a tokenizer whose tokens are bytes.

The entry for a position hashes its token with the entry before it, as real KV depends on the whole prefix.
The next token hashes every entry. Python's hash of a tuple of integers is the same in every process.
"""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from creche.engine.device.protocol import Logprob, Opening, Recipe
from creche.engine.grammars.compiler import Matchers, Source, Verdict, check
from creche.engine.text.prompts import Chat, plain_messages
from creche.engine.text.tokenizer import Frame
from creche.engine.worker.steering import Steerer

EOS = 256
VOCAB_SIZE = 257
EOS_ODDS = 150  # one plain token in this many is EOS
ALPHABET = b"abcdefghijklmnopqrstuvwxyz    .\xc3\xa9"  # the last two make an accented e, or else bad UTF-8
NOISE = np.array([hash((i, i)) % 1009 / 250 for i in range(4096 + VOCAB_SIZE)], np.float32)
PRIOR = np.array(
    [4.0 * (t in b'",]}' + ALPHABET[:-2] if t < EOS else 0.8) for t in range(VOCAB_SIZE)], np.float32
)


@cache
def byte_matchers() -> Matchers:
    class Bytes:
        eos_token_id, bos_token_id, special_token_ids = EOS, None, (EOS,)
        tokens = tuple(map(ByteTokenizer().token_bytes, range(VOCAB_SIZE)))

        def __call__(self, data: bytes) -> list[int]:
            return list(data)

    return Matchers(LLTokenizer(TokenizerWrapper(Bytes())))


@lru_cache(maxsize=64)
def check_grammar(source: Source) -> Verdict:
    return check(source, byte_matchers().tokens)


def entry(token_id: int, previous: int, tuning: int = 0) -> int:
    """`tuning` stands for the weights and the adapter: see tunings.py."""
    return hash((token_id + tuning, previous))


def state_after(entries: Sequence[int], noise: tuple[int, ...]) -> int:
    """The hash that decides the next token. `noise` is the seed and the choice, or empty if greedy."""
    return hash((hash(tuple(entries)), *noise)) >> 8


def plain_token(state: int) -> int:
    """The next token of a request with no steering, picked without making logits."""
    return EOS if state % EOS_ODDS == 0 else ALPHABET[state // EOS_ODDS % len(ALPHABET)]


def logits_of(state: int) -> NDArray[np.float32]:
    return NOISE[state % 4096 :][:VOCAB_SIZE] + PRIOR


def next_token(entries: Sequence[int], recipe: Recipe, steerer: Steerer | None = None) -> int:
    state = state_after(entries, (recipe.seed, recipe.choice) if recipe.temperature else ())
    if steerer is None:
        return plain_token(state)
    logits = logits_of(state)
    steerer.steer(logits)
    return int(logits.argmax())


def score(entries: Sequence[int], token_id: int, num_top: int) -> Logprob:
    logprob = -(hash((hash(tuple(entries)), token_id)) % 4096) / 512
    return Logprob(token_id, logprob, tuple((ALPHABET[i], -8.0 - i) for i in range(num_top)))


def vector_of(entries: Sequence[int], second_segment: int | None, width: int) -> NDArray[np.float32]:
    state = state_after(entries, () if second_segment is None else (second_segment,))
    return np.array([hash((state, i)) % 2**20 / 2**18 - 2 for i in range(width)], np.float32)


def entries_of(token_ids: Sequence[int], tuning: int = 0) -> list[int]:
    entries: list[int] = []
    for token_id in token_ids:
        entries.append(entry(token_id, entries[-1] if entries else 0, tuning))
    return entries


def solo_tokens(prompt: Sequence[int], recipe: Recipe, tuning: int = 0) -> list[int]:
    """The right answer, worked out with no engine, blocks or steps."""
    entries = entries_of(prompt, tuning)
    output: list[int] = []
    opening = Opening(residency_id=0, token_ids=tuple(prompt), recipe=recipe)
    steerer = Steerer(opening) if recipe.steering else None
    if steerer is not None:
        steerer.compile(byte_matchers())
    while len(entries) < recipe.max_length:
        output.append(next_token(entries, recipe, steerer))
        entries.append(entry(output[-1], entries[-1], tuning))
        if (steerer is not None and steerer.accept(output[-1])) or output[-1] in recipe.stop_token_ids:
            break
    return output


class ByteTokenizer:
    eos_token_ids = (EOS,)
    max_token_length = 1
    chat_template = digest = ""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(text.encode())

    def frame(self, num_texts: int) -> Frame:
        return Frame(between=(EOS,) * (num_texts - 1), num_between_in_first=num_texts - 1)

    def decode(self, token_ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def render(self, chat: Chat) -> str:
        turns = [f"{message['role']}: {message['content']}\n" for message in plain_messages(chat.messages)]
        return "".join(turns) + ("assistant: " if chat.add_generation_prompt else "")

    def token_bytes(self, token_id: int) -> bytes:
        return b"<eos>" if token_id == EOS else bytes([token_id])

    def is_special(self, token_id: int) -> bool:
        return token_id == EOS


class VerbatimTokenizer(ByteTokenizer):
    """A chat's tokens are its characters and no more, so that every API can send the same prompt."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(text.encode("latin-1"))

    def render(self, chat: Chat) -> str:
        return "".join(message["content"] for message in plain_messages(chat.messages))
