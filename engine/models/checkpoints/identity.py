"""The identity of a model's files, so that whatever loads them again loads the same model or nothing."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import attrs

from creche.engine.errors import StartupError
from creche.engine.models.config import ModelConfig

PART_BYTES = 64 << 20  # each part of a file has its own checksum, so that threads can share the work
READ_BYTES = 1 << 20
MAX_THREADS = 16
REMEDY = "put the original back, or serve the new one by an update of the weights or a restart"

Stamp = tuple[int, ...]  # a file's inode, size and times


@attrs.frozen
class Identity:
    """A stamp and a checksum for each file. While no stamp changes, no checksum is computed again."""

    stamps: tuple[Stamp, ...]
    checksums: tuple[bytes, ...]

    def digest(self, config: ModelConfig) -> str:
        """Of the files' contents alone. Dummy weights have no files, and follow from the config."""
        return sha256(b"".join(self.checksums) or repr(attrs.evolve(config, foreign=None)).encode()).hexdigest()


def files_of(config: ModelConfig, files: Sequence[str]) -> list[str]:
    """The files that a loader reads. For a foreign model, transformers also reads the config and any code."""
    if config.foreign is None:
        return list(files)
    folder = Path(config.foreign.folder)
    return [*files, *map(str, [folder / "config.json", *sorted(folder.glob("*.py"))])]


@contextmanager
def unchanged(files: Sequence[str], known: Identity | None) -> Iterator[Identity]:
    """Wrap the reading of `files` in this. Raises `StartupError` unless they match `known` throughout."""
    stamps = tuple(map(_stamp, files))
    identity = known if known and known.stamps == stamps else Identity(stamps, tuple(map(_checksum, files)))
    if known and identity.checksums != known.checksums:
        pairs = zip(files, identity.checksums, known.checksums, strict=False)
        name = next((Path(file).name for file, new, old in pairs if new != old), "the model's code")
        raise StartupError(f"{name} has changed since the model was loaded: {REMEDY}")
    yield identity
    for file, stamp in zip(files, stamps, strict=True):
        if _stamp(file) != stamp:
            raise StartupError(f"{Path(file).name} changed while the model was loading: start creche again")


def stamps_of(files: Sequence[str]) -> dict[str, Stamp]:
    return {file: _stamp(file) for file in files}


def _stamp(file: str) -> Stamp:
    try:
        stat = os.stat(file)
    except OSError as error:
        raise StartupError(f"cannot read {Path(file).name} ({error.strerror}): put it back") from error
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _checksum(file: str) -> bytes:
    """The threads have ended by the time a loader forks."""

    def of_part(start: int) -> bytes:
        total = sha256()
        for offset in range(start, start + PART_BYTES, READ_BYTES):
            total.update(os.pread(opened.fileno(), READ_BYTES, offset))
        return total.digest()

    try:
        with open(file, "rb") as opened, ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as threads:
            starts = range(0, os.fstat(opened.fileno()).st_size, PART_BYTES)
            return sha256(b"".join(threads.map(of_part, starts))).digest()
    except OSError as error:
        raise StartupError(f"cannot read {Path(file).name}: {error.strerror}") from error
