"""Blocking work on a model's files, which must not hold up a cancellation."""

from functools import partial

import trio

in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)
