"""Replies that are a series of blocks of reasoning, content and calls, as in the Responses and Messages APIs.

A whole reply is what a stream's events add up to, and comes from the same code.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from itertools import chain
from typing import Any, Literal

import attrs
from quart import Response

import creche
from creche.engine.chats.message import new_call_id
from creche.engine.formats.pieces import Piece
from creche.http.errors import ApiError, api_error
from creche.http.jobs.generation import TOKENS_IN_A_SLICE, Generation
from creche.http.transport.encoding import Chunks, encode, sliced_response, slices
from creche.nursery import Pace, Sliced, at_once

Json = dict[str, Any]
BLOCK_BYTES = 2048  # a block and its JSON, apart from the text
CHARACTER_BYTES = 12  # a character in a block, and in the copies that are made to send it


@attrs.define
class Block:
    kind: Literal["reasoning", "content", "call"]
    index: int
    name: str = ""  # of a call's tool
    id: str = attrs.Factory(new_call_id)
    data: bytearray = attrs.Factory(bytearray)  # its text, or a call's arguments
    is_whole: bool = False  # it was not cut off

    @property
    def text(self) -> str:
        return self.data.decode()


class BlockReply(ABC):
    """An API gives the events for each turn of the answer, and the `document` that they add up to."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._open: Block | None = None
        self._pace = Pace()

    @abstractmethod
    def began(self) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def failed(self, error: ApiError) -> Iterator[Json]: ...

    @abstractmethod
    def document(self) -> Json: ...

    def count(self, token_ids: tuple[int, ...]) -> None:  # noqa: B027
        """Called with the tokens, before the events for their text."""

    async def conclude(self) -> None:  # noqa: B027
        """Called once the answer is complete, before the client hears so."""

    async def whole(self) -> Response:
        while self.finish_reason is None:
            await self._advance()
        return await sliced_response(slices(self.document()))

    async def events(self) -> AsyncIterator[bytes]:
        """This may be dropped at any point, so it has no clean-up. `Exchange.exits` ends the request."""
        events, is_over = [*self.began()], False
        while True:
            for event in events:
                heading = b"event: %s\ndata: " % event["type"].encode()
                if "delta" in event:  # nearly every event, and never a large one
                    yield heading + encode(event) + b"\n\n"
                    continue
                chunks = Chunks(chain([heading], slices(event), [b"\n\n"]), self._pace)
                while not chunks.is_finished:
                    yield await chunks.next()
            if is_over:
                return
            try:
                events = await self._advance()
                is_over = self.finish_reason is not None
            except Exception as error:
                events, is_over = [*self.failed(api_error(error))], True

    async def _advance(self) -> list[Json]:
        """Wait for the next delta, and return its events."""
        delta, num_blocks = await anext(self.generation), len(self.blocks)
        taking = self._take(delta)
        events = at_once(taking) if len(delta.token_ids) <= TOKENS_IN_A_SLICE else await self._pace.run(taking)
        num_opened = len(self.blocks) - num_blocks
        await self.generation.hold(CHARACTER_BYTES * len(delta.text) + BLOCK_BYTES * num_opened)
        if delta.finish_reason is not None:
            self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
            events += self._close(is_whole=delta.finish_reason == "stop")
            await self.conclude()
            events += self.ended()
        return events

    def _take(self, delta: creche.Delta) -> Sliced[list[Json]]:
        self.count(delta.token_ids)
        events: list[Json] = []
        for pieces in self.generation.pieces(delta):
            events += chain.from_iterable(map(self._add, pieces))
            yield
        return events

    def _add(self, piece: Piece) -> Iterator[Json]:
        if piece.kind == "end":
            self.blocks[-1].is_whole = True
            yield from self._close(is_whole=True)
            return
        if piece.kind != "arguments" and (
            piece.kind == "name" or not self._open or self._open.kind != piece.kind
        ):
            yield from self._close(is_whole=True)
            index = len(self.blocks)
            self._open = Block("call", index, piece.text) if piece.kind == "name" else Block(piece.kind, index)
            self.blocks.append(self._open)
            yield from self.opened(self._open)
        if piece.kind != "name":
            self.blocks[-1].data += piece.text.encode()
            yield self.grew(self.blocks[-1], piece.text)

    def _close(self, *, is_whole: bool) -> Iterator[Json]:
        """A call is whole only if its own end came."""
        if block := self._open:
            self._open = None
            block.is_whole |= is_whole and block.kind != "call"
            yield from self.closed(block)
