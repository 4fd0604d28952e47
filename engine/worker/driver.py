"""The driver: the few calls of the runner that differ between a CPU and a GPU, and their CPU versions."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from creche.engine.models.native.decoder import AnyDecoder
from creche.engine.options import Options
from creche.engine.worker.sampler import Line, Reading, read_logits


class Fence(Protocol):
    """Marks the end of the work that was launched before it."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Passed:
    """A fence for work that is already done."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Driver(Protocol):
    @property
    def overlaps(self) -> bool:
        """Whether calls return before their work is done, so that a step can start early."""

    @property
    def max_lines(self) -> int:
        """Logits are computed this many at a time, so scoring a long prompt takes bounded memory."""

    @property
    def warm_sizes(self) -> Sequence[int]:
        """The step sizes, in tokens, to run at warm-up, so that nothing is compiled or captured later."""

    def padded(self, size: int) -> int:
        """The size to pad a batch to, so that it can reuse a recording."""

    def record(self, calls: Callable[[], None], size: int) -> Callable[[], None]:
        """A function that repeats `calls` on the same tensors. Making it may run `calls` once."""

    def upload(self, target: Tensor, values: Sequence[int]) -> None:
        """target[: len(values)] = values"""

    def scatter(self, target: Tensor, indices: Sequence[int], values: Sequence[int]) -> None:
        """target[indices] = values"""

    def feed(self, token_ids: Tensor, lines: Sequence[int]) -> None:
        """Replace each token with what that line of the last step sampled, unless its line is -1."""

    def pick(self, out: Tensor, source: Tensor, indices: Sequence[int]) -> None:
        """out[:] = source[indices]"""

    def read(self, logits: Tensor, lines: Sequence[Line], first: int) -> Callable[[], list[Reading]]:
        """Start sampling and scoring `lines`, which are the step's lines from number `first` on.

        Returns a function that gives their readings. Call it once the next fence has passed.
        """

    def fetch(self, tensor: Tensor) -> Tensor:
        """A copy on the host, which may be read once the next fence has passed."""

    def fence(self) -> Fence: ...

    def swap_space(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]], *, to_host: bool) -> Fence:
        """Start copying each pair's first tensor into its second."""


class CpuDriver:
    overlaps = False
    max_lines = 64
    warm_sizes = ()

    def __init__(self, decoder: AnyDecoder, options: Options) -> None:
        self._decoder = decoder

    def padded(self, size: int) -> int:
        return size

    def record(self, calls: Callable[[], None], size: int) -> Callable[[], None]:
        return self._decoder.record(calls)

    def upload(self, target: Tensor, values: Sequence[int]) -> None:
        target.numpy()[: len(values)] = values  # numpy takes a list far faster

    def scatter(self, target: Tensor, indices: Sequence[int], values: Sequence[int]) -> None:
        target.numpy().put(indices, values)

    def feed(self, token_ids: Tensor, lines: Sequence[int]) -> None:
        raise AssertionError("a CPU's steps do not overlap")

    def pick(self, out: Tensor, source: Tensor, indices: Sequence[int]) -> None:
        out.numpy()[:] = source.numpy().take(indices, axis=0)

    def read(self, logits: Tensor, lines: Sequence[Line], first: int) -> Callable[[], list[Reading]]:
        return read_logits(self._decoder.ops, logits, lines).copy

    def fetch(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def fence(self) -> Fence:
        return Passed()

    def swap_space(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._decoder.ops.empty(shape, dtype)

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]], *, to_host: bool) -> Fence:
        for source, target in pairs:
            target.copy_(source)
        return Passed()
