"""A request's life. Its state is where its task has got to; there is no status field to keep in step."""

import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache, partial

import attrs
import trio

from creche.engine.device.protocol import RowResult
from creche.engine.errors import CrecheError, DeadlineError, EngineStoppedError, GenerationError
from creche.engine.events import Ended, Finished, Generated, Observer
from creche.engine.requests.outbox import Outbox
from creche.engine.requests.pooling import Pooling
from creche.engine.requests.request import Choice, Request
from creche.engine.requests.results import Delta
from creche.engine.requests.transcript import AnyTranscript, Transcript, VectorTranscript
from creche.engine.requests.window import Window
from creche.engine.scheduling.replicas import Replicas
from creche.engine.scheduling.residency import Ticket
from creche.engine.text.stream import prepare_stops
from creche.engine.text.tokenizer import Tokenizer
from creche.engine.tuning import Adapter, WeightsId
from creche.nursery import Bell

log = logging.getLogger(__name__)


@attrs.define
class _Times:
    """When things happened to one choice. Infinity means not yet."""

    latest: float  # its latest token, or its arrival until it has one
    admitted: float = math.inf  # its first admission
    first: float = math.inf  # its first token


class Life:
    def __init__(
        self,
        request: Request,
        deadline: float,
        window: Window,
        outbox: Outbox,
        replicas: Replicas,
        tokenizer: Tokenizer,
        emit: Observer,
        fingerprint_of: Callable[[WeightsId, Adapter | None], str],
    ) -> None:
        self.request = request
        self.scope = trio.CancelScope(deadline=deadline)  # the request scope
        self.outbox = outbox
        self.transcripts: list[AnyTranscript] = []  # of the choices that have come through the window
        self.tickets: list[Ticket] = []
        self.weights: WeightsId | None = None  # None while a pause or an update keeps it from starting
        self.poison: bytes | None = None  # if it was blamed, the fingerprint key by which to refuse repeats
        self.cached_by_choice: Counter[int] = Counter()  # tokens found in the cache, for each prompt's first
        self.num_cached_tokens = 0
        self.over = trio.Event()
        self._times: list[_Times] = []
        self.window = window
        self._replicas = replicas
        self._tokenizer = tokenizer
        self._stops = lru_cache(maxsize=1)(prepare_stops)
        self._emit = emit
        self._fingerprint_of = fingerprint_of
        self._ending: tuple[str, Exception] | None = None

    @property
    def begun(self) -> bool:
        return self.weights is not None

    @property
    def system_fingerprint(self) -> str | None:
        return self._fingerprint_of(self.weights, self.request.adapter) if self.weights else None

    @property
    def num_output_tokens(self) -> int:
        return sum(len(transcript.output) for transcript in self.transcripts)

    @property
    def has_results(self) -> bool:
        return any(transcript.output or transcript.finished for transcript in self.transcripts)

    @property
    def num_preemptions(self) -> int:
        return sum(ticket.num_preemptions for ticket in self.tickets)

    @property
    def replica(self) -> int:
        """The last that its first choice queued for."""
        return (self.tickets and self.tickets[0].replica) or 0

    def cancel(self, outcome: str, error: Exception) -> None:
        """End the request for this reason, unless it is already ending for another."""
        if not self.scope.cancel_called:
            self._ending = outcome, error
            self.scope.cancel()

    async def run(self, enter: Callable[[], Awaitable[WeightsId]]) -> None:
        try:
            with self.scope:
                self.weights = await enter()
                async with trio.open_nursery() as siblings:
                    for choice in self.request.choices:
                        delay_s = await self.window.enter(choice.admission_cost)
                        transcript, ticket = self._begin(choice), self._issue_ticket(choice, delay_s)
                        siblings.start_soon(self._contain, transcript, ticket, name=f"choice {choice.index}")
        finally:
            self._end()

    async def _generate(self, transcript: AnyTranscript, ticket: Ticket) -> None:
        should_leave = Bell()
        take = partial(self._take, transcript, ticket, should_leave)
        while not transcript.finished:
            # This is not a checkpoint if there is room, so a preempted choice queues again at once.
            await self.outbox.wait_for_room()
            with self._replicas.reside(
                ticket, transcript.token_ids, transcript.choice.recipe, transcript.unscored, take
            ):
                while not (transcript.finished or self.outbox.full):
                    await should_leave.wait()

    def _take(self, transcript: AnyTranscript, ticket: Ticket, should_leave: Bell, result: RowResult) -> None:
        """The step loop calls this with each result, since waking a task costs as much as a token's work."""
        try:
            if not transcript.finished and (delta := transcript.extend(result)):
                self._deliver(transcript, delta, ticket.replica or 0)
        except Exception as error:
            self._fail(transcript.choice, error)
        if transcript.finished or self.outbox.full:
            should_leave.ring()

    async def _contain(self, transcript: AnyTranscript, ticket: Ticket) -> None:
        try:
            await self._generate(transcript, ticket)
            self.window.finished()
        except Exception as error:
            self._fail(transcript.choice, error)
        finally:
            self._replicas.retire(ticket)

    def _fail(self, choice: Choice, cause: Exception) -> None:
        """The error boundary: a choice that fails ends its own request, and no other."""
        if isinstance(cause, CrecheError):
            if not self.scope.cancel_called:  # log once, since siblings tend to fail together
                log.error("Request %r failed: %s", self.request.id, cause)
            self.cancel("error", cause.about(choice.prompt_index).with_traceback(None))
        else:
            log.error("Request %r failed", self.request.id, exc_info=cause)
            failure = GenerationError("the request failed with an internal error; see the log")
            failure.__cause__ = cause
            self.cancel("error", failure.about(choice.prompt_index))

    def _begin(self, choice: Choice) -> AnyTranscript:
        task = choice.task
        self._times.append(_Times(self.request.arrival))
        self.transcripts.append(
            VectorTranscript(choice)
            if isinstance(task, Pooling)
            else Transcript(choice, task, self._stops(task.stop), self._tokenizer)
        )
        return self.transcripts[-1]

    def _issue_ticket(self, choice: Choice, delay_s: float) -> Ticket:
        """Make a ticket that queues the choice as if it had arrived `delay_s` after its request."""
        request = self.request
        ticket = Ticket(
            request_id=request.id,
            serial=request.serial,
            request_scope=self.scope,
            input=attrs.evolve(choice.input, weights=self.weights),
            adapter=request.adapter,
            priority=request.priority,
            queue_order=self._replicas.queue_order(request.arrival + delay_s, request.priority),
            tenant=request.tenant.name,
            weight=request.tenant.weight,
            cache_group=request.cache_group,
            fingerprint=choice.fingerprint,
            is_whole=choice.recipe.is_whole,
            blame=partial(self._blame, choice),
            on_admitted=partial(self._admitted, choice),
        )
        self.tickets.append(ticket)
        return ticket

    def _admitted(self, choice: Choice, num_cached_tokens: int) -> None:
        times = self._times[choice.index]
        if times.admitted == math.inf:
            times.admitted = trio.current_time()
            self.window.admitted(choice.admission_cost)
            if choice.recipe.choice == 0:
                self.cached_by_choice[choice.index] = num_cached_tokens
                self.num_cached_tokens += num_cached_tokens

    def _blame(self, choice: Choice, key: bytes) -> None:
        self.poison = key
        error = GenerationError("this request crashes or hangs the model, and was ended")
        self.cancel("error", error.about(choice.prompt_index))

    def _deliver(self, transcript: AnyTranscript, delta: Delta, replica: int) -> None:
        self.outbox.put(delta)
        choice, request, now = transcript.choice, self.request, trio.current_time()
        times = self._times[choice.index]
        num_tokens = len(delta.token_ids)
        first = len(transcript.output) == num_tokens
        waited_s, times.latest = now - times.latest, now
        num_prompt_tokens = len(choice.prompt) if first else 0
        self._emit(
            Generated(request.id, num_prompt_tokens, num_tokens, delta.finish_reason, first, waited_s, replica)
        )
        if first:
            times.first = now
        if delta.finish_reason:
            self._emit(
                Finished(
                    request_id=request.id,
                    num_prompt_tokens=len(choice.prompt),
                    num_tokens=len(transcript.output),
                    queue_s=times.admitted - request.arrival,
                    prefill_s=times.first - times.admitted,
                    decode_s=now - times.first,
                    replica=replica,
                )
            )

    def _end(self) -> None:
        error: Exception | None
        if sum(transcript.finished for transcript in self.transcripts) == len(self.request.choices):
            outcome, error = "finished", None
        elif self._ending is not None:
            outcome, error = self._ending
        elif self.scope.cancel_called:
            timeout = self.scope.deadline - self.request.arrival
            outcome, error = "timeout", DeadlineError(f"the request did not finish within its {timeout:g} s")
        else:
            outcome, error = "shutdown", EngineStoppedError("the engine stopped before the request finished")
        self.outbox.end(error)
        self.over.set()
        self._emit(self._summary(outcome))
        # Break the cycle through the tickets' callbacks, or the prompts would stay until a garbage collection.
        self.tickets.clear()

    def _summary(self, outcome: str) -> Ended:
        def since_arrival(moments: Iterable[float]) -> float | None:
            return (
                None
                if (earliest := min(moments, default=math.inf)) == math.inf
                else earliest - self.request.arrival
            )

        return Ended(
            request_id=self.request.id,
            outcome=outcome,
            num_prompt_tokens=self.request.num_prompt_tokens,
            num_tokens=self.num_output_tokens,
            duration_s=trio.current_time() - self.request.arrival,
            queue_s=since_arrival(times.admitted for times in self._times),
            first_token_s=since_arrival(times.first for times in self._times),
            num_cached_tokens=self.num_cached_tokens,
            num_preemptions=self.num_preemptions,
            replica=self.replica,
            tenant=self.request.tenant.name,
            serial=self.request.serial,
        )
