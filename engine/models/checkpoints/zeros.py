"""Recognizing a file that was given its full size at once, and whose end has not been written yet.

Such a file is well formed, and its missing weights read as zeros. A sound one may end in zeros too, such as the
rows that pad an embedding. So a tensor may end in as many zeros as it does in the model that is being served.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

import attrs
import msgspec

from creche.engine.errors import StartupError
from creche.engine.models.checkpoints.tensors import plain_name
from creche.engine.models.native.layout import EMBEDDING, HEAD

MIN_ZEROS = 128  # fewer in a row may be chance, in a pruned matrix
READ_BYTES = 1 << 12
OFTEN_ZERO = ("bias", "g_idx", "zero_point", "qzeros", "_ids")  # how such tensors' names end


@attrs.frozen
class _Tail:
    name: str
    size: int
    num_zeros: int  # the values at the tensor's end that are zero


def count_last_zeros(files: Sequence[str]) -> dict[str, int]:
    """How many zeros each tensor ends in, if any. Experts are left out, since there may be many thousands."""
    tails = (tail for file in files for tail in _tails(file, without=".experts."))
    return {_key(tail.name): tail.num_zeros for tail in tails if tail.num_zeros}


def check_written_to_the_end(file: str, usual: Mapping[str, int]) -> None:
    for tail in _tails(file):
        is_usual = tail.name.endswith(OFTEN_ZERO) or tail.num_zeros <= usual.get(_key(tail.name), 0)
        if not is_usual and tail.num_zeros >= min(MIN_ZEROS, tail.size):
            raise StartupError(
                f"{PurePath(file).name} ends in zeros where tensor {tail.name} should be, so it has not been "
                "written to its end: wait for its writer, or save it again"
            )
        if tail.num_zeros < tail.size:
            return


def _key(name: str) -> str:
    """A tied pair may be saved under either name."""
    return plain_name(name).replace(HEAD, EMBEDDING)


def _tails(file: str, without: str | None = None) -> Iterator[_Tail]:
    """From the file's last tensor to its first. A file is its header's size, the header, and the tensors."""
    with open(file, "rb") as opened:
        header = msgspec.json.decode(opened.read(int.from_bytes(opened.read(8), "little")))
        header.pop("__metadata__", None)
        for name in sorted(header, key=lambda name: header[name]["data_offsets"], reverse=True):
            start, stop = (opened.tell() + offset for offset in header[name]["data_offsets"])
            size = math.prod(header[name]["shape"])
            if size and not (without and without in name):
                yield _Tail(name, size, _zero_bytes(opened.fileno(), start, stop) * size // (stop - start))


def _zero_bytes(fd: int, start: int, stop: int) -> int:
    for end in range(stop, start, -READ_BYTES):
        begin = max(end - READ_BYTES, start)
        if written := os.pread(fd, end - begin, begin).rstrip(b"\0"):
            return stop - begin - len(written)
    return stop - start
