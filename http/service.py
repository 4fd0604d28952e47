"""What the routes share: the engine once it has loaded, and whether the server is draining."""

import logging
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

import attrs
import trio

import creche
from creche.engine.formats.chat_format import ChatFormat
from creche.http.errors import RETRY_SOON, ApiError
from creche.http.metrics.history import History
from creche.http.metrics.prometheus import Metrics
from creche.http.options import ServerOptions
from creche.http.tenants import Tenants
from creche.http.tracing import Tracing, Untraced
from creche.http.transport.budget import Budget

log = logging.getLogger(__name__)

DEFAULT_BUDGET_BYTES = 1 << 30
MAX_CHOICES = 2048  # in one request


class Service:
    def __init__(self, model: str, options: ServerOptions) -> None:
        self.options = options
        self.model_names = options.served_model_name or (model,)
        self.model_name = self.model_names[0]
        self.tenants = Tenants(options)
        self.chat_format = ChatFormat()
        self.history = History()
        self.budget = Budget(
            options.max_buffered_bytes or max(DEFAULT_BUDGET_BYTES, 64 * options.max_body_bytes)
        )
        self.metrics = Metrics(self.model_name, self.budget, self.tenants.listed)
        self.tracing: Tracing = Untraced()
        self.engine: creche.Engine | None = None
        self.draining = False
        self.on_loopback = False  # whether every listening socket has a loopback address
        self._loaded = trio.Event()
        self.num_replies = 0  # generations under way
        self._quiet = trio.lowlevel.ParkingLot()

    @contextmanager
    def attach(self, engine: creche.Engine) -> Iterator[None]:
        if taken := [adapter.name for adapter in engine.adapters if adapter.name in self.model_names]:
            raise creche.StartupError(
                f"--lora-modules {taken[0]}: that is the model's own name; choose another"
            )
        self.engine = engine
        self._loaded.set()
        options = self.options
        self.chat_format = ChatFormat.of(
            engine, options.tool_call_parser, options.reasoning_parser, options.enable_auto_tool_choice
        )
        self.metrics.describe(engine)
        with (
            engine.observe(self.metrics.observe),
            engine.observe(self.history.observe),
            engine.observe(self._log, only=[creche.events.Ended]),
            self.tracing.observing(engine),
        ):
            yield

    async def adapter_for(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the model itself. Anything else is a 404."""
        if not model or model in self.model_names:
            return None
        adapters = [adapter.name for adapter in (await self.loaded_engine()).adapters]
        if model not in adapters:
            known = repr(self.model_name) + (f" and the adapters {reprlib.repr(adapters)}" if adapters else "")
            message = f"the model {reprlib.repr(model)} does not exist; this server has {known}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return model

    @contextmanager
    def submitting(self, num_choices: int, tenant: creche.Tenant, param: str) -> Iterator[None]:
        """The block gives the engine a request. Over HTTP, all its choices must have room in the queue."""
        assert self.engine is not None
        if num_choices > (most := min(tenant.room_in(self.engine.options.max_num_queued_reqs), MAX_CHOICES)):
            what = "n times the number of prompts" if param == "n" else f"the length of {param}"
            raise creche.InvalidRequestError(f"{what} is {num_choices}, and may be at most {most}", param)
        try:
            with self.counting_refusals(tenant):
                yield
        except creche.InvalidRequestError as error:
            if error.param != "adapter":
                raise
            # It has been unloaded since `adapter_for` found it.
            raise ApiError(404, str(error), param="model", code="model_not_found") from None

    @contextmanager
    def counting_refusals(self, tenant: creche.Tenant) -> Iterator[None]:
        try:
            yield
        except creche.OverShareError:
            self.metrics.tenants.count_refusal(tenant.name)
            raise

    def _log(self, event: creche.events.Event) -> None:
        if isinstance(event, creche.events.Ended) and not self.options.disable_log_requests:
            fields = {k: round(v, 4) if isinstance(v, float) else v for k, v in attrs.asdict(event).items()}
            log.info("%s", _describe(event), extra={"fields": fields})

    def why_not_ready(self) -> str | None:
        if self.draining:
            return "draining"
        if self.engine is None:
            return "loading"
        if self.engine.is_paused:
            return "paused"
        return None if self.engine.is_ready else "restarting"

    async def loaded_engine(self) -> creche.Engine:
        """The engine, after waiting for it if the model is still loading."""
        if self.engine is None:
            await self._loaded.wait()
        assert self.engine is not None
        return self.engine

    @contextmanager
    def replying(self) -> Iterator[None]:
        """Count a generation as under way, up to the last byte of its reply, so that `drain` waits for it."""
        if self.draining:
            raise ApiError(503, "the server is shutting down", code="draining", headers=RETRY_SOON)
        self.num_replies += 1
        try:
            yield
        finally:
            self.num_replies -= 1
            self._quiet.unpark_all()

    async def drain(self) -> None:
        self.draining = True
        while self.num_replies:
            await self._quiet.park()


def _describe(ended: creche.events.Ended) -> str:
    facts = [f"{ended.num_prompt_tokens} tokens in", f"{ended.num_tokens} out", f"{ended.duration_s:.2f} s"]
    if ended.queue_s is not None:
        facts.append(f"queued {ended.queue_s:.2f} s")
    if ended.first_token_s is not None:
        facts.append(f"first token at {ended.first_token_s:.2f} s")
    if ended.num_cached_tokens:
        facts.append(f"{ended.num_cached_tokens} cached")
    if ended.num_preemptions:
        facts.append(f"preempted x{ended.num_preemptions}")
    if ended.tenant != creche.Tenant().name:
        facts.append(f"tenant {ended.tenant!r}")
    return f"Request {ended.request_id!r} {ended.outcome}: {', '.join(facts)}"
