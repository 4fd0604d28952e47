"""What the planner knows about a choice: a ticket for its whole life, and a residency for each stay."""

from collections.abc import Callable, Sequence
from typing import Protocol

import attrs

from creche.engine.device.protocol import Opening, Row, RowResult
from creche.engine.memory.lease import Lease
from creche.engine.memory.prefix import PrefixKeys
from creche.engine.scheduling.input import Fingerprint, Input
from creche.engine.tuning import Adapter


class Scope(Protocol):
    """The part of `trio.CancelScope` that the planner needs, so that it does not import trio."""

    @property
    def cancel_called(self) -> bool: ...

    def cancel(self) -> None: ...


@attrs.define(eq=False)
class Swapped:
    """A choice's first `num_tokens` of KV, in the swap space."""

    lease: Lease
    num_tokens: int
    complete: bool = False  # the copy out has been answered
    publishes: bool = True  # False if it dates from before a reset of the prefix cache


@attrs.define(eq=False, kw_only=True)
class Ticket:
    request_id: str
    serial: int = 0  # its request's
    request_scope: Scope
    input: Input
    priority: int = 0
    queue_order: tuple[float, int]  # fixed on arrival; the lowest goes first, and the second part breaks ties
    tenant: str = "default"
    weight: float = 1.0  # its tenant's
    cache_group: int | None = 0  # blocks are shared only within a group; None shares with nobody
    fingerprint: Fingerprint = attrs.Factory(Fingerprint)
    adapter: Adapter | None = None
    is_whole: bool = False  # its prompt cannot be cut into chunks
    # Ends the request as poison. It is given the fingerprint key by which to refuse repeats of the request.
    blame: Callable[[bytes], None] = lambda key: None
    on_admitted: Callable[[int], None] = lambda num_cached_tokens: None
    retired: bool = False  # its choice has ended
    swapped: Swapped | None = None
    num_preemptions: int = 0
    num_charged: int = 0  # positions before this cost its tenant nothing more, even if they are computed again
    replica: int | None = None  # the last that it queued for
    arithmetic: str = ""  # of the device that began its answer

    def prefix_keys(self, token_ids: Sequence[int], block_size: int) -> PrefixKeys | None:
        if self.cache_group is None:
            return None
        return PrefixKeys(token_ids, block_size, b"%d %s" % (self.cache_group, self.input.namespace))

    def may_preempt(self, other: "Ticket") -> bool:
        """True if both more urgent and ahead in the queue, so that no two can keep preempting each other."""
        return self.priority < other.priority and self.queue_order < other.queue_order


@attrs.define(eq=False)
class Account:
    """What one tenant has had of one device. See shares.py."""

    weight: float = 1.0
    clock: float = 0.0  # the tokens computed for it, over its weight
    has_been_served: bool = False
    num_waiting: int = 0
    num_residents: int = 0
    last_chunk: int = 0  # the number of the last chunk of a prompt that it was given


@attrs.define(eq=False, kw_only=True)
class Residency:
    """One stay on the device, from joining the queue to leaving by any route. It is never reused.

    Its positions keep this order: `computed` <= `planned`, and `computed` <= `stop`.
    """

    id: int
    ticket: Ticket
    opening: Opening
    scope: Scope
    lease: Lease
    deliver: Callable[[RowResult], None]
    token_ids: list[int]
    keys: PrefixKeys | None  # None if its blocks stay out of the prefix cache
    prefill_stop: int  # positions before this have known tokens, and may be computed many at a time
    stop: int  # no position from this on is ever computed: the last token sampled is not fed back
    account: Account = attrs.field(init=False)  # set as it joins the queue
    computed: int = 0  # positions that the device has confirmed
    planned: int = 0  # positions in the steps sent so far, if none of their drafts is accepted
    draft_room: int = 0  # the room for drafts in those of them that are unanswered
    num_accepted: int = 0  # drafted tokens, which a `Row` does not count
    num_sent_blocks: int = 0  # how far along its tables the device has been told of their blocks
    num_published: int = 0  # in each table, blocks that have been offered to the prefix cache
    last_step: int | None = None  # the number of the last step that it was in
    awaits_mask: bool = False  # its grammar mask is not ready, so it must stop before any position that samples
    ended: bool = False  # it has finished, failed, been evicted or left

    @property
    def alive(self) -> bool:
        """False as soon as either scope is cancelled, even before its task has had a turn to leave."""
        return not (self.ended or self.ticket.request_scope.cancel_called)

    @property
    def in_prefill(self) -> bool:
        return self.planned < self.prefill_stop

    @property
    def reach(self) -> int:
        """The furthest position at which its next row may turn out to start."""
        return min(self.planned + self.draft_room, self.stop - 1)

    @property
    def scores_prompt(self) -> bool:
        """Whether it was opened with prompt logprobs still to compute."""
        first, stop = self.opening.unscored
        return first < stop

    @property
    def num_reusable_tokens(self) -> int:
        """How many leading positions need no logits, so that their KV may come from elsewhere."""
        return (self.opening.unscored[0] if self.scores_prompt else self.prefill_stop) - 1

    def num_sampled(self, start: int, stop: int) -> int:
        """How many of these positions need logits."""
        if stop > self.prefill_stop or self.scores_prompt:
            return stop - start
        return int(stop == self.prefill_stop)

    def next_row(self, stop: int, draft_room: int = 0, draft_cost: float = 0) -> Row:
        """Make the row for its positions up to `stop`, and count them and its new blocks as sent."""
        lease, shift = self.lease, self.num_accepted
        unsent = range(self.num_sent_blocks, lease.length)
        new_blocks = tuple([table[index] for index in unsent for table in lease.tables]) if unsent else ()
        row = Row(self.id, self.planned - shift, stop - shift, new_blocks, draft_room, draft_cost)
        self.planned, self.num_sent_blocks = stop, lease.length
        self.draft_room += draft_room
        return row

    def rewind(self) -> None:
        """Go back to its confirmed positions, for a new device that has its KV and knows nothing else of it."""
        self.opening = attrs.evolve(self.opening, token_ids=tuple(self.token_ids))
        self.planned = self.computed
        self.draft_room = self.num_accepted = self.num_sent_blocks = 0
        self.awaits_mask = self.opening.has_grammar

    def extent_of(self, row: Row) -> Row:
        """All the positions that its oldest unanswered row may compute, counting every token."""
        return Row(self.id, row.start + self.num_accepted, row.stop + self.num_accepted + row.draft_room)
