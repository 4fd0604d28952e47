"""A request once it has passed the door: frozen, in range, and certain to be able to finish alone."""

import uuid
from functools import cached_property
from typing import TypedDict

import attrs

from creche.engine import checks
from creche.engine.device.protocol import Recipe
from creche.engine.requests.pooling import Pooling
from creche.engine.requests.sampling import RequestPart, Sampling
from creche.engine.requests.tenant import Tenant, as_tenant
from creche.engine.scheduling.input import Fingerprint, Input
from creche.engine.tuning import Adapter


class TermKeywords(TypedDict, total=False):
    """`Terms`, as the keywords of a call."""

    priority: int
    timeout: float | None
    request_id: str | None
    cache_salt: str | None
    tenant: str | Tenant | None
    adapter: str | None


def _label(request_id: str | None) -> str:
    return uuid.uuid4().hex if request_id is None else request_id


@attrs.frozen(kw_only=True)
class Terms(RequestPart):
    """What a caller may ask of the scheduler."""

    request_id: str = attrs.field(default=None, converter=_label, validator=checks.text(256))
    priority: int = attrs.field(default=0, validator=checks.integer(-(2**31), 2**31 - 1))
    timeout: float | None = attrs.field(default=None, validator=checks.number(0, above=True))
    cache_salt: str | None = attrs.field(default=None, validator=checks.text(1024))
    tenant: Tenant = attrs.field(default=None, converter=as_tenant)
    adapter: str | None = attrs.field(default=None, validator=checks.text(4096))  # its name

    def __attrs_post_init__(self) -> None:
        if (most := self.tenant.most_urgent) is not None and self.priority < most:
            raise self.refusal("priority", f"may not be below {most} for the tenant {self.tenant.name!r}")


@attrs.frozen(kw_only=True)
class Choice:
    """One answer to generate, or one vector to pool."""

    index: int  # among all of the request's choices, across its prompts
    prompt_index: int | None  # by which errors name its prompt; None if the request has only one
    task: Sampling | Pooling
    input: Input
    recipe: Recipe
    fingerprint: Fingerprint
    starts_thinking: bool = False  # the prompt has opened the model's reasoning
    grammar_bytes: int = 0  # what its compiled grammar takes in the worker, if no earlier choice shares that
    admission_cost: int  # roughly what admitting it costs the host and the device, in tokens; see `Window`

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.input.token_ids


@attrs.frozen(kw_only=True)
class Request:
    id: str
    serial: int  # its own, whereas an id may repeat
    arrival: float
    priority: int
    tenant: Tenant
    adapter_name: str | None
    adapter: Adapter | None  # the one that had that name when the request arrived
    choices: tuple[Choice, ...]  # the `n` choices of the first prompt, then those of the next
    cache_group: int | None  # see `Ticket`

    @cached_property
    def num_prompt_tokens(self) -> int:
        """A prompt counts once, however many choices it has."""
        return sum(len(choice.prompt) for choice in self.choices if choice.recipe.choice == 0)
