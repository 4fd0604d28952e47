"""The runner: owns the KV and the step's buffers, and turns spans into results."""

import os
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice

import torch
from torch import Tensor

from creche.engine.device.backlog import Span
from creche.engine.device.loading import LoadedModel
from creche.engine.device.protocol import Copy, DeviceInfo, Logprob, Opening, Recipe, Row, RowResult, Speed
from creche.engine.device.sampler import Line, Reading, lines_of, read_logits
from creche.engine.device.sizing import cache_shape
from creche.engine.models.decoder import Activations
from creche.kernels.ops import Batch

MAX_LINES = 64  # logits are computed this many at a time, so scoring a long prompt takes bounded memory


class Runner:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self.matchers = model.matchers
        self._decoder = decoder = model.decoder
        ops, config, options = decoder.ops, decoder.config, model.options
        ops.start_threads()

        self._cache = ops.empty(cache_shape(config, model.num_blocks, options.block_size), model.kv_dtype)
        self._host = ops.empty(cache_shape(config, model.num_host_blocks, options.block_size), model.kv_dtype)
        max_tokens = options.max_num_batched_tokens
        table_size = options.num_slots * -(-decoder.max_length // options.block_size)
        inputs = [
            torch.empty(size, dtype=torch.int32) for size in (max_tokens, max_tokens, max_tokens, table_size)
        ]
        self._batch = Batch(*inputs)
        self._inputs = [tensor.numpy() for tensor in inputs]  # numpy fills them from lists far faster
        self._activations = Activations.empty(config, ops, max_tokens)
        self._logits = ops.empty((MAX_LINES, config.vocab_size), torch.float32)
        self._picked = Activations.empty(config, ops, MAX_LINES)
        self._head = lru_cache(maxsize=MAX_LINES)(self._record_head)
        self._forward = lru_cache(maxsize=128)(self._record_forward)

    def run(self, spans: Sequence[Span]) -> list[RowResult]:
        token_ids: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        tables: list[int] = []
        lines: list[list[Line]] = []
        for span in spans:
            lines.append(lines_of(span, first_index=len(token_ids)))
            token_ids += span.token_ids
            positions += range(span.row.start, span.row.stop)
            table_starts += [len(tables)] * len(span.token_ids)
            tables += span.row.blocks
        for buffer, values in zip(self._inputs, (token_ids, positions, table_starts, tables), strict=True):
            buffer[: len(values)] = values

        self._forward(len(token_ids))()
        readings = iter(self._read([line for some in lines for line in some]))
        return [
            _result(span, list(islice(readings, len(some)))) for span, some in zip(spans, lines, strict=True)
        ]

    def logits(self, indices: list[int]) -> Tensor:
        """Of up to MAX_LINES tokens of the last step. The next call overwrites them."""
        return self._head(len(indices))(indices)

    def copy(self, copy: Copy) -> None:
        source, target = (self._cache, self._host) if copy.to_host else (self._host, self._cache)
        for source_block, target_block in zip(copy.sources, copy.targets, strict=True):
            target[:, :, target_block] = source[:, :, source_block]

    def warm_up(self) -> DeviceInfo:
        """Run a few steps in the first block, and time them for the planner's first estimate."""
        config, options = self._decoder.config, self._model.options
        per_token = config.num_layer_weights
        sample_cost = config.vocab_size * config.hidden_size / per_token
        context_cost = 2 * config.num_layers * config.num_heads * config.head_dim / per_token

        size = min(16, options.block_size, options.max_num_batched_tokens, self._decoder.max_length)
        one_s, many_s = (min(self._time_step(n) for _ in range(2)) for n in (1, size))
        token_s = max((many_s - one_s) / size, many_s / size / 8)
        speed = Speed(max(one_s - token_s, one_s / 8), token_s, context_cost, sample_cost)
        model = self._model
        return DeviceInfo(
            self._decoder.ops.name, (os.getpid(),), model.num_blocks, model.num_host_blocks, speed
        )

    def _time_step(self, num_tokens: int) -> float:
        token_ids = (0,) * num_tokens
        recipe = Recipe(0, 0, 0.0, 0, 1.0, 0.0, (), num_tokens + 1, None, None)
        began = time.perf_counter()
        self.run([Span(Row(0, 0, num_tokens, (0,)), Opening(0, token_ids, recipe, (0, 0)), token_ids, True)])
        return time.perf_counter() - began

    def _record_forward(self, num_tokens: int) -> Callable[[], None]:
        batch, activations = self._batch.first(num_tokens), self._activations.first(num_tokens)
        return self._decoder.record(lambda: self._decoder.forward(batch, self._cache, activations))

    def _record_head(self, num_lines: int) -> Callable[[list[int]], Tensor]:
        """A function from the indices of that many tokens to their logits."""
        picked, logits = self._picked.first(num_lines), self._logits[:num_lines]
        hidden, target = self._activations.hidden.numpy(), picked.hidden.numpy()
        replay = self._decoder.record(lambda: self._decoder.logits(logits, picked))

        def head(indices: list[int]) -> Tensor:
            target[:] = hidden.take(indices, axis=0)
            replay()
            return logits

        return head

    def _read(self, lines: Sequence[Line]) -> list[Reading]:
        readings = []
        for first in range(0, len(lines), MAX_LINES):
            some = lines[first : first + MAX_LINES]
            logits = self.logits([line.index for line in some])
            readings += read_logits(self._decoder.ops, logits, some)
        return readings


def _result(span: Span, readings: Sequence[Reading]) -> RowResult:
    row = span.row
    valid = [reading for reading in readings if isinstance(reading, Logprob)]
    if len(valid) < len(readings):
        problem = next(reading for reading in readings if not isinstance(reading, Logprob))
        return RowResult(row.residency_id, row.start, error=str(problem), dead_end=not isinstance(problem, str))
    if not span.samples:
        return RowResult(row.residency_id, row.stop, prompt_logprobs=tuple(valid))
    sampled = valid.pop()
    logprob = None if span.opening.recipe.logprobs is None else sampled
    completes = span.steerer is not None and span.steerer.accept(sampled.token_id)
    return RowResult(row.residency_id, row.stop, sampled.token_id, logprob, tuple(valid), completes)
