"""What stops a whole run. A bad line does not: it gets a row."""

from collections.abc import Iterator
from contextlib import contextmanager

import creche


class BatchError(creche.CrecheError):
    """The run cannot start or go on. The message is one line that says what to change."""


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise BatchError(f"cannot {action}: {getattr(error, 'strerror', None) or error}") from error
