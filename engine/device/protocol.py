"""All that the engine knows of a device: immutable commands go in, and immutable answers come out.

A device runs steps, copies and fills in the order they were sent, and answers each exactly once. It remembers
each residency's tokens and block tables, so a step carries only what is new.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

import attrs
import msgspec

FinishReason = Literal["stop", "length"]
# What the layers of one block table remember: every position, a window of this many, or a recurrent state.
Span = Literal["all", "state"] | int


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The base of everything that one of our processes sends to another. Its class's name travels with it."""


@attrs.frozen
class Steering:
    """What changes a choice's logits before it samples: penalties, biases, bans and a grammar."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    # The next two are packed into bytes, since each of a request's choices carries a copy to the device.
    allowed: bytes | None = None  # a bit for each token, from the lowest bit up
    bad_words: tuple[bytes, ...] = ()  # each is its token ids, as 32-bit integers
    grammar: str | None = None  # in llguidance's form, and known to compile
    request_number: int = 0  # choices with the same one share the compiled grammar
    # The grammar applies only once the model has finished reasoning.
    starts_thinking: bool = False  # the prompt has already opened the reasoning
    think_open: tuple[int, ...] = ()  # the tokens that open it, at the answer's start; only one with a grammar
    think_close: tuple[int, ...] = ()  # the tokens that end it
    think_budget: int | None = None  # after this many tokens of reasoning, `think_close` is forced
    num_prompt_tokens: int = 0

    @property
    def num_bytes(self) -> int:
        """Its approximate size in a message."""
        sizes = map(len, (self.allowed or b"", self.grammar or "", *self.bad_words))
        return 16 * len(self.logit_bias) + sum(sizes)


@attrs.frozen
class Readout:
    """Makes a choice *pool*: its prompt gives one vector, and no token."""

    whole: bool = False  # it is computed in one row, from position 0, and shares no KV
    second_segment: int | None = None  # where the second text of a pair starts, if the model has token types


@attrs.frozen
class Recipe:
    """One choice's sampling params, with the model's defaults filled in. The defaults here decode greedily."""

    seed: int = 0
    choice: int = 0  # which of the prompt's `n` choices it is, so that each draws differently
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop_token_ids: tuple[int, ...] = ()
    max_length: int = 0  # of the prompt and the output together
    logprobs: int | None = None  # how many alternatives to report with each token; None wants no logprobs
    prompt_logprobs: int | None = None
    steering: Steering | None = None
    readout: Readout | None = None  # with one, nothing is sampled, and `max_length` is the prompt's plus one

    @property
    def is_whole(self) -> bool:
        return self.readout is not None and self.readout.whole

    def finish_reason(self, token_id: int, length: int, *, completes_grammar: bool) -> FinishReason | None:
        """The stop rule: whether the answer ends with this token, which brings it to `length` with its prompt.

        The device applies it and reports the result. Stop strings need text, so the transcript finds those.
        """
        if completes_grammar or token_id in self.stop_token_ids:
            return "stop"
        return "length" if length == self.max_length else None


@attrs.frozen
class Opening:
    """Introduces a residency to the device. It is sent once, no later than the residency's first row."""

    residency_id: int
    token_ids: tuple[int, ...]  # the prompt, and any output from earlier residencies
    recipe: Recipe
    unscored: tuple[int, int] = (0, 0)  # the range of prompt tokens whose logprobs are still wanted
    share_key: bytes | None = None  # it may draft from the earlier answers that had the same one
    adapter_slot: int | None = None  # which holds its adapter from before its first row until after its last

    @property
    def has_grammar(self) -> bool:
        return bool(self.recipe.steering and self.recipe.steering.grammar)


class Row(msgspec.Struct, frozen=True, array_like=True):
    """One residency's part in a step: a budget of positions, from `start` up to `stop`.

    The device may compute fewer, and says how far it got. It then skips the residency's rows in later queued
    steps, since they start past that position.

    Rows are sent before anyone knows how much of a draft will be accepted. So `start` and `stop` do not count
    the residency's accepted drafts, and the device adds those.
    """

    residency_id: int
    start: int
    stop: int
    # To append to its block tables, even if the row is skipped or withdrawn: one for each table in turn, and so
    # on. None stands for a block that a window had passed before the residency began.
    new_blocks: tuple[int | None, ...] = ()
    draft_room: int = 0  # how many drafted tokens the device may compute after `stop`
    draft_cost: float = 0  # what each would add to the step's time, as a share of it


class Step(Message, frozen=True):
    rows: tuple[Row, ...] = ()
    openings: tuple[Opening, ...] = ()
    expected_ms: int | None = None  # by the cost model, for the watchdog


class Copy(Message, frozen=True):
    """Copies whole blocks from the pool to the swap space, or back. It cannot be withdrawn."""

    to_host: bool
    sources: Sequence[int]
    targets: Sequence[int]


class Fill(Message, frozen=True):
    """Writes a piece of an adapter to a slot. All its pieces leave nothing of the one before.

    It is answered with `Copied`, and cannot be withdrawn.
    """

    slot: int
    index: int
    piece: bytes


class Compile(Message, frozen=True):
    """Opens a residency and compiles its grammar while steps go on. It cannot sample until `MaskReady`."""

    opening: Opening


class MaskReady(Message, frozen=True):
    """A residency's grammar mask is ready, after a `Compile` or after its row was deferred.

    This is sent even if the grammar failed. The error comes in the result of the row that samples.
    """

    residency_id: int


class Close(Message, frozen=True):
    """Makes the device forget these residencies and skip their queued rows. It takes effect on arrival."""

    residency_ids: tuple[int, ...]


class Withdraw(Message, frozen=True):
    """Makes the device answer every step that has not started with no rows. It takes effect on arrival."""


@attrs.frozen
class Logprob:
    """A token's log-probability under the model, before temperature or any filter."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens at this position, as (id, logprob)
    rank: int = 1  # 1 is the likeliest


class RowResult(msgspec.Struct, frozen=True, array_like=True):
    residency_id: int
    position: int  # how far the row got: the KV of every position before this one is in its blocks
    token_ids: tuple[int, ...] = ()  # the sampled tokens; none until the row reaches the end of its prompt
    finish_reason: FinishReason | None = None  # set if the last token ends the answer
    logprobs: tuple[Logprob, ...] = ()  # one for each sampled token, if the recipe asks
    prompt_logprobs: tuple[Logprob, ...] = ()
    error: str | None = None
    dead_end: bool = False  # the error is the request's fault: its own constraints allow no token
    num_drafted: int = 0
    vector: bytes = b""  # for a readout, with its finish reason: float32s, before normalizing or any activation

    @property
    def num_accepted(self) -> int:
        """Each drafted token that was right gave the row one more."""
        return len(self.token_ids) - 1 if self.num_drafted and self.token_ids else 0


class StepResult(Message, frozen=True):
    rows: tuple[RowResult, ...]  # a skipped row has none
    duration_s: float
    # Residencies whose rows were skipped because their masks were late. A `MaskReady` follows for each.
    deferred: tuple[int, ...] = ()


class Copied(Message, frozen=True):
    pass


Transfer = Copy | Fill
Command = Step | Transfer | Compile | Close | Withdraw
Answer = StepResult | Copied | MaskReady


@attrs.frozen
class Speed:
    """A first estimate of what a step costs. The planner refines it from the steps it sees."""

    step_s: float  # paid once a step, mostly to read the weights
    token_s: float  # for each token, with no context
    # The next two are multiples of `token_s`.
    context_cost: float = 0.0  # for each position that a token attends to
    sample_cost: float = 0.0  # for each token whose logits are computed


class DeviceInfo(Message, frozen=True):
    backend: str
    pids: tuple[int, ...]  # by rank
    num_blocks: int
    num_host_blocks: int  # in the swap space
    speed: Speed
    max_draft_lines: int = 0  # the most lines of logits in a step that has drafts; 0 if the device makes none
    replica: int = 0
    arithmetic: str = ""  # names its kernels and chips; devices that agree on it give the same bits
    pools: bool = False  # it takes only rows that have a readout
    weights: str = ""  # a digest of their files
    spans: tuple[Span, ...] = ("all",)  # one for each of a residency's block tables


FaultKind = Literal["crash", "timeout", "out of memory"]


class Fault(Message, frozen=True):
    kind: FaultKind
    detail: str
    # The next two are filled in as the device's context is left, once its workers are known to be dead.
    kept_kv: bool = False  # the next device will find the pool and the swap space as this one left them
    is_external: bool = False  # it was killed from outside or lost with its machine


class DeviceLostError(Exception):
    """The device died or must be replaced. Every earlier answer has been received."""

    def __init__(self, detail: str, kind: FaultKind = "crash") -> None:
        super().__init__(detail)
        self.fault = Fault(kind, detail)

    def conclude(self, *, kept_kv: bool, is_external: bool) -> None:
        self.fault = msgspec.structs.replace(self.fault, kept_kv=kept_kv, is_external=is_external)


class Device(Protocol):
    @property
    def info(self) -> DeviceInfo: ...

    async def send(self, command: Command) -> None: ...

    async def receive(self) -> Answer: ...


OpenDevice = Callable[[], AbstractAsyncContextManager[Device]]
"""Starts a device, with a pool of the same size each time. Leaving the context kills the device."""
