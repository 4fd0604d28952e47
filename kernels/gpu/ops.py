"""The ops on the Triton kernels. Only `sample` and `log_normalizers` wait for the device.

Whatever varies from step to step reaches a kernel as data or as an unspecialized integer. So the steps of a
warm-up compile all that will ever run, and a recorded step can be replayed on any rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import attrs
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from creche.kernels.choice import LOW_RANK_PANEL, Activation, Clamp, Gate
from creche.kernels.gpu import (
    attention,
    eight_bits,
    low_rank,
    packing,
    per_token,
    products,
    recurrence,
    routing,
    sampling,
    steering,
    whole_rows,
)
from creche.kernels.gpu.tiles import Chip, Product, Tiles, attention_tiles, padded, product_tiles, row_class
from creche.kernels.gpu.tuned import TUNED
from creche.kernels.low_rank import LowRank
from creche.kernels.ops import CAUSAL, Attention, Batch, DeltaRule, Draw, Experts, LayerNorm, Matrix, Weight

SPLIT = 512  # the positions in each split of a context: see attention.py
MAX_SLOTS = 4096  # for the splits of the contexts that a step spreads
# A product of fewer rows is bound by memory, and gains more from our kernel's fused finish than from cuBLAS.
MIN_CUBLAS_ROWS = 17
ROW_BLOCK, LOGITS_BLOCK, POOL_BLOCK = 1024, 4096, 128


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    kernel[grid](*args, **constants)


@attrs.frozen
class TritonOps:
    device: torch.device
    operand_dtype: torch.dtype
    max_length: int  # of any row
    chip: Chip = attrs.Factory(Chip)
    deterministic: bool = True
    launch: Callable[..., None] = launch
    name: str = "triton"
    tuned: Mapping[tuple[Chip, Product], Tiles] = TUNED

    def start_threads(self) -> None:
        pass

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32, copy=True)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return packing.pack([weight], bias, self.device, self.operand_dtype)

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None = None) -> Matrix:
        return packing.pack([gate, up], bias, self.device, self.operand_dtype)

    def pack_experts(self, experts: Experts) -> Experts:
        return attrs.evolve(
            experts, gate_ups=(packing.stack(experts.gate_ups),), downs=(packing.stack(experts.downs),)
        )

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return calls  # the worker's driver captures CUDA graphs, since they need its stream and padded buffers

    def interject(self, call: Callable[[], object]) -> None:
        call()

    def embed(self, out: Tensor, table: Matrix, token_ids: Tensor) -> None:
        width = table.num_inputs
        self.launch(
            per_token.embed,
            (len(out), cdiv(width, ROW_BLOCK)),
            out,
            table.data,
            token_ids,
            width,
            BLOCK=ROW_BLOCK,
        )

    def add_lookup(self, out: Tensor, table: Tensor, indices: Tensor) -> None:
        grid = len(out), cdiv(out.shape[1], ROW_BLOCK)
        self.launch(per_token.add_lookup, grid, out, table, indices, out.shape[1], BLOCK=ROW_BLOCK)

    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        self._norm(out, x, weight[None], eps)

    def add_rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        self._norm(out, x, weight[None], eps, adds=True)

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        self._norm(qkv, qkv, weights, eps)

    def layer_norm(self, out: Tensor, x: Tensor, norm: LayerNorm) -> None:
        args = out, x, norm.weight, norm.bias, x.shape[1], float(norm.eps)
        self.launch(per_token.layer_norm, (len(x),), *args, **_norm_sizes(x.shape[1]))

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        self._linear(out, x, matrix, products.STORE)

    def add_linear(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        self._linear(out, x, matrix, products.ADD)

    def gated_linear(self, out: Tensor, x: Tensor, matrix: Matrix, activation: Gate = "silu") -> None:
        self._linear(out, x, matrix, products.GATES[activation])

    def activated_linear(self, out: Tensor, x: Tensor, matrix: Matrix, activation: Activation) -> None:
        self._linear(out, x, matrix, products.ACTIVATIONS[activation])

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        grid = len(logits), cdiv(logits.shape[1], ROW_BLOCK)
        self.launch(per_token.soft_cap, grid, logits, logits.shape[1], float(cap), BLOCK=ROW_BLOCK)

    def add_experts(self, out: Tensor, x: Tensor, scores: Tensor, experts: Experts) -> None:
        (num_tokens, count), active = scores.shape, experts.num_active
        (gate_up,), (down,) = experts.gate_ups, experts.downs
        chosen = self.empty((num_tokens, active), torch.int32)
        weights = self.empty((num_tokens, active), torch.float32)
        routes = self.empty((count, num_tokens), torch.int32), self.empty((count,), torch.int32)
        gated, answers = (self.empty((num_tokens * active, m.num_outputs), x.dtype) for m in (gate_up, down))
        settings = {"EXPERTS": count, "NORMALIZE": experts.normalize, "BLOCK": padded(count), "num_warps": 1}
        self.launch(routing.choose, (num_tokens,), chosen, weights, scores, ACTIVE=active, **settings)
        self.launch(routing.group, (count,), *routes, chosen, num_tokens, ACTIVE=active, BLOCK=ROW_BLOCK)
        self._product(gated, x, gate_up, products.GATE, num_tokens, routes, active, clamp=experts.clamp)
        self._product(answers, gated, down, products.STORE, num_tokens, routes)
        grid = num_tokens, cdiv(down.num_outputs, ROW_BLOCK)
        self.launch(
            routing.combine, grid, out, answers, weights, down.num_outputs, ACTIVE=active, BLOCK=ROW_BLOCK
        )

    def rope_and_store(
        self, qkv: Tensor, rotations: Tensor | None, cache: Tensor, batch: Batch, scales: Tensor | None = None
    ) -> None:
        shape = _heads(qkv, cache)
        num_groups = max(shape["KV_HEADS"], 1)
        blocks = {
            "GROUP_BLOCK": next_power_of_2(shape["HEADS"] // num_groups),
            "HALF_BLOCK": padded(shape["DIM"] // 2),
            "ROTARY": shape["DIM"] if rotations is None else rotations.shape[1],
        }
        grid = len(qkv), num_groups
        self.launch(
            per_token.rope_and_store,
            grid,
            qkv,
            rotations,
            scales,
            *_paged(cache, batch),
            **shape,
            **blocks,
            FP8=eight_bits.FORMATS.get(cache.dtype),
            num_warps=1,
        )

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, rule: Attention = CAUSAL) -> None:
        heads = {"HEADS": out.shape[1] // cache.shape[-1], "LINE_HEADS": qkv.shape[1] // cache.shape[-1]}
        shape, num_tokens = _heads(qkv, cache) | heads, len(qkv)
        kv_heads, dim, tiles = shape["KV_HEADS"], shape["DIM"], self._attention_tiles(shape, cache.dtype)
        plan = self._plan(batch, tiles["BM"] // tiles["GROUP_BLOCK"], kv_heads)
        num_slots = num_tokens + self._max_slots(num_tokens)
        states = self.empty((kv_heads, num_slots, tiles["GROUP_BLOCK"], tiles["BD"] + 4), torch.float32)
        common = {"SPLIT": SPLIT, "enable_fp_fusion": False}
        self.launch(
            attention.attend,
            (kv_heads, self._num_sharers(kv_heads) + min(num_tokens, 256)),
            *(out, states, plan, qkv, *_paged(cache, batch), num_tokens, num_slots),
            *(rule.window, float(rule.scale or dim**-0.5), float(rule.soft_cap), rule.sinks, rule.kv_scales),
            **shape | tiles | common | {"CAPPED": rule.soft_cap > 0},
            FP8=eight_bits.FORMATS.get(cache.dtype),
            maxnreg=255,  # or ptxas spills a few to fit more programs on a core than shared memory allows
        )
        self.launch(
            attention.merge,
            (num_tokens, kv_heads),
            *(out, states, plan, batch.positions, num_slots, rule.window, rule.sinks, rule.kv_scales),
            GROUP=shape["HEADS"] // kv_heads,
            DIM=dim,
            GROUP_BLOCK=tiles["GROUP_BLOCK"],
            **common | {"BD": tiles["BD"]},
        )

    def delta_rule(
        self, out: Tensor, qkv: Tensor, gates: Tensor, cache: Tensor, batch: Batch, rule: DeltaRule
    ) -> None:
        recurrence.delta_rule(self.launch, out, qkv, gates, cache, batch, rule)

    def gate(self, x: Tensor, gates: Tensor, activation: Literal["sigmoid", "silu"]) -> None:
        gates = gates.expand_as(x.view(*gates.shape[:2], -1))
        grid, sizes = (len(x), cdiv(x.shape[1], ROW_BLOCK)), (x.shape[1], gates.shape[2], *gates.stride())
        self.launch(recurrence.gate, grid, x, gates, *sizes, SILU=activation == "silu", BLOCK=ROW_BLOCK)

    def attend_mutually(self, out: Tensor, qkv: Tensor, batch: Batch, head_dim: int) -> None:
        tiles = attention_tiles(self.chip, 1, head_dim, self.operand_dtype.itemsize)
        self.launch(
            whole_rows.attend_mutually,
            (len(out), out.shape[1] // head_dim),
            *(out, qkv, batch.positions, len(out), head_dim**-0.5),
            WIDTH=out.shape[1],
            DIM=head_dim,
            **{name: tiles[name] for name in ("BM", "BN", "BD", "num_warps")},
            enable_fp_fusion=False,
            maxnreg=255,
        )

    def pool(self, out: Tensor, x: Tensor, batch: Batch, *, takes_max: bool) -> None:
        grid, args = (len(x), cdiv(x.shape[1], POOL_BLOCK)), (out, x, batch.positions, *x.shape)
        self.launch(whole_rows.pool, grid, *args, TAKES_MAX=takes_max, BLOCK=POOL_BLOCK, num_warps=1)

    def steered(self, logits: Tensor, packed: Tensor) -> Tensor:
        """A copy of the logits, with the adjustments that `steering.pack` has packed."""
        out = torch.empty_like(logits)
        args = out, logits, packed, logits.shape[1]
        self.launch(steering.steer, (len(logits),), *args, BLOCK=LOGITS_BLOCK, num_warps=16)
        return out

    def draw_into(self, token_ids: Tensor, logits: Tensor, draws: Tensor) -> None:
        """draws: fp32 [lines, 5], from `draw_fields`. A line with no distribution gets -1."""
        args = token_ids, logits, torch.empty_like(logits), draws, logits.shape[1]
        self.launch(sampling.draw, (len(logits),), *args, BLOCK=LOGITS_BLOCK, num_warps=16)

    def score_into(self, out: Tensor, logits: Tensor, token_ids: Tensor, num_tops: Tensor) -> None:
        """out: [lines, score_width(max(num_tops))], as `sampling.score` has it. A -1 there skips its line."""
        args = out, logits, token_ids, num_tops, logits.shape[1], out.stride(0)
        self.launch(sampling.score, (len(logits),), *args, BLOCK=LOGITS_BLOCK, num_warps=16)

    def log_normalizers(self, logits: Tensor) -> list[float]:
        out = self.empty((len(logits), score_width(0)), torch.float32)
        zeros = self.empty((len(logits),), torch.int32).zero_()
        self.score_into(out, logits, token_ids=zeros, num_tops=zeros)
        return out[:, 0].tolist()

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        token_ids = self.empty((len(logits),), torch.int32)
        self.draw_into(token_ids, logits, self.place(torch.tensor([draw_fields(draw) for draw in draws])))
        return [None if token_id < 0 else token_id for token_id in token_ids.tolist()]

    def _norm(self, out: Tensor, x: Tensor, weights: Tensor, eps: float, adds: bool = False) -> None:
        num_parts, width = weights.shape
        sizes = _norm_sizes(width) | {"ADDS": adds}
        self.launch(
            per_token.rms_norm, (len(x), num_parts), out, x, weights, x.shape[1], width, float(eps), **sizes
        )

    def _linear(self, out: Tensor, x: Tensor, matrix: Matrix, finish: int) -> None:
        gated = finish in products.GATES.values()
        deltas = self._deltas(x, matrix.low_rank, gated=gated) if matrix.low_rank else None
        # cuBLAS would round its sums to 16 bits, which is too coarse for logits and a router's scores.
        exact = finish == products.STORE and out.dtype != x.dtype
        if self.deterministic or exact or matrix.scales is not None or len(x) < MIN_CUBLAS_ROWS:
            self._product(out, x, matrix, finish, len(x), deltas=deltas)
        elif finish == products.STORE and matrix.bias is None and deltas is None:
            torch.mm(x, matrix.data.T, out=out)
        else:
            self._finish(out, (x @ matrix.data.T)[None], matrix, finish, deltas)

    def _deltas(self, x: Tensor, adapters: LowRank, *, gated: bool) -> Tensor:
        (num_lines, depth), widths, max_rank = x.shape, adapters.widths, adapters.max_rank
        bk = min(256 // x.itemsize, padded(depth))
        span = low_rank.span_of(depth, bk)
        shrunk = self.empty((cdiv(depth, span), num_lines, len(widths), max_rank), torch.float32)
        deltas = self.empty((num_lines, sum(widths)), torch.float32)
        common = {"PARTS": len(widths), "BM": low_rank.LINES, "BR": low_rank.RANKS, "enable_fp_fusion": False}
        self.launch(
            low_rank.shrink,
            (num_lines, len(widths) * cdiv(max_rank, low_rank.RANKS), len(shrunk)),
            *(shrunk, x, adapters.a, adapters.ranks, adapters.slots, num_lines, max_rank, depth),
            **common | {"SPAN": span, "BK": bk, "num_warps": 2},
        )
        self.launch(
            low_rank.expand,
            (cdiv(num_lines, low_rank.LINES), cdiv(max(widths), low_rank.COLUMNS), len(widths)),
            *(deltas, shrunk, adapters.b, adapters.ranks, adapters.scales, adapters.slots),
            *(num_lines, len(shrunk), max_rank, adapters.b.shape[1], *adapters.padded_widths),
            **common | {"GATED": gated, "PANEL": LOW_RANK_PANEL, "BN": low_rank.COLUMNS},
            maxnreg=255,
        )
        return deltas

    def _finish(self, out: Tensor, parts: Tensor, matrix: Matrix, finish: int, deltas: Tensor | None) -> None:
        count, num_rows, width = parts.shape
        self.launch(
            products.finish,
            (num_rows, cdiv(width, ROW_BLOCK)),
            *(out, parts, matrix.bias, deltas, width),
            PARTS=count,
            FINISH=finish,
            BLOCK=ROW_BLOCK,
            enable_fp_fusion=False,
        )

    def _product(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        finish: int,
        num_rows: int,
        routes: tuple[Tensor, Tensor] | None = None,
        rows_per_input: int = 1,
        deltas: Tensor | None = None,
        clamp: Clamp | None = None,
    ) -> None:
        columns, depth, count = matrix.data.shape[-2], matrix.num_inputs, len(routes[1]) if routes else 1
        product = Product(
            row_class(num_rows), columns, depth, x.itemsize, matrix.scales is not None, bool(routes)
        )
        tiles = self.tuned.get((self.chip, product)) or product_tiles(self.chip, product)
        target, addends, ending = out, (matrix.bias, deltas), finish
        if tiles.spread:
            count, addends, ending = product.num_parts, (None, None), products.STORE
            target = self.empty((count, num_rows, columns), torch.float32)
        self.launch(
            products.product,
            (cdiv(num_rows, tiles.bm), cdiv(columns, tiles.bn), count),
            *(target, x, matrix.data, matrix.scales, *addends, matrix.order, *(routes or (None, None))),
            *(num_rows, columns, depth),
            FINISH=ending,
            LIMIT=clamp and clamp.limit,
            ALPHA=clamp and clamp.alpha,
            GROUP=matrix.group_size,
            FLOAT_BITS=matrix.format,
            ROWS_PER_INPUT=rows_per_input,
            PART=product.part,
            SPREAD=tiles.spread,
            BM=tiles.bm,
            BN=tiles.bn,
            BK=product.bk,
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
            enable_fp_fusion=False,
        )
        if tiles.spread:
            self._finish(out, target, matrix, finish, deltas)

    def _plan(self, batch: Batch, tile_tokens: int, kv_heads: int) -> Tensor:
        """Layers with the same heads share a plan, which the first of them makes."""
        if (plan := batch.notes.get((tile_tokens, kv_heads))) is None:
            num_tokens = len(batch.positions)
            max_slots = self._max_slots(num_tokens)
            plan = self.empty((2 + num_tokens + 2 * (num_tokens + max_slots),), torch.int32)
            args = plan, batch.positions, batch.table_starts, num_tokens, max_slots, self._num_sharers(kv_heads)
            self.launch(attention.plan_attention, (1,), *args, SPLIT=SPLIT, TOKENS=tile_tokens, BLOCK=ROW_BLOCK)
            batch.notes[tile_tokens, kv_heads] = plan
        return plan

    def _max_slots(self, num_tokens: int) -> int:
        return min(num_tokens * cdiv(self.max_length, SPLIT), MAX_SLOTS)

    def _num_sharers(self, kv_heads: int) -> int:
        """Each core runs two programs of attention at once."""
        return -(-2 * self.chip.num_cores // kv_heads)

    def _attention_tiles(self, shape: dict[str, int], stored: torch.dtype) -> dict[str, int]:
        group, dtype = shape["HEADS"] // shape["KV_HEADS"], self.operand_dtype
        return attention_tiles(self.chip, group, shape["DIM"], dtype.itemsize, widens=stored != dtype)


def score_width(num_top: int) -> int:
    """The numbers in a line of `score_into`. It is odd and above 1, so Triton compiles one kernel for all."""
    return 3 + 2 * num_top


def draw_fields(draw: Draw) -> tuple[float, ...]:
    """A draw as the kernel takes it. *Coldness* is 1 / temperature, except that 0 means greedy."""
    coldness = min(max(1 / draw.temperature, 1e-30), 1e30) if draw.temperature else 0.0
    return coldness, float(min(draw.top_k, 1 << 24)), max(draw.top_p, 1e-30), draw.min_p, draw.uniform


def _norm_sizes(width: int) -> dict[str, int]:
    return {"BLOCK": padded(width), "num_warps": min(max(padded(width) // 256, 1), 16), "maxnreg": 128}


def _heads(qkv: Tensor, cache: Tensor) -> dict[str, int]:
    _, _, kv_heads, block_size, dim = cache.shape
    return {
        "HEADS": qkv.shape[1] // dim - 2 * kv_heads,
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "BLOCK_SIZE": block_size,
    }


def _paged(cache: Tensor, batch: Batch) -> tuple[Tensor | int, ...]:
    keys, values = cache.view(torch.uint8) if cache.dtype in eight_bits.FORMATS else cache
    return keys, values, cache.stride(1), batch.positions, batch.table_starts, batch.tables
