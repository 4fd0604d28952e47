"""Reading tensors from safetensors files, one at a time."""

import math
import zlib
from collections.abc import Callable, Sequence

import torch
from safetensors import safe_open
from torch import Tensor

from creche.engine.errors import StartupError
from creche.engine.models.checkpoints.tensors import (
    MISMATCH,
    NEEDLESS,
    Entry,
    list_tensors,
    missing,
    plain_name,
)
from creche.engine.models.native.layout import cut
from creche.kernels.minifloats import from_exponents

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
FP8 = "F8_E4M3"


class Weights:
    def __init__(self, files: Sequence[str]) -> None:
        self._entries = list_tensors(files)
        self.unread = {entry.label for entry in self._entries.values()}

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such tensor."""
        return entry.shape if (entry := self._find(name)) else ()

    def dtype(self, name: str) -> torch.dtype:
        return DTYPES[self._entry(name, tuple(DTYPES)).dtype]

    def is_fp8(self, name: str) -> bool:
        return (entry := self._find(name)) is not None and entry.dtype == FP8

    def read(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape, tuple(DTYPES))

    def read_part(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Tensor:
        return self.read(name, *shape)[cut(rows), cut(columns)]

    def read_fp8(self, name: str, *shape: int) -> Tensor:
        """As bytes. The kernels would take FP8's two codes for NaN to be numbers, so those are refused."""
        codes = self._read(name, shape, (FP8,)).view(torch.uint8)
        if codes.amax() == 0xFF or codes.view(torch.int8).amax() == 0x7F:
            raise StartupError(f"tensor {name} holds NaN: quantize the model again")
        return codes

    def read_scales(self, name: str, *shape: int) -> Tensor:
        """In fp32. Powers of two may be saved as their exponents."""
        if self._entry(name, (*DTYPES, "F8_E8M0", "U8")).dtype in DTYPES:
            return self.read(name, *shape).float()
        return from_exponents(self.read_bytes(name, *shape))

    def read_bytes(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape, ("U8", "F8_E8M0")).view(torch.uint8)

    def read_integers(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape, ("I32", "I64") if name.endswith("g_idx") else ("I32",))

    def skip(self, name: str) -> None:
        if entry := self._find(name):
            self.unread.discard(entry.label)

    def skip_all(self, *prefixes: str) -> None:
        self.unread -= {entry.label for name, entry in self._entries.items() if name.startswith(prefixes)}

    def _find(self, name: str) -> Entry | None:
        return self._entries.get(plain_name(name))

    def _entry(self, name: str, dtypes: tuple[str, ...]) -> Entry:
        if (entry := self._find(name)) is None:
            raise missing(name)
        if entry.dtype not in dtypes:
            raise StartupError(
                f"tensor {entry.name} is {entry.dtype}, not {' or '.join(dtypes)}: use 16-bit weights"
            )
        return entry

    def _read(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> Tensor:
        entry = self._entry(name, dtypes)
        if entry.shape != shape:
            raise StartupError(f"tensor {entry.label} has shape {entry.shape}, not {shape}: {MISMATCH}")
        # The tensor is a view of the file, so only the part of it that is used is read. The file is opened
        # each time, so that its pages leave our resident memory with the tensor.
        with safe_open(entry.path, framework="pt") as file:
            tensor: Tensor = file.get_tensor(entry.name)
        self.skip(name)
        if (part := entry.part) is None:
            return tensor
        own = tensor[part.expert].T if part.is_transposed else tensor[part.expert]
        return own[part.rows.start : part.rows.stop : part.rows.step]


class DummyWeights(Weights):
    """Random weights, the same each time, for measuring a model from its config alone."""

    def dtype(self, name: str) -> torch.dtype:
        return torch.bfloat16

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = _filled(shape, _random_floats(name, shape))
        if name.endswith(("scales", "weight_scale")):
            return tensor.abs_().mul_(0.2)
        return tensor + 1 if "norm" in name else tensor

    def read_part(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Tensor:
        """Makes only the part. Each of Gemma 4's layers takes a thin slice of one table of billions."""
        pattern = _random_floats(name, shape)
        starts = (torch.arange(rows.start, rows.stop) * shape[1] + columns.start) % len(pattern)
        lines = _filled([len(pattern) + len(columns)], pattern).unfold(0, len(columns), 1)
        return lines[starts]

    def read_integers(self, name: str, *shape: int) -> Tensor:
        return _filled(
            shape, _pattern(shape, torch.int32).random_(-(2**31), 2**31 - 1, generator=_seeded(name))
        )

    def read_fp8(self, name: str, *shape: int) -> Tensor:
        return _filled(shape, _random_bytes(name, shape) & 0xBF)  # under 2, and so never NaN

    def read_scales(self, name: str, *shape: int) -> Tensor:
        return self.read(name, *shape).float()

    def read_bytes(self, name: str, *shape: int) -> Tensor:
        pattern = _random_bytes(name, shape)
        return _filled(shape, (pattern & 3) + 118 if name.endswith("scales") else pattern)


def check_finite(files: Sequence[str], dtype: str, between_tensors: Callable[[], object]) -> None:
    """Refuse the weights of a run that diverged, and those that are too large to be held as `dtype`."""
    limit = torch.finfo(getattr(torch, dtype)).max
    floats = (entry for entry in list_tensors(files).values() if entry.dtype in DTYPES and all(entry.shape))
    for path, name in dict.fromkeys((entry.path, entry.name) for entry in floats):
        between_tensors()
        if NEEDLESS.fullmatch(name) or name.endswith("masked_bias"):  # the latter is a mask's minus infinity
            continue
        with safe_open(path, framework="pt") as file:
            extremes = torch.stack(file.get_tensor(name).aminmax()).tolist()
        for value in extremes:
            if not abs(value) <= limit:
                raise StartupError(f"tensor {name} holds {value:g}, which is no finite {dtype}: save it again")


def _pattern(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Drawing billions of numbers takes minutes, so a large tensor repeats a prime number of them."""
    return torch.empty(min(math.prod(shape), 1_000_003), dtype=dtype)


def _random_floats(name: str, shape: Sequence[int]) -> Tensor:
    return _pattern(shape, torch.bfloat16).uniform_(-0.03, 0.03, generator=_seeded(name))


def _random_bytes(name: str, shape: Sequence[int]) -> Tensor:
    """A pattern, drawn eight bytes at a time."""
    size = len(_pattern(shape, torch.uint8))
    words = torch.empty(-(-size // 8), dtype=torch.int64).random_(-(2**63), None, generator=_seeded(name))
    return words.view(torch.uint8)[:size]


def _filled(shape: Sequence[int], pattern: Tensor) -> Tensor:
    size = math.prod(shape)
    return pattern.repeat(-(-size // len(pattern)))[:size].view(shape)


def _seeded(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))
