"""The ops that a model is written in, and that every back end provides.

Activations are contiguous tensors with one line per token. The residual stream, router scores and logits are
fp32; the rest have the back end's `operand_dtype`. Ops write into `out` and allocate nothing
that outlives them, so a sequence of them can be recorded once and replayed.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import attrs
import torch
from torch import Tensor

from creche.kernels.choice import Activation, Clamp, Gate
from creche.kernels.low_rank import LowRank
from creche.kernels.minifloats import Minifloats
from creche.kernels.quantized import Quantized
from creche.kernels.recurrence import DeltaShape

Weight = Tensor | Quantized | Minifloats  # [outputs, inputs]


@attrs.frozen(eq=False)
class Matrix:
    """A weight of shape [num_outputs, num_inputs], in the layout of the back end that packed it."""

    data: Tensor
    num_outputs: int
    num_inputs: int
    format: int = 0  # the back end's own number for the layout
    group_size: int = 0  # of quantized weights
    bias: Tensor | None = None
    order: Tensor | None = None  # see Quantized
    scales: Tensor | None = None  # of quantized weights, if the layout keeps them apart from `data`
    low_rank: LowRank | None = None


@attrs.frozen(eq=False)
class Experts:
    """MLPs of one size, of which each token takes the `num_active` that it scores highest."""

    gate_ups: tuple[Matrix, ...]
    downs: tuple[Matrix, ...]
    num_active: int
    normalize: bool  # whether the softmax that weighs them is over those alone, or over all
    table: Tensor | None = None  # the back end's own index of the matrices
    clamp: Clamp | None = None  # without one, their gate is SiLU


@attrs.frozen(eq=False)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float


@attrs.frozen(eq=False)
class Attention:
    window: int = 0  # the positions that a token sees, its own included; 0 is all
    scale: float | None = None  # of the scores; by default head_dim ** -0.5
    soft_cap: float = 0.0  # scores become cap * tanh(score / cap); 0 is none
    sinks: Tensor | None = None  # placed: an unscaled score for each query head, with no value to go with it
    kv_scales: Tensor | None = None  # those that the cache was written with


CAUSAL = Attention()


@attrs.frozen(eq=False, kw_only=True)
class DeltaRule:
    shape: DeltaShape
    taps: Tensor  # [taps, qkv]: the convolution's weights, a token's own last
    rates: Tensor  # these two are [value heads]. A matrix decays by exp(-rate * softplus(its gate + bias))
    biases: Tensor


@attrs.frozen(eq=False)
class Batch:
    """The tokens of one step, as int32. A row's tokens are adjacent, at consecutive positions."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    table_starts: Tensor  # [tokens]: where the block table of the token's row begins in `tables`
    tables: Tensor  # one buffer that holds every row's block table
    # What the back end has worked out about these tokens, for later layers. Each forward pass begins with none.
    notes: dict[object, Tensor] = attrs.Factory(dict)
    places: Tensor | None = None  # [tokens], for an encoder: indices into its table of types and positions
    block_size: int = 16
    planes: Sequence[int] = ()  # if layers have different block tables, where each layer's begin in `tables`

    def first(self, num_tokens: int) -> "Batch":
        return attrs.evolve(
            self,
            token_ids=self.token_ids[:num_tokens],
            positions=self.positions[:num_tokens],
            table_starts=self.table_starts[:num_tokens],
            places=None if self.places is None else self.places[:num_tokens],
            notes={},
        )

    def of_layer(self, layer: int) -> "Batch":
        return attrs.evolve(self, tables=self.tables[self.planes[layer] :]) if self.planes else self


@attrs.frozen
class Draw:
    """How to pick one token. Temperature applies first, then top-k, top-p and min-p; ties are all kept."""

    temperature: float  # 0 takes the first of the largest logits
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    uniform: float  # in [0, 1): the point to take on the kept tokens' distribution, in order of id


class Ops(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def operand_dtype(self) -> torch.dtype: ...

    def start_threads(self) -> None:
        """Ops run on the calling thread alone until this is called, so that the process can fork first."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Long-lived memory, which costs nothing until it is touched."""

    def place(self, tensor: Tensor) -> Tensor:
        """An fp32 copy, where the ops can read it."""

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix: ...

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None = None) -> Matrix:
        """Pack two weights, which must be stored alike, as one. `bias` is the gate's and then the up's."""

    def pack_experts(self, experts: Experts) -> Experts: ...

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        """A function that does what `calls` does, which is to call ops on tensors that stay in place."""

    def interject(self, call: Callable[[], object]) -> None:
        """Run `call`, which is not an op, between two ops. A recording repeats it at the same point."""

    def embed(self, out: Tensor, table: Matrix, token_ids: Tensor) -> None: ...

    def add_lookup(self, out: Tensor, table: Tensor, indices: Tensor) -> None:
        """out += table[indices], for a small table that was placed."""

    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None: ...

    def add_rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        """out += the RMS norm of x. Both are fp32."""

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        """RMS-norm each of the first heads of each token, in place. weights: [those heads, head_dim]"""

    def layer_norm(self, out: Tensor, x: Tensor, norm: LayerNorm) -> None:
        """Norm `x` in place, and copy it to `out`."""

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        """out = x @ matrix.T. Every product adds the matrix's bias and each line's adapter, if it has any."""

    def add_linear(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        """out += x @ matrix.T"""

    def gated_linear(self, out: Tensor, x: Tensor, matrix: Matrix, activation: Gate = "silu") -> None:
        """out = activation(x @ gate.T) * (x @ up.T)"""

    def activated_linear(self, out: Tensor, x: Tensor, matrix: Matrix, activation: Activation) -> None:
        """out = activation(x @ matrix.T)"""

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """logits = cap * tanh(logits / cap)"""

    def add_experts(self, out: Tensor, x: Tensor, scores: Tensor, experts: Experts) -> None:
        """out += the weighted sum of each token's experts. scores: [tokens, experts]"""

    def rope_and_store(
        self, qkv: Tensor, rotations: Tensor | None, cache: Tensor, batch: Batch, scales: Tensor | None = None
    ) -> None:
        """Rotate the queries and keys in place, and write the keys and values to the cache.

        qkv: [tokens, (heads + 2 * kv_heads) * head_dim]
        rotations: [positions, dims], cosines and then sines, for the first `dims` of each head; or none
        cache: [2, blocks, kv_heads, block_size, head_dim]; the back end may reorder the last two axes.
            The first two may have any strides that are multiples of 64 bytes.
        scales: [2, kv_heads], placed: what each head's keys and values are divided by as they are written

        In a cache of 8-bit floats, a finite number that is too large becomes the largest.
        With a cache of no heads, `qkv` holds only queries, and nothing is written.
        """

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, rule: Attention = CAUSAL) -> None:
        """Causal attention of each token over its row's cache. out: [tokens, heads * head_dim]

        Only the queries are read from `qkv`, whose lines need hold no more. A block that lies wholly before
        the window of its row's first token may hold anything.
        """

    def delta_rule(
        self, out: Tensor, qkv: Tensor, gates: Tensor, cache: Tensor, batch: Batch, rule: DeltaRule
    ) -> None:
        """Convolve `qkv`, write each key and value into its head's matrix, and read that with the query.

        gates: fp32 [tokens, 2 * value heads]: how strongly each head writes, and then how much it forgets
        cache: fp32 [blocks, floats], with any stride between blocks. recurrence.py says what they hold
        """

    def gate(self, x: Tensor, gates: Tensor, activation: Literal["sigmoid", "silu"]) -> None:
        """x *= activation(gates). gates: a view, [tokens, parts, the width of a part of a line of x, or 1]"""

    def attend_mutually(self, out: Tensor, qkv: Tensor, batch: Batch, head_dim: int) -> None:
        """Attention of each token over all of its row, with no cache. Every row must start at position 0.

        qkv: [tokens, 3 * heads * head_dim]
        """

    def pool(self, out: Tensor, x: Tensor, batch: Batch, *, takes_max: bool) -> None:
        """Write the mean or the maximum of each row's lines to its first line of `out`, which is fp32.

        Every row must start at position 0.
        """

    def log_normalizers(self, logits: Tensor) -> list[float]:
        """Each line's log-sum-exp, which is not finite if the line holds NaN or +inf."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        """A token for each line, or None where its logits describe no distribution."""
