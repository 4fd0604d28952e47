"""The runner's calls on a GPU. None of them waits for it: values go up and come down through pinned memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from creche.engine.device.protocol import Logprob
from creche.engine.models.native.decoder import AnyDecoder
from creche.engine.options import Options
from creche.engine.worker.driver import Fence
from creche.engine.worker.gpu.cuda import Cuda, Interpreted
from creche.engine.worker.sampler import MIN_LOGPROB, NOT_FINITE, Line, Reading, adjust_lines, failure
from creche.kernels.gpu import steering
from creche.kernels.gpu.ops import TritonOps, draw_fields, score_width

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # the batch sizes that have a CUDA graph


@attrs.frozen
class _StepFence:
    """After a fault every CUDA call raises, even one about an earlier step that ended well.

    So the step's last act is to set a flag in pinned memory. If that is set the step has passed, and the fault
    is left for the next step's calls to raise.
    """

    event: Fence
    ended: Tensor
    staged: list[Tensor]  # kept alive for as long as the step

    def query(self) -> bool:
        with self._unless_ended():
            return self.event.query()
        return True

    def synchronize(self) -> None:
        with self._unless_ended():
            self.event.synchronize()

    @contextmanager
    def _unless_ended(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            if not self.ended.item():
                raise


class GpuDriver:
    overlaps = True

    def __init__(self, cuda: Cuda | Interpreted, decoder: AnyDecoder, options: Options) -> None:
        assert isinstance(decoder.ops, TritonOps)
        self._cuda, self._ops, self._eager = cuda, decoder.ops, options.enforce_eager
        largest = options.max_num_batched_tokens
        self.max_lines = min(BUCKETS[-1], largest)
        self._buckets = sorted({*(size for size in BUCKETS if size < largest), self.max_lines})
        # The largest graph goes first, to size the scratch memory that all of them share. The largest step
        # goes last: each capture frees torch's cache, and the pool is sized with that step's temporaries in it.
        self.warm_sizes = [*reversed(self._buckets), largest]
        self._one = self._ops.empty((1,), torch.int32).fill_(1)
        self._sampled = self._ops.empty((largest,), torch.int32).zero_()
        self._staged: list[Tensor] = []

    def padded(self, size: int) -> int:
        return next((bucket for bucket in self._buckets if bucket >= size), size)

    def record(self, calls: Callable[[], None], size: int) -> Callable[[], None]:
        return calls if self._eager or size not in self._buckets else self._cuda.capture(calls)

    def upload(self, target: Tensor, values: Sequence[int]) -> None:
        target[: len(values)].copy_(self._stage(values, target.dtype), non_blocking=True)

    def scatter(self, target: Tensor, indices: Sequence[int], values: Sequence[int]) -> None:
        target.index_copy_(0, self._send(indices, torch.int64), self._send(values, target.dtype))

    def feed(self, token_ids: Tensor, lines: Sequence[int]) -> None:
        index, known = self._send(lines, torch.int64), token_ids[: len(lines)]
        # A line that failed has sampled -1. Its row will be dropped, but must still read inside the embedding.
        known.copy_(torch.where(index < 0, known, self._sampled[index.clamp(min=0)].clamp(min=0)))

    def pick(self, out: Tensor, source: Tensor, indices: Sequence[int]) -> None:
        torch.index_select(source, 0, self._send(indices, torch.int64), out=out)

    def read(self, logits: Tensor, lines: Sequence[Line], first: int) -> Callable[[], list[Reading]]:
        adjustments, problems = adjust_lines(lines, logits.shape[1])
        steered = logits
        if any(adjustments):
            steered = self._ops.steered(logits, self._send(steering.pack(adjustments), torch.int32))
        sampled = self._sampled[first : first + len(lines)]
        self._ops.draw_into(
            sampled, steered, self._send([draw_fields(line.draw) for line in lines], torch.float32)
        )
        token_ids = self.fetch(sampled)
        scores = (
            self._score(logits, sampled, lines) if any(line.num_top is not None for line in lines) else None
        )

        def reading(index: int, token_id: int) -> Reading:
            try:
                return _reading(
                    lines[index], token_id, None if scores is None else scores[index], logits.shape[1]
                )
            except Exception as error:
                return failure(error)

        return lambda: [
            problems.get(i) or reading(i, token_id) for i, token_id in enumerate(token_ids.tolist())
        ]

    def fetch(self, tensor: Tensor) -> Tensor:
        return self._cuda.pinned(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)

    def fence(self) -> Fence:
        ended = self._stage([0], torch.int32).copy_(self._one, non_blocking=True)
        staged, self._staged = self._staged, []
        return _StepFence(self._cuda.fence(), ended, staged)

    def swap_space(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._cuda.pinned_for_good(shape, dtype)

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]], *, to_host: bool) -> Fence:
        def calls() -> None:
            for source, target in pairs:
                target.copy_(source, non_blocking=True)

        # Blocks on their way out stay borrowed until the copy is answered, so steps need not wait for it.
        return self._cuda.aside(calls, holds_up=not to_host)

    def _score(self, logits: Tensor, sampled: Tensor, lines: Sequence[Line]) -> Tensor:
        known = self._send(
            [-1 if line.known_token_id is None else line.known_token_id for line in lines], torch.int32
        )
        num_tops = [-1 if line.num_top is None else min(line.num_top, logits.shape[1]) for line in lines]
        scores = self._ops.empty((len(lines), score_width(max(num_tops))), torch.float32)
        token_ids = torch.where(known < 0, sampled, known)
        self._ops.score_into(scores, logits, token_ids, self._send(num_tops, torch.int32))
        return self.fetch(scores)

    def _stage(self, values: Any, dtype: torch.dtype) -> Tensor:
        array = np.asarray(values)
        staged = self._cuda.pinned(array.shape, dtype)
        staged.numpy()[...] = array
        self._staged.append(staged)
        return staged

    def _send(self, values: Any, dtype: torch.dtype) -> Tensor:
        return self._stage(values, dtype).to(self._cuda.device, non_blocking=True)


def _reading(line: Line, token_id: int, scores: Tensor | None, vocab_size: int) -> Reading:
    if token_id < 0:
        return NOT_FINITE
    if line.num_top is None or scores is None:
        return Logprob(token_id, logprob=math.nan, top=())
    normalizer, logit, rank, *tops = scores[: score_width(min(line.num_top, vocab_size))].tolist()
    if line.reports_logits:
        normalizer = 0.0
    top = tuple((int(i), max(x - normalizer, MIN_LOGPROB)) for i, x in zip(tops[::2], tops[1::2], strict=True))
    token_id = token_id if line.known_token_id is None else line.known_token_id
    return Logprob(token_id, max(logit - normalizer, MIN_LOGPROB), top, int(rank))
