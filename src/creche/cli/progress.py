"""What `creche run-batch` shows: a bar on a terminal or else lines in the log, and a summary."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import creche
from creche.batch.output import Output

log = logging.getLogger(__name__)

LOG_INTERVAL_S = 10.0


class Progress:
    def __init__(self, output: Output, num_requests: int) -> None:
        self._output = output
        self._num_requests = num_requests
        self._num_earlier = output.num_rows
        self._num_prompt_tokens = self._num_tokens = 0
        self._duration_s = 0.0
        self._last_logged = time.monotonic()

    @contextmanager
    def watching(self, engine: creche.Engine, *, may_draw: bool) -> Iterator[Callable[[], object]]:
        """Yields what to call as each line ends."""
        began = self._last_logged = time.monotonic()
        with ExitStack() as exits:
            exits.enter_context(engine.observe(self._count_tokens, only=[creche.events.Ended]))
            on_row: Callable[[], object] = self._log_if_due
            if may_draw and sys.stderr.isatty():
                exits.enter_context(logging_redirect_tqdm([logging.getLogger("creche")]))
                # Lines end in bursts, so only the mean rate gives a steady estimate.
                bar = tqdm(total=self._num_requests, initial=self._num_earlier, unit="line", smoothing=0)
                on_row = exits.enter_context(bar).update
            try:
                yield on_row
            finally:
                self._duration_s = time.monotonic() - began

    def summarize(self) -> None:
        output, duration_s = self._output, self._duration_s
        num_left = self._num_requests - output.num_rows
        facts = [self._counts()]
        if self._num_earlier:
            facts.append(f"{self._num_earlier:,} were there already")
        if duration_s:
            num_in, num_out = self._num_prompt_tokens, self._num_tokens
            facts.append(
                f"{num_in:,} tokens in and {num_out:,} out in {duration_s:.1f} s, "
                f"or {num_in / duration_s:.0f} and {num_out / duration_s:.0f} a second"
            )
        fields = {
            "num_answered": output.num_rows - output.num_failed,
            "num_failed": output.num_failed,
            "num_left": num_left,
            "num_prompt_tokens": self._num_prompt_tokens,
            "num_tokens": self._num_tokens,
            "duration_s": round(duration_s, 4),
        }
        if output.first_error:
            log.warning("The first error is on %s", output.first_error[1])
        log.info("%s: %s", output.path, "; ".join(facts), extra={"fields": fields})
        if num_left:
            log.info("Run the same command again for the other %s", f"{num_left:,}")

    def _counts(self) -> str:
        output = self._output
        return (
            f"{output.num_rows:,} of {self._num_requests:,} lines done, of which {output.num_failed:,} failed"
        )

    def _log_if_due(self) -> None:
        if time.monotonic() - self._last_logged >= LOG_INTERVAL_S:
            self._last_logged = time.monotonic()
            log.info("%s", self._counts())

    def _count_tokens(self, event: creche.events.Event) -> None:
        if isinstance(event, creche.events.Ended):
            self._num_prompt_tokens += event.num_prompt_tokens
            self._num_tokens += event.num_tokens
