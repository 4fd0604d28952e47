"""A job that is running: its stream from the engine, charged to its request's lease of bytes."""

from collections.abc import Awaitable, Iterator

import creche
from creche.engine.formats.pieces import Piece
from creche.engine.formats.splitter import Splitter
from creche.http.exchange import Exchange
from creche.http.jobs.job import Job
from creche.http.jobs.records import Record
from creche.http.transport.budget import ByteLease
from creche.nursery import Pace, at_once

Part = creche.Delta | Record  # some of a choice, or all of it

# Charged for each token while a prompt is tokenized. At worst, each byte of the body becomes a token.
TOKEN_BYTES = 8
TOKENS_IN_A_SLICE = 16  # a delta of more tokens, with their logprobs, is processed in paced slices


async def start(
    job: Job, request_id: str, tenant: creche.Tenant, engine: creche.Engine, exchange: Exchange
) -> "Generation":
    """Start the job as a request that lasts until the exchange ends. A refusal raises before any reply."""
    entering = engine.stream(
        job.prompts,
        job.sampling,
        priority=job.priority,
        timeout=job.timeout,
        request_id=request_id,
        cache_salt=job.cache_salt,
        tenant=tenant,
        adapter=job.adapter,
    )
    num_bytes = exchange.upload.num_received + exchange.num_recalled_bytes
    most_tokens = min(num_bytes, len(job.prompts) * engine.max_model_len)
    with exchange.lease.holding(TOKEN_BYTES * most_tokens):
        stream = await exchange.exits.enter_async_context(entering)
    exchange.lease.take(stream.holdings.queued_bytes)
    exchange.lease.check_could_take(stream.holdings.running_bytes)
    return Generation(job, stream, exchange.lease)


class Generation:
    """Iterate over it for deltas as they come, or wait for `whole`. `pieces` reads the text of either."""

    def __init__(self, job: Job, stream: creche.Stream, lease: ByteLease) -> None:
        self.job = job
        self.stream = stream
        self._lease = lease
        self._is_running = False
        self._splitters: dict[int, Splitter] = {}  # by choice

    def __aiter__(self) -> "Generation":
        return self

    def __anext__(self) -> Awaitable[creche.Delta]:
        return self.stream.__anext__() if self._is_running else self._first_delta()

    async def whole(self) -> list[Record]:
        """Every choice, in order."""
        records: dict[int, Record] = {}
        pace = Pace()
        async for delta in self:
            record = records.get(delta.index) or records.setdefault(delta.index, Record(delta))
            adding = record.add(delta)
            is_small = len(delta.logprobs) <= TOKENS_IN_A_SLICE
            await self._lease.take_when_free(at_once(adding) if is_small else await pace.run(adding))
        return [records[index] for index in sorted(records)]

    def pieces(self, part: Part) -> Iterator[list[Piece]]:
        """The reasoning, content and calls in a choice's next part, in order, as a list for each slice."""
        if (splitter := self._splitters.get(part.index)) is None:
            splitter = Splitter(self.job.reading, self.stream.starts_thinking(part.index))
            self._splitters[part.index] = splitter
        return splitter.feed_in_slices(part.text, final=part.finish_reason is not None)

    def chat_finish_reason(self, part: Part) -> str | None:
        """The part's finish reason, or "tool_calls". Its pieces must have been read."""
        splitter = self._splitters.get(part.index)
        return splitter.finish_reason(part.finish_reason) if splitter else part.finish_reason

    def has_reasoned(self, index: int) -> bool:
        return index in self._splitters and self._splitters[index].has_reasoned

    async def hold(self, num_bytes: int) -> None:
        """Charge the request for more of its answer, which is kept until the reply has been sent."""
        await self._lease.take_when_free(num_bytes)

    async def _first_delta(self) -> creche.Delta:
        """A queued request holds little, so the memory for running is charged only now."""
        delta = await anext(self.stream)
        self._is_running = True
        await self._lease.take_when_free(self.stream.holdings.running_bytes)
        return delta
