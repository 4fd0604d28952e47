"""Getting new weights ready while the old ones are served.

Each rank gets a *standby*: a second loader, which checks the new weights and on a CPU loads them. A commit only
tells each replica to take its standbys at its next start, so the switch costs a fork and a warm-up.
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import attrs
import trio
from msgspec.structs import replace

from creche.engine.control.updates import Staged
from creche.engine.errors import InvalidRequestError, StartupError
from creche.engine.models.checkpoints.hub import token_of
from creche.engine.models.checkpoints.succession import Incumbent, Successor, find_successor
from creche.engine.processes.loaders import Edition, Loaders, for_each
from creche.engine.processes.threads import in_thread
from creche.engine.processes.workers import Workers
from creche.engine.text.loading import VOCABULARY_FILES
from creche.engine.text.tokenizer import HubTokenizer
from creche.engine.worker.messages import Assignment


class Stager:
    def __init__(self, assignment: Assignment, incumbent: Incumbent, replicas: Sequence[Workers]) -> None:
        self._assignment, self._incumbent, self._replicas = assignment, incumbent, replicas

    @asynccontextmanager
    async def stage(self, folder: str) -> AsyncIterator[Staged]:
        """A `StageWeights`. Its commit refuses too, if what was checked has been lost since."""
        timeout_s, standbys = self._assignment.options.load_timeout, list[Loaders]()

        def commit() -> None:
            with _refusing(folder):
                _check_still_ready(successor, standbys)
            self._incumbent = attrs.evolve(self._incumbent, stamps=successor.stamps)
            # What comes back is only ever standbys that an earlier commit gave a replica that never started.
            standbys[:] = [unused for own in standbys if (unused := self._replicas[own.replica].hand_over(own))]

        try:
            with _refusing(folder), trio.move_on_after(timeout_s) as timer:
                successor = await in_thread(find_successor, folder, self._incumbent, self._assignment.options)
                edition = self._edition_of(successor)
                standbys += [workers.loaders.successors(edition) for workers in self._replicas]
                try:
                    await self._load(standbys, await in_thread(_tokenizer_json, successor))
                finally:  # whatever else went wrong, a file that was changing is the likelier cause
                    await in_thread(successor.check_untouched)
            if timer.cancelled_caught:
                raise _refusal(folder, f"checking it took over {timeout_s:g} s (--load-timeout)")
            yield Staged(edition.digest, commit)
        finally:
            for own in standbys:
                await own.aclose()

    def _edition_of(self, successor: Successor) -> Edition:
        config, files = successor.checkpoint.config, tuple(successor.stamps)
        return Edition(replace(self._assignment, config=config, files=files, options=successor.options))

    async def _load(self, standbys: Sequence[Loaders], tokenizer_json: bytes | None) -> None:
        """A replica that has lost a loader may have no machine, so it loads for itself when it comes back."""
        everyone = range(len(standbys))
        chosen = [n for n in everyone if not self._replicas[n].loaders.missing] or everyone
        # All check that there is memory for all before any takes some.
        await for_each(chosen, lambda n: standbys[n].audition(tokenizer_json))
        await for_each(chosen, lambda n: standbys[n].load(standbys[n].ranks, self._replicas[n].num_blocks))


def _check_still_ready(successor: Successor, standbys: Sequence[Loaders]) -> None:
    """The running requests may have taken minutes to finish."""
    loaders = [loader for own in standbys for loader in own.by_rank.values()]
    if any(loader.channel.is_readable for loader in loaders):  # an idle loader says nothing, so it has closed
        raise StartupError("a loader that had checked it has died since: ask again")
    if any(loader.gpu for loader in loaders):  # there, the new workers have yet to read the files
        successor.check_untouched()


def _tokenizer_json(successor: Successor) -> bytes | None:
    """None if the folder has no tokenizer, or if a server that was started on it would use another."""
    folder, options = successor.checkpoint.folder, successor.options
    if options.tokenizer or not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        return None
    if not (file := folder / "tokenizer.json").is_file():
        return HubTokenizer(folder, None, options.trust_remote_code, token_of(options)).to_json()
    try:
        return file.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {file.name}: {error.strerror}") from error


@contextmanager
def _refusing(folder: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise _refusal(folder, str(error)) from error


def _refusal(folder: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"the weights in {folder!r} were not taken: {reason}", "weight_dir")
