"""An adapter's safetensors file, read into numpy as raw bits.

The safetensors library gives bf16 only to torch, or from a copy of the whole file that it makes with the
interpreter's lock held. It also maps the file, and one that is being saved again could then kill the process.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import attrs
import msgspec
import numpy as np
from numpy.typing import NDArray

from creche.engine import checks
from creche.engine.errors import StartupError, first_line
from creche.engine.models.checkpoints.tensors import check_is_no_pointer

MAX_HEADER_BYTES = 16 << 20
LARGEST = 65504  # that every type in which a worker may keep an adapter can hold

Count = Annotated[int, msgspec.Meta(ge=0)]


@attrs.frozen
class FloatType:
    name: str  # torch's
    num_bytes: int
    largest_bits: int  # of its largest value up to LARGEST. Infinity and NaN have more


FLOAT_TYPES = {
    "F64": FloatType("float64", 8, 0x40EFFC00_00000000),
    "F32": FloatType("float32", 4, 0x477FE000),
    "F16": FloatType("float16", 2, 0x7BFF),
    "BF16": FloatType("bfloat16", 2, 0x477F),
    "F8_E4M3": FloatType("float8_e4m3fn", 1, 0x7E),
    "F8_E5M2": FloatType("float8_e5m2", 1, 0x7B),
}


@attrs.frozen
class Header:
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class TensorFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.num_bytes = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        self._start = 8 + length
        if self._start > min(self.num_bytes, MAX_HEADER_BYTES):
            check_is_no_pointer(str(path))
            raise self._damaged("it has no whole header")
        try:
            fields = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
            fields.pop("__metadata__", None)
            self.headers = {name: msgspec.json.decode(raw, type=Header) for name, raw in fields.items()}
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self._damaged(first_line(error)) from error
        end = 0
        for first, stop in sorted(header.data_offsets for header in self.headers.values()):
            if not end == first <= stop:
                raise self._damaged("its tensors overlap, or leave a gap")
            end = stop
        if self._start + end != self.num_bytes:
            raise self._damaged(f"it has {self.num_bytes:,} bytes instead of {self._start + end:,}")

    def read(self, name: str) -> tuple[str, NDArray[Any]]:
        """torch's name for the tensor's type, and its bits."""
        header = self.headers[name]
        if (kind := FLOAT_TYPES.get(header.dtype)) is None:
            raise StartupError(f"tensor {name} is {checks.show(header.dtype)}: save the adapter in floats")
        first, stop = header.data_offsets
        if stop - first != math.prod(header.shape) * kind.num_bytes:
            raise self._damaged(f"the size of {name} does not fit its shape")
        bits = np.empty(header.shape, f"<u{kind.num_bytes}")
        self._file.seek(self._start + first)
        if self._file.readinto(bits.data) != bits.nbytes:  # type: ignore[attr-defined]
            raise self._damaged("it got shorter while it was read")
        if int((bits & (np.iinfo(bits.dtype).max >> 1)).max()) > kind.largest_bits:
            raise StartupError(
                f"tensor {name} has a value that is not finite, or is over {LARGEST}: its training diverged"
            )
        return kind.name, bits

    def _damaged(self, reason: str) -> StartupError:
        return StartupError(f"{self._path} is damaged or unfinished ({reason}): save or download it again")


@contextmanager
def open_tensor_file(path: Path) -> Iterator[TensorFile]:
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        yield TensorFile(path, file)
        after = os.fstat(file.fileno())
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise StartupError(f"{path} changed while it was read: load it once it has been saved")
