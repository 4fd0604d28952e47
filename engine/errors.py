"""Every error that the engine raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class CrecheError(Exception):
    """The base of creche's errors."""

    index: int | None = None  # of the prompt at fault, in a request that has several

    def about(self, index: int | None) -> Self:
        """Make the error name that prompt."""
        if index is not None and self.index is None:
            self.index, self.args = index, (f"prompt {index}: {self}",)
        return self


class StartupError(CrecheError):
    """The engine or the server cannot start. The message is one line that says what to change."""


class InvalidRequestError(CrecheError, ValueError):
    """The request was refused, or its own constraints left no next token. `param` names the field at fault.

    `code` is "context_length_exceeded" if the request cannot fit in the context, and otherwise None.
    `schema` is the label of the one of `Structured`'s `schemas` that is at fault, if one is.
    """

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, schema: str | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.schema = schema


class OverloadedError(CrecheError):
    """The queue is full. The request did not run, and may be sent again."""


class OverShareError(OverloadedError):
    """The request's tenant has more than its share of the queue. It got no token, and may be sent again."""


class DeadlineError(CrecheError, TimeoutError):
    """The request's timeout passed before it finished."""


class GenerationError(CrecheError):
    """This request failed while it ran. Others are unaffected, and sending it again will not help."""


class AbortedError(CrecheError):
    """An operator ended the request."""

    def __init__(self, message: str = "the request was aborted by an operator") -> None:
        super().__init__(message)


class EngineStoppedError(CrecheError):
    """The engine was closed, or failed for good, before the request finished."""


@contextmanager
def naming_prompt(index: int | None) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        error.about(index)
        raise


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
