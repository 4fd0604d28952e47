"""The ops on the native kernels. Each call becomes a record, laid out as the structs in kernels.cpp."""

import math
import struct
from array import array
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Literal

import attrs
import torch
from torch import Tensor

from creche.kernels.choice import MAX_REWIND, Activation, Gate
from creche.kernels.cpu.arena import Arena
from creche.kernels.cpu.library import KEY_STRIP, load_library
from creche.kernels.cpu.packing import DTYPES, Packer, describe
from creche.kernels.low_rank import LowRank
from creche.kernels.ops import CAUSAL, Attention, Batch, DeltaRule, Draw, Experts, LayerNorm, Matrix, Weight
from creche.kernels.recurrence import L2_EPS

RECORD_BYTES = 192
CACHE_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2

Kind = IntEnum(
    "Kind",
    "EMBED NORM LINEAR ROPE ATTEND SAMPLE EXPERTS LOOKUP LAYER_NORM MUTUAL POOL ADAPTED CAP DELTA GATING",
    start=0,
)
Finish = IntEnum("Finish", "STORE ADD GATE GELU GELU_TANH RELU TANH GELU_GATE", start=0)
GATES = {"silu": Finish.GATE, "gelu_tanh": Finish.GELU_GATE}


class NativeOps:
    operand_dtype = torch.float32

    def __init__(self, instruction_set: str, path: str, num_threads: int = 1, *, exact: bool = True) -> None:
        """Unless `exact`, a build with a bf16 dot product uses it, and rounds the inputs of bf16 weights."""
        self.name = f"cpu-{instruction_set}"
        self._library = load_library(path)
        pairs = not exact and bool(self._library.creche_has_bf16_dot())
        self._packer = Packer(lanes=self._library.creche_lanes(), pairs=pairs, empty=self.empty)
        self._num_threads = num_threads
        self._arena = Arena()
        self._recording: list[bytes] | None = None  # while recording, the records since the last `interject`
        self._recorded: list[Callable[[], object]] = []

    def start_threads(self) -> None:
        self._library.creche_start_threads(self._num_threads)
        self._arena = Arena()  # after a fork, writing next to the weights would copy their huge page

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._arena.empty(shape, dtype)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(torch.float32, copy=True)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return self._packer.pack([weight], bias)

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None = None) -> Matrix:
        return self._packer.pack([gate, up], bias)

    def pack_experts(self, experts: Experts) -> Experts:
        pairs = zip(experts.gate_ups, experts.downs, strict=True)
        return attrs.evolve(experts, table=torch.tensor([describe(a) + describe(b) for a, b in pairs]))

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        self._recording, self._recorded = [], []
        try:
            calls()
            self._end_run()
        finally:
            self._recording = None
        return partial(_replay, self._recorded)

    def interject(self, call: Callable[[], object]) -> None:
        if self._recording is None:
            call()
        else:
            self._end_run()
            self._recorded.append(call)

    def _end_run(self) -> None:
        """The ops between two interjections are replayed by one call into the library."""
        if records := self._recording:
            self._recorded.append(partial(self._library.creche_run, b"".join(records), len(records)))
            records.clear()

    def embed(self, out: Tensor, table: Matrix, token_ids: Tensor) -> None:
        assert out.shape == (len(token_ids), table.num_inputs) and token_ids.dtype == torch.int32
        self._call(Kind.EMBED, out, token_ids, len(token_ids), *describe(table))

    def add_lookup(self, out: Tensor, table: Tensor, indices: Tensor) -> None:
        assert out.shape == (len(indices), table.shape[1]) and indices.dtype == torch.int32
        self._call(Kind.LOOKUP, out, table, indices, *out.shape)

    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        assert out.shape == x.shape and weight.shape == x.shape[1:]
        self._call(Kind.NORM, out, x, weight, *x.shape, 1, x.shape[1], float(eps))

    def add_rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        assert out.shape == x.shape and weight.shape == x.shape[1:]
        self._call(Kind.NORM, out, x, weight, *x.shape, 1, x.shape[1], float(eps), True)

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        assert weights.numel() <= qkv.shape[1]
        self._call(Kind.NORM, qkv, qkv, weights, *qkv.shape, *weights.shape, float(eps))

    def layer_norm(self, out: Tensor, x: Tensor, norm: LayerNorm) -> None:
        assert out.shape == x.shape and norm.weight.shape == norm.bias.shape == x.shape[1:]
        self._call(Kind.LAYER_NORM, out, x, norm.weight, norm.bias, *x.shape, float(norm.eps))

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        self._linear(out, x, matrix, Finish.STORE)

    def add_linear(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        self._linear(out, x, matrix, Finish.ADD)

    def gated_linear(self, out: Tensor, x: Tensor, matrix: Matrix, activation: Gate = "silu") -> None:
        self._linear(out, x, matrix, GATES[activation])

    def activated_linear(self, out: Tensor, x: Tensor, matrix: Matrix, activation: Activation) -> None:
        self._linear(out, x, matrix, Finish[activation.upper()])

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._call(Kind.CAP, logits, *logits.shape, float(cap))

    def add_experts(self, out: Tensor, x: Tensor, scores: Tensor, experts: Experts) -> None:
        assert experts.table is not None and scores.shape == (len(x), len(experts.downs))
        assert out.shape == x.shape == (len(x), experts.downs[0].num_outputs)
        routing = *scores.shape, experts.num_active, experts.normalize
        clamp = (float(experts.clamp.limit), float(experts.clamp.alpha)) if experts.clamp else ()
        self._call(Kind.EXPERTS, out, x, scores, experts.table, *routing, *clamp)

    def rope_and_store(
        self, qkv: Tensor, rotations: Tensor | None, cache: Tensor, batch: Batch, scales: Tensor | None = None
    ) -> None:
        table = (0, 0) if rotations is None else (rotations, rotations.shape[1])
        query_width = qkv.shape[1] - 2 * cache.shape[2] * cache.shape[4]
        self._call(
            Kind.ROPE, 0, qkv, *table, *_paged(qkv, query_width, cache, batch, Attention(kv_scales=scales))
        )

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, rule: Attention = CAUSAL) -> None:
        self._call(Kind.ATTEND, out, qkv, 0, 0, *_paged(qkv, out.shape[1], cache, batch, rule))

    def delta_rule(
        self, out: Tensor, qkv: Tensor, gates: Tensor, cache: Tensor, batch: Batch, rule: DeltaRule
    ) -> None:
        shape, n = rule.shape, len(batch.positions)
        assert (out.shape, qkv.shape) == ((n, shape.value_size), (n, shape.qkv_size))
        assert gates.shape == (n, 2 * shape.num_value_heads) and cache.shape[1] == shape.num_floats
        tensors = out, cache[0], qkv, gates, rule.taps, rule.rates, rule.biases
        paging = batch.positions, batch.table_starts, batch.tables, n, batch.block_size, cache.stride(0)
        self._call(Kind.DELTA, *tensors, *paging, *attrs.astuple(shape), MAX_REWIND, shape.ring_start, L2_EPS)

    def gate(self, x: Tensor, gates: Tensor, activation: Literal["sigmoid", "silu"]) -> None:
        gates = gates.expand_as(x.view(*gates.shape[:2], -1))
        assert gates.stride(2) <= 1
        self._call(Kind.GATING, x, gates.data_ptr(), *gates.shape, *gates.stride(), activation == "silu")

    def attend_mutually(self, out: Tensor, qkv: Tensor, batch: Batch, head_dim: int) -> None:
        assert qkv.shape == (len(batch.positions), 3 * out.shape[1]) and len(out) == len(qkv)
        self._call(Kind.MUTUAL, out, qkv, batch.positions, len(out), out.shape[1] // head_dim, head_dim)

    def pool(self, out: Tensor, x: Tensor, batch: Batch, *, takes_max: bool) -> None:
        assert out.shape == x.shape and len(batch.positions) == len(x)
        self._call(Kind.POOL, out, x, batch.positions, *x.shape, takes_max)

    def log_normalizers(self, logits: Tensor) -> list[float]:
        return self._read_lines(logits, draws_address=0)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        assert len(draws) == logits.shape[0]
        packed = array("d", [x for d in draws for x in (d.temperature, d.top_k, d.top_p, d.min_p, d.uniform)])
        return [None if math.isnan(x) else int(x) for x in self._read_lines(logits, packed.buffer_info()[0])]

    def _read_lines(self, logits: Tensor, draws_address: int) -> list[float]:
        out = array("d", bytes(8 * logits.shape[0]))
        self._call(Kind.SAMPLE, out.buffer_info()[0], logits, draws_address, *logits.shape)
        return out.tolist()

    def _linear(self, out: Tensor, x: Tensor, matrix: Matrix, finish: Finish) -> None:
        assert (*out.shape, x.shape[1]) == (x.shape[0], matrix.num_outputs, matrix.num_inputs)
        fields = x.shape[0], finish, *describe(matrix), 0
        if matrix.low_rank is None:
            self._call(Kind.LINEAR, out, x, *fields)
        else:
            assert len(x) <= len(matrix.low_rank.slots)
            self._call(Kind.ADAPTED, out, x, *fields, *_low_rank(matrix.low_rank))

    def _call(self, *fields: Tensor | int | float) -> None:
        """Run or record one op. `fields` are its kind and then its C struct's fields; 0 is a null pointer."""
        values = [_address(field) if isinstance(field, Tensor) else field for field in fields]
        layout = "".join(["d" if isinstance(value, float) else "q" for value in values])
        record = struct.pack(layout, *values).ljust(RECORD_BYTES, b"\0")
        if self._recording is None:
            self._library.creche_run(record, 1)
        else:
            self._recording.append(record)


def _replay(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()


def _address(tensor: Tensor) -> int:
    assert tensor.is_contiguous()
    return tensor.data_ptr()


def _low_rank(low_rank: LowRank) -> tuple[Tensor | int, ...]:
    tensors = low_rank.a, low_rank.b, low_rank.ranks, low_rank.scales, low_rank.slots
    return *tensors, DTYPES[low_rank.a.dtype], low_rank.max_rank, *low_rank.padded_widths


def _paged(
    qkv: Tensor, query_width: int, cache: Tensor, batch: Batch, rule: Attention
) -> tuple[Tensor | int | float, ...]:
    _, _, num_kv_heads, block_size, head_dim = cache.shape
    num_tokens, width = qkv.shape
    assert block_size % KEY_STRIP == 0 and batch.positions.shape[0] == num_tokens
    assert rule.sinks is None or rule.sinks.shape == (query_width // head_dim,)
    assert rule.kv_scales is None or not num_kv_heads or rule.kv_scales.shape == (2, num_kv_heads)
    dtype = CACHE_DTYPES.index(cache.dtype)
    return (
        *(cache[0, 0], cache[1, 0], batch.positions, batch.table_starts, batch.tables, dtype),
        *(num_tokens, query_width // head_dim, num_kv_heads, head_dim, block_size, width),
        *(rule.window, float(rule.scale or head_dim**-0.5), float(rule.soft_cap)),
        cache.stride(1),
        *(0 if tensor is None else tensor for tensor in (rule.sinks, rule.kv_scales)),
    )
